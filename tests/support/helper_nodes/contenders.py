"""For benchmarks: the other ways of compiling a model, and Warmstart with a part left out."""

import json
import os
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import comfy.ops
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch.nn.attention import SDPBackend

from . import NODE_CLASS_MAPPINGS, _before_each_step, _set, _wrapped, node
from .serving import services

_BLOCKS = (
    "TransformerBlock", "StreamBlock", "AttentionBlock", "JointBlock", "ResBlock", "DiTBlock",
    "TextFusionBlock",
)  # fmt: skip


def _with_cudnn_first(executor, *args, **kwargs):
    """ComfyUI prefers FlashAttention 2, which is the slower one on an H100."""
    usual = comfy.ops.SDPA_BACKEND_PRIORITY
    order = sorted(usual, key=lambda backend: backend != SDPBackend.CUDNN_ATTENTION)
    with _set(comfy.ops, "SDPA_BACKEND_PRIORITY", order):
        return executor(*args, **kwargs)


@node("MODEL", model="MODEL", way="STRING")
def TorchCompile(model, way):
    """For one fixed size: each block by itself, or the whole model in one of torch's modes."""
    # Here, since the old ComfyUI of the tests lacks it and must still load the other helpers.
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    clone = _wrapped(model, sample=_with_cudnn_first if torch.cuda.is_available() else None)
    settings = {"options": {"guard_filter_fn": skip_torch_compile_dict}}
    if way == "blocks":
        kinds = {name: type(part).__name__ for name, part in model.model.named_modules()}
        # A UNet picks a ResBlock's arguments by its class, which a compiled module would hide.
        settings["keys"] = [
            f"{name}.forward" if kind == "ResBlock" else name
            for name, kind in kinds.items()
            if kind.endswith(_BLOCKS)
        ]
    else:
        settings["options"] |= torch._inductor.list_mode_options(way)
    torch._dynamo.config.recompile_limit = 64
    set_torch_compile_wrapper(clone, "inductor", dynamic=False, **settings)
    return clone


@node("MODEL", model="MODEL", parts="STRING")
def Without(model, parts):
    """For the Compile Model that comes next."""
    os.environ["WARMSTART_DISABLE"] = parts
    return model


class _CpuEvent:
    """Stands in for a CUDA event when a benchmark is tried out on a CPU."""

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


@node("MODEL", model="MODEL", path="STRING", profile="BOOLEAN")
def TimeSteps(model, path, profile):
    """Writes the time from each step's start to the next, and with `profile` that of its kernels.

    The profile leaves out the first two steps. It slows Python down, also after it has ended.
    It also writes the most VRAM that torch's tensors took.
    """
    on_gpu = model.load_device.type == "cuda"
    marks, activities = [], torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[activities.CUDA if on_gpu else activities.CPU])
    synchronize = torch.get_device_module(model.load_device).synchronize

    def new_mark():
        return torch.cuda.Event(enable_timing=True) if on_gpu else _CpuEvent()

    def predict(executor, *args, **kwargs):
        if profile and len(marks) == 2:
            synchronize()
            profiler.start()
        marks.append(new_mark())
        marks[-1].record()
        return executor(*args, **kwargs)

    def sample(executor, *args, **kwargs):
        marks.clear()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        result, launches = executor(*args, **kwargs), defaultdict(list)
        (last := new_mark()).record()
        synchronize()
        if profile:
            profiler.stop()
            events = profiler.profiler.kineto_results.events()
            for event in sorted(events, key=lambda event: event.start_ns()):
                if "CUDA" in str(event.device_type()) and "HtoD" not in event.name():
                    launches[event.name()[:90]].append(event.duration_ns() / 1e6)
        kernels = {name: sum(times) / (len(marks) - 2) for name, times in launches.items()}
        steps = [start.elapsed_time(end) for start, end in pairwise(marks)]
        peak = torch.cuda.max_memory_allocated() if on_gpu else 0
        timed = {"steps": steps, "kernels": kernels, "launches": launches, "tensor_bytes": peak}
        Path(path).write_text(json.dumps(timed | {"all_steps": marks[0].elapsed_time(last)}))
        return result

    return _wrapped(model, sample=sample, predict=predict)


@node("MODEL", model="MODEL", first_step="INT")
def TakeTurn(model, first_step):
    """Has the card alone from that step on. Earlier steps wait only for others' timed work."""
    from support import card

    synchronize, steps = torch.get_device_module(model.load_device).synchronize, []

    def take(_, step, stack):
        steps[:] = [step]
        if step == first_step:
            stack.enter_context(card.turn())
            stack.callback(synchronize)

    def predict(executor, *args, **kwargs):
        if steps[0] >= first_step:
            return executor(*args, **kwargs)
        with card.turn(timed=False):
            result = executor(*args, **kwargs)
            synchronize()
        return result

    return _wrapped(_before_each_step(model, take), predict=predict)


@node("MODEL", model="MODEL", path="STRING")
def CountOperations(model, path):
    """Writes how many a job's linear layers and attention do, by the bits that they multiply in."""
    counts = Counter()

    def linear(layer, _, result):
        is_narrow = getattr(layer, "layout_type", None) and not layer._full_precision_mm
        counts["8_bit" if is_narrow else "16_bit"] += 2 * result.numel() * layer.in_features

    def attention(function, q, k, *args, **kwargs):
        counts["attention"] += 4 * q.numel() * k.shape[-2]
        return function(q, k, *args, **kwargs)

    def through_the_layer(layer, x, activation):
        return layer(comfy.ops.INPUT_ACT_EAGER[activation](x))

    def begin(inner_model, step, stack):
        if step == 0:
            counts.clear()
            stack.callback(lambda: Path(path).write_text(json.dumps(counts)))
            stack.enter_context(_set(comfy.ops, "linear_input_act", through_the_layer))
            for layer in inner_model.diffusion_model.modules():
                if hasattr(layer, "in_features"):
                    stack.enter_context(layer.register_forward_hook(linear))

    clone = _before_each_step(model, begin)
    clone.model_options["transformer_options"]["optimized_attention_override"] = attention
    return clone


class NoteStatus:
    """Puts Warmstart's status in the job's history. A client would ask during the next job."""

    INPUT_TYPES = classmethod(lambda _: {"required": {"after": ("*",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self, after):
        return {"ui": {"status": [services().engine.snapshot()]}}


NODE_CLASS_MAPPINGS["NoteStatus"] = NoteStatus
