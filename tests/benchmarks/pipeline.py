"""SDXL in diffusers: eager, `compile_repeated_blocks` and `warmstart.compile`.

    python dev.py benchmark pipeline [--out results.json]

It needs one NVIDIA GPU with 80 GB. docs/benchmarks.md has the method.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import support
from support import card
from support.card import GIB, MIB

CONTENDERS = ("warmstart", "compile_repeated_blocks", "eager")
SIZES = [(1024, 1024), (720, 1280), (768, 768), (2048, 2048)]
STEPS = 10
# width, height and batch of the image-to-image jobs, in this order
EDITS = [(1024, 1024, 1), (1024, 1024, 2), (512, 2048, 2), (2048, 512, 2)]


def _pipeline(contender):
    from support.seeded import pipelines

    with torch.device("cuda"):
        pipe = pipelines.sdxl(full=True).to(dtype=torch.float16)
    pipe.scheduler = type(pipe.scheduler)()  # its tables belong on the CPU
    torch.cuda.empty_cache()
    if contender == "compile_repeated_blocks":
        pipe.unet.compile_repeated_blocks(fullgraph=True, dynamic=True)
    return pipe


def _seconds(pipe, **settings):
    from support.seeded.pipelines import image

    torch.cuda.synchronize()
    started = time.perf_counter()
    result = image(pipe, tokens=77, **settings)
    torch.cuda.synchronize()
    assert result.isfinite().all()
    return time.perf_counter() - started


def _sizes(pipe, timed):
    for width, height in SIZES:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        size = {"width": width, "height": height}
        figures = {"first_seconds": _seconds(pipe, num_inference_steps=STEPS, **size)}
        if timed:
            jobs = [
                [
                    _seconds(pipe, num_inference_steps=n, output_type="latent", **size)
                    for n in (2, 8)
                ]
                for _ in range(3 if (width, height) == SIZES[0] else 1)
            ]
            step = statistics.median(long - short for short, long in jobs) / 6
            figures |= {"step_ms": step * 1000, "steps_a_second": 1 / step}
            figures["peak_mib"] = torch.cuda.max_memory_reserved() // MIB
        yield f"{width}x{height}", figures


def _edits(pipe):
    """With 24 GiB for torch's allocator and the CUDA context."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(23 * GIB / torch.cuda.mem_get_info()[1])
    for width, height, batch in EDITS:
        torch.cuda.reset_peak_memory_stats()
        settings = {
            "image": torch.rand(batch, 3, height, width), "num_images_per_prompt": batch,
            "num_inference_steps": 4, "strength": 1.0, "guidance_scale": 1.5,
            "width": width, "height": height,
        }  # fmt: skip
        row = f"img2img {batch} x {width}x{height}"
        try:
            times = [round(_seconds(pipe, **settings), 2) for _ in range(2)]
        except torch.OutOfMemoryError:
            yield row, {"failed": "out of memory"}
        else:
            yield row, {"seconds": times, "peak_mib": torch.cuda.max_memory_reserved() // MIB}


def _contend(contender, warm, work, pipe_end):
    caches = ("WARMSTART_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    os.environ |= {name: str(work / contender / name) for name in caches}
    support.load_plugin()
    import diffusers

    import warmstart

    speed_up = warmstart.compile if contender == "warmstart" else lambda pipe: pipe
    pipe_end.recv()  # the imports are over, and it is this one's turn
    pipe = speed_up(_pipeline(contender))
    for row in _sizes(pipe, timed=warm):
        pipe_end.send(row)
    if warm:
        parts = pipe.components | {"scheduler": diffusers.LCMScheduler(), "add_watermarker": False}
        for row in _edits(speed_up(diffusers.StableDiffusionXLImg2ImgPipeline(**parts))):
            pipe_end.send(row)
    if contender == "warmstart":
        status = warmstart.snapshot()
        pipe_end.send(("status", status["counters"] | {"messages": status["messages"]}))
    pipe_end.send(None)


def measure(work):
    """Cold runs share the machine. Each warm one, after a restart, has it alone."""
    context, ends = multiprocessing.get_context("spawn"), {}
    runs = [(name, warm) for warm in (False, True) for name in CONTENDERS]
    runs.remove(("eager", False))
    for run in runs:
        ends[run], theirs = context.Pipe()
        process = context.Process(target=_contend, args=(*run, work, theirs))
        process.start()
        theirs.close()
    try:
        for name, warm in runs:
            if not warm:
                ends[name, warm].send("go")
        for name, warm in runs:
            if warm:
                ends[name, warm].send("go")
            for row, figures in iter(ends[name, warm].recv, None):
                yield row, f"{name}, {'warm' if warm else 'cold'}", figures
    finally:
        for process in context.active_children():
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(".dev/pipeline.json"))
    args = parser.parse_args()
    results = {"machine": card.describe()}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        for row, name, figures in measure(Path(work)):
            figures = {k: round(v, 2) if isinstance(v, float) else v for k, v in figures.items()}
            print(f"{row}: {name}: {figures}", flush=True)
            results.setdefault(row, {})[name] = figures
            args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
