"""For the VAE benchmark: measures one of ComfyUI's own nodes inside the server."""

import json
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch

import nodes

from . import node

_references = {}


@node("*", vae="VAE", given="*", settings="STRING", path="STRING")
def MeasureVae(vae, given, settings, path):
    """`settings` is JSON. The result is compared with the latest that was called a `reference`."""
    settings, on_gpu = json.loads(settings), vae.device.type == "cuda"
    stock = nodes.NODE_CLASS_MAPPINGS[settings["node"]]()
    name = "samples" if isinstance(given, dict) else "pixels"
    if name == "pixels":  # so that no result can be remembered
        given[0, 0, 0, 0] = time.time() % 1 / 1000
    activities = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[activities.CUDA if on_gpu else activities.CPU])
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    with profiler if settings["profile"] else nullcontext():
        started = time.perf_counter()
        (result,) = getattr(stock, stock.FUNCTION)(vae=vae, **{name: given}, **settings["inputs"])
        figures = {"ms": (time.perf_counter() - started) * 1000}
    figures["peak"] = torch.cuda.max_memory_allocated() if on_gpu else 0
    if settings["profile"]:
        kernels = figures["kernels"] = Counter()
        for event in profiler.profiler.kineto_results.events():
            crosses = "HtoD" in event.name() or "DtoH" in event.name()
            if "CUDA" in str(event.device_type()) and not crosses:
                kernels[event.name()[:120]] += event.duration_ns() / 1e6
    result = result["samples"] if isinstance(result, dict) else result
    if settings["reference"]:
        _references["latest"] = result
    elif settings["profile"]:
        expected = _references.pop("latest")
        figures["difference"] = float((result - expected).norm() / expected.norm())
    Path(path).write_text(json.dumps(figures))
