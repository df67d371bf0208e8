"""The GPU time of one full-width block of each much used family, by kernel, beside ComfyUI's.

A case is FAMILY[:FORMAT[:FUSIONS]], where FUSIONS are those to leave out, with commas between.
"""

# ruff: noqa: E402
import argparse
import json
import re
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median

import torch

import support

support.load_plugin()
support.import_comfyui(cpu=not torch.cuda.is_available())

from plugin.nodes.weights.formats import int8_linear
from support import card
from support.comfyui.tracing import request_for
from support.comfyui.workflows import error
from support.seeded import blocks
from warmstart.base.options import Options
from warmstart.compiler import absent_gpu, stored_code
from warmstart.compiler.passes import patterns
from warmstart.compiler.tracing.trace import trace
from warmstart.compiler.worker import Worker
from warmstart.ops.context import OperatorContext
from warmstart.runtime.engine import Engine
from warmstart.torchutil.arguments import Call

# Qwen's plain fp8 is widened before compiled code runs, so it is in 16 bits here.
AS_IN_TEMPLATES = [
    "ltx_2:scaled", "minimax_h3:convrot", "z_image", "krea_2:scaled", "krea_2:convrot",
    "qwen_edit", "wan_14b:scaled", "klein_double:scaled", "klein_single:scaled",
]  # fmt: skip
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
KINDS = {"attention": "flash|sdpa|fmha|_attend", "products": "nvjet|gemm|gemv|cutlass|_product"}
SECONDS = 0.15  # of warming up and again of profiling, so that the card's clock has settled
LEAST_CALLS = 3


def prepared(case):
    """A call of ComfyUI's block, and the request for our code. Each has its own arguments."""
    family, stored, without = (*case.split(":"), "", "")[:3]
    block, kwargs = blocks.seeded(family, stored or None, full=ON_GPU, device=DEVICE, dtype=DTYPE)
    fusions = tuple(n for n in patterns.chosen(Options(), DEVICE) if n not in without.split(","))
    return partial(block, **kwargs), request_for(block, kwargs, fusions, device=DEVICE, dtype=DTYPE)


def compiled(workers, task):
    worker = workers.get()
    worker.start(task)
    while worker.reply is None and worker.process.poll() is None:
        time.sleep(0.05)
    reply = worker.reply
    workers.put(worker)
    if reply is None or reply.error:
        raise RuntimeError(reply.error if reply else "the worker has ended")
    return reply.code


def profile(run):
    """Each kernel of one call with its microseconds, in order, and the call's peak in MiB."""
    if not ON_GPU:
        return [], 0
    torch.cuda.reset_peak_memory_stats()
    before, started, calls = torch.cuda.memory_allocated(), time.monotonic(), 0
    while time.monotonic() < started + SECONDS or calls < LEAST_CALLS:
        run()
        torch.cuda.synchronize()
        calls += 1
    peak = (torch.cuda.max_memory_allocated() - before) / card.MIB
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
    events = [
        e for e in profiler.profiler.kineto_results.events() if "CUDA" in str(e.device_type())
    ]
    times = defaultdict(list)
    for event in sorted(events, key=lambda event: event.start_ns()):
        times[event.name()[:100]].append(event.duration_ns() / 1000)
    return [(name, typical(spent, calls)) for name, spent in times.items()], round(peak)


def typical(times, calls):
    """The median of each of a kernel's launches in a call, which another process rarely moves."""
    launches = max(round(len(times) / calls), 1)
    return [round(median(times[index::launches]), 1) for index in range(launches)]


def summary(kernels, peak):
    sums = Counter(dict.fromkeys([*KINDS, "rest"], 0))
    for name, spent in kernels:
        sums[next((k for k, names in KINDS.items() if re.search(names, name)), "rest")] += sum(
            spent
        )
    rounded = {kind: round(spent) for kind, spent in sums.items()}
    return {"microseconds": round(sums.total()), **rounded, "peak": peak, "kernels": kernels}


def measure(case, traced, code, engine):
    stock, request = prepared(case)
    sizes = [request.sizes[index] for index in traced.size_arguments]
    inputs = [*sizes, *(x.clone() for x in request.call.tensors), *request.weights.tensors]
    ours = partial(stored_code.load(code)[0], *inputs)
    context = OperatorContext(engine.kernels, engine.tuner, Options(), int8_linear)
    with torch.inference_mode(), context.active(), request.weights.active():
        with card.turn(timed=False):
            difference = max(map(error, ours(), Call(stock()).tensors))
        with card.turn():
            sides = {"ComfyUI": summary(*profile(stock)), "Warmstart": summary(*profile(ours))}
    return sides | {"difference": difference}


def main(arguments, folder):
    engine, workers, results = Engine(folder), SimpleQueue(), {}
    for _ in range(arguments.workers):
        workers.put(Worker(low_priority=False, card=absent_gpu.describe(DEVICE)))
    with ThreadPoolExecutor(arguments.workers) as threads:
        orders = {}
        for case in arguments.cases:
            try:
                traced = trace(prepared(case)[1].trace_input())
            except Exception:
                traceback.print_exc()
                continue
            task = traced.task | {"kernel_folder": str(engine.store.kernel_folder)}
            orders[threads.submit(compiled, workers, task)] = case, traced
        profile(lambda: None)  # the profiler's first start takes seconds
        for order in as_completed(orders):
            case, traced = orders[order]
            try:
                results[case] = measure(case, traced, order.result(), engine)
            except Exception:
                traceback.print_exc()
                continue
            print(case, f"differs by {results[case]['difference']:.2%}")
            for side in ("ComfyUI", "Warmstart"):
                print(" ", side, {k: v for k, v in results[case][side].items() if k != "kernels"})
            if arguments.out:
                machine = card.describe() if ON_GPU else {}
                whole = {"machine": machine, "choices": engine.tuner.snapshot(), "blocks": results}
                arguments.out.write_text(json.dumps(whole, indent=1))
    return len(results) < len(arguments.cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=AS_IN_TEMPLATES)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--out", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(parser.parse_args(), Path(scratch)))
