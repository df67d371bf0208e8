"""A node pack for the benchmark of small cards. It times steps, and counts what crosses the bus."""

import json
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch
from comfy.patcher_extension import WrappersMP
from torch.profiler import ProfilerActivity, profile

_UNPROFILED = 2  # steps, in which it is settled what stays in VRAM


class _Clock:
    """The GPU's, so that no step has to wait for it."""

    def __init__(self, on_gpu):
        self._on_gpu, self.marks = on_gpu, []

    def mark(self):
        self.marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.time())
        if self._on_gpu:
            self.marks[-1].record()

    def wait(self):
        if self._on_gpu:
            torch.cuda.synchronize()

    def milliseconds(self):
        pairs = pairwise(self.marks)
        return [a.elapsed_time(b) if self._on_gpu else (b - a) * 1000 for a, b in pairs]


def _totals(profiler, path):
    profiler.export_chrome_trace(str(path))
    totals = Counter()
    for event in json.loads(path.read_bytes())["traceEvents"]:
        if event.get("cat") == "gpu_memcpy" and "HtoD" in event["name"]:
            totals.update(upload_bytes=event["args"]["bytes"], upload_ms=event["dur"] / 1000)
        elif event.get("cat") in ("kernel", "gpu_memset") or "DtoD" in str(event.get("name")):
            totals.update(gpu_ms=event["dur"] / 1000)
    return totals


class WatchBus:
    """Adds a line of JSON to a file for each sampler run. A profile slows Python down for good."""

    INPUT_TYPES = classmethod(
        lambda _: {
            "required": {"model": ("MODEL",), "path": ("STRING", {}), "profiled": ("BOOLEAN", {})}
        }
    )
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    def run(self, model, path, profiled):
        on_gpu = model.load_device.type == "cuda"
        clock, profilers = _Clock(on_gpu), []

        def predict(executor, *args, **kwargs):
            if profiled and len(clock.marks) == _UNPROFILED:
                clock.wait()
                activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
                profilers.append(profile(activities=[activity]))
                profilers[-1].start()
            clock.mark()
            return executor(*args, **kwargs)

        def sample(executor, *args, **kwargs):
            clock.marks.clear()
            result = executor(*args, **kwargs)
            clock.mark()
            clock.wait()
            line = {"steps": clock.milliseconds(), "resident_bytes": model.loaded_size()}
            if profilers:
                profilers[-1].stop()
                totals = _totals(profilers.pop(), Path(path).with_suffix(".trace"))
                line |= {name: n / len(line["steps"][_UNPROFILED:]) for name, n in totals.items()}
            with Path(path).open("a") as file:
                print(json.dumps(line), file=file)
            return result

        model = model.clone()
        model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, sample)
        model.add_wrapper(WrappersMP.PREDICT_NOISE, predict)
        return (model,)


NODE_CLASS_MAPPINGS = {"WatchBus": WatchBus}
