"""Lets a worker trace and compile for a GPU that is hidden from it, and so take none of its VRAM.

A CUDA context alone costs up to 600 MB, which a full card does not have. All that a compile needs
of the card is its description. Torch asks for that in many places, so a worker that is started
without devices answers those questions itself. Whatever really needs the card fails, and is then
done by a worker that has it.
"""

import functools
import json
from types import SimpleNamespace
from typing import Any

import torch

from ..torchutil import devices


@functools.cache
def describe(device: torch.device) -> str:
    """Empty for any but NVIDIA's cards."""
    if not devices.is_nvidia(device) or not torch.cuda.is_available():
        return ""
    found = devices.properties(device)
    facts = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    properties = {name: value for name, value in facts.items() if type(value) in (int, str, bool)}
    return json.dumps([device.index or 0, properties])


def pretend(card: str) -> None:
    """For the rest of the process. Call it before importing Dynamo, which keeps these functions."""
    index, facts = json.loads(card)
    properties = SimpleNamespace(**facts)
    answers: dict[str, Any] = {
        "is_available": True, "device_count": index + 1, "current_device": index,
        "get_device_properties": properties, "is_bf16_supported": properties.major >= 8,
        "mem_get_info": (properties.total_memory, properties.total_memory),
        "memory_stats": _Zeros(), "is_current_stream_capturing": False,
        "get_rng_state": torch.get_rng_state(), "set_rng_state": None,
        "synchronize": None, "set_device": None,
        "_lazy_init": None, "_exchange_device": index, "_maybe_exchange_device": index,
    }  # fmt: skip
    _answer(torch.cuda, **answers)
    _pretend_to_fake_tensors()
    _pretend_to_triton(index, properties.major * 10 + properties.minor)
    _launch_nothing()


class _Zeros(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return 0


def _answer(owner: Any, **answers: Any) -> Any:
    """Each function of such a name gives that answer from now on, whatever it is asked."""
    for name, answer in answers.items():
        setattr(owner, name, lambda *_, _given=answer, **__: _given)
    return owner


def _pretend_to_fake_tensors() -> None:
    from torch._subclasses import fake_tensor

    from .tracing.make_fx import FakeMode

    _answer(fake_tensor, init_gpu_context=None)
    # This is how torch itself traces for a GPU on a machine that has none.
    modes: tuple[Any, ...] = fake_tensor.FakeTensorMode, FakeMode
    for mode in modes:
        mode.avoid_device_init = True


def _pretend_to_triton(index: int, capability: int) -> None:
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    _answer(triton_helpers, set_driver_to_gpu=None)
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        _answer(SimpleNamespace(), get_current_target=target, get_current_device=index)
    )


def _launch_nothing() -> None:
    """Inductor would time a few launch settings, which made no block faster on an H200."""
    from torch._inductor import config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    config.triton.autotune_pointwise = config.joint_graph_constant_folding = False
    _answer(PythonWrapperCodegen, generate_and_run_autotune_block=None)
    _answer(CachingAutotuner, _make_launchers=None)
