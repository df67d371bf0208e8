"""Flux, Qwen-Image, Wan and Z-Image in diffusers: eager, `compile_repeated_blocks` and Warmstart.

    python dev.py benchmark newer_pipelines [--models flux_dev ...] [--out results.json]

It needs one NVIDIA GPU with 80 GB. All sides first compile at once, on models with few blocks.
Then each starts in a new process and has the machine alone. docs/benchmarks.md has the method.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

import support
from support import card
from support.card import MIB

SIDES = ("eager", "warmstart", "compile_repeated_blocks")
#: The steps of a first image: each pipeline's default, and for Z-Image those of its Turbo model.
MODELS = {"flux_dev": 28, "qwen": 50, "wan21": 50, "z_image": 8}
FEW_STEPS, TIMED_STEPS = 4, 6


def _pipeline(model, side, size):
    import warmstart
    from support.seeded.newer_pipelines import pipeline

    pipe = pipeline(model, size)
    if side == "compile_repeated_blocks":
        pipe.transformer.set_attention_backend("_native_cudnn")
        pipe.transformer.compile_repeated_blocks()
    return warmstart.compile(pipe) if side == "warmstart" else pipe


def _generate(pipe, steps, **settings):
    """With the milliseconds that each step after the first took."""
    from support.seeded.newer_pipelines import generate

    def note(pipe, step, time, values):
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()
        return values

    ends = []
    result = generate(pipe, steps, callback_on_step_end=note, **settings)
    assert result.isfinite().all()
    return result, [a.elapsed_time(b) for a, b in pairwise(ends)]


def _timed(pipe, steps):
    from support.seeded.newer_pipelines import generate

    torch.cuda.synchronize()
    started = time.perf_counter()
    times = _generate(pipe, steps)[1]
    first = time.perf_counter() - started
    figures = {"first_steps": steps, "first_seconds": first}
    figures["few_steps_seconds"] = first - sum(times[FEW_STEPS - 1 :]) / 1000
    latent, times = _generate(pipe, TIMED_STEPS, output_type="latent")
    figures["step_ms"] = statistics.median(times)
    figures["peak_mib"] = torch.cuda.max_memory_reserved() // MIB
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(pipe, 1, output_type="latent").cpu()
    figures["gpu_ms"] = sum(event.device_time_total for event in profile.key_averages()) / 1000
    return figures, latent.float().cpu().numpy()


def _contend(model, side, size, work, pipe_end):
    """Without a `size`, it only fills the caches."""
    caches = ("WARMSTART_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    os.environ |= {name: str(work / side / name) for name in caches}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    support.load_plugin()
    import diffusers

    import warmstart
    from support.seeded import newer_pipelines

    for name in newer_pipelines.MODELS[model].classes:
        getattr(diffusers, name)
    pipe_end.send("imported")
    pipe_end.recv()
    pipe, figures, latent = _pipeline(model, side, size or "short"), {}, None
    if size is None:
        output = "pt" if side == "warmstart" else "latent"
        newer_pipelines.generate(pipe, output_type=output)
    else:
        figures, latent = _timed(pipe, MODELS[model])
    if side == "warmstart":
        counted = (status := warmstart.snapshot())["counters"]
        figures |= {name: counted[name] for name in ("compiles", "eager_calls", "vae_calls")}
        figures["messages"] = status["messages"]
    pipe_end.send((figures, latent))
    os._exit(0)  # sooner than an orderly exit frees the card


def measure(work, models, sides, size):
    from support.comfyui.workflows import error

    context, ends, processes = multiprocessing.get_context("spawn"), {}, {}

    def start(runs):
        for run in runs:
            ends[run], theirs = context.Pipe()
            processes[run] = context.Process(target=_contend, args=(*run, work, theirs))
            processes[run].start()
            theirs.close()

    def finish(run):
        try:
            return ends[run].recv()
        except EOFError:
            return {"failed": "its process ended early"}, None
        finally:
            processes[run].join()

    cold = [(model, side, None) for model in models for side in sides if side != "eager"]
    warm = [(model, side, size) for model in models for side in sides]
    try:
        with card.turn(timed=False):
            start(cold)
            for run in cold:
                ends[run].recv()
                ends[run].send("go")
            start(warm)
            for run in cold:
                finish(run)
            for run in warm:
                ends[run].recv()
        plain = {}
        for run in warm:
            with card.turn():
                ends[run].send("go")
                (model, side, _), (figures, latent) = run, finish(run)
            if side == "eager":
                plain[model] = latent
            elif latent is not None and plain.get(model) is not None:
                figures["difference"] = error(*map(torch.from_numpy, (latent, plain[model])))
            yield model, side, figures
    finally:
        for process in processes.values():
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--size", choices=("full", "short"), default="full")
    parser.add_argument("--out", type=Path, default=Path(".dev/newer_pipelines.json"))
    args = parser.parse_args()
    results, started = {"machine": card.describe()}, time.monotonic()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        for model, side, figures in measure(Path(work), args.models, args.sides, args.size):
            figures = {k: round(v, 4) if isinstance(v, float) else v for k, v in figures.items()}
            print(f"{time.monotonic() - started:.0f} s: {model}: {side}: {figures}", flush=True)
            results.setdefault(model, {})[side] = figures
            args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
