"""Has ComfyUI bring layers' weights to the device, patched and cast as its own layers get them.

This fills slots, and lends a block that cannot be divided all its weights at once, on ComfyUI's
rotating transfer streams.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import comfy.model_management as mm
import comfy.ops
import torch
from torch import Tensor

from warmstart.base.override import Override

from ..comfyui import compat
from ..comfyui.compat import Capability, Differs, capabilities
from . import formats, gguf
from .layers import CAST

#: For a layer, the types and options that `cast_bias_weight` is given.
Settings = Callable[[Any], dict[str, Any]]
Cast = dict[Any, tuple[Any, Any]]  # each layer's weight and bias

_TRIED_LAYERS = 3  # ComfyUI has two buffers, so a third layer shows whether they are shared
_ROUNDING = 0.2  # ComfyUI's first cast after a change of LoRA is not rounded yet


def cast(
    ops: Sequence[Any], device: torch.device, settings: Settings, stack: ExitStack, *, dynamic: bool
) -> Cast:
    """They stay valid until `stack` closes."""
    away = [op for op in ops if op.weight is not None and op.weight.device != device]
    found = {op: _cast(op, device, settings) for op in ops if op not in away}
    together = [op for op in away if hasattr(op, "_v") or not dynamic]
    trial = partial(_try_together, together, device, settings)
    if together and capabilities.confirm(Capability.BLOCK_UPLOADS, trial, dynamic):
        found |= _together(together, device, settings, stack)
    return found | {op: alone(op, device, settings) for op in away if op not in found}


def fill(ops: Sequence[Any], device: torch.device, settings: Settings) -> None:
    """Has ComfyUI load and patch these layers' slots.

    Each cast's result goes at once. After a merge it is a copy, which would evict other weights.
    """
    away = [op for op in ops if op.weight is not None and op.weight.device != device]
    trial, cast_one = partial(_try_together, away, device, settings), alone
    with ExitStack() as stack:
        if away and capabilities.confirm(Capability.BLOCK_UPLOADS, trial, True):
            _fetch_slots(away, device, stack)
            cast_one = _cast
        for op in away:
            cast_one(op, device, settings)


def alone(op: Any, device: torch.device, settings: Settings) -> tuple[Any, Any]:
    """By ComfyUI's public way, which lends for one layer's call. So these are copies."""
    if gguf.is_packed(op.weight):
        return _cast(op, device, settings)
    weight, bias, offload = _by_host(op, device=device, offloadable=True, **settings(op))
    try:
        return _copy(weight), _copy(bias)
    finally:
        comfy.ops.uncast_bias_weight(op, weight, bias, offload)


def without_prefetch() -> AbstractContextManager[None]:
    """Some models fetch each block's weights before they call it, which would move them twice."""
    return Override(import_module("comfy.model_prefetch"), "make_prefetch_queue", lambda *_: None)


@contextmanager
def unpatched(ops: Sequence[Any]) -> Iterator[None]:
    """Meanwhile ComfyUI merges nothing into these layers. Their slots then count as empty."""
    names = [f"{name}_lowvram_function" for name in CAST]
    saved = [{name: vars(op).get(name) for name in names} for op in ops]
    try:
        for op in ops:
            vars(op).update(dict.fromkeys(names), _v_signature=None)
        yield
    finally:
        for op, functions in zip(ops, saved, strict=True):
            vars(op).update(functions, _v_signature=None)


def _by_host(op: Any, **settings: Any) -> Any:
    """ComfyUI marks a slot as filled before it merges a LoRA, and we go on after a failure."""
    try:
        return comfy.ops.cast_bias_weight(op, **settings)
    except BaseException:
        if hasattr(op, "_v"):
            op._v_signature = None
        raise


def _copy(tensor: Any) -> Any:
    return None if tensor is None else gguf.unwrapped(tensor).clone()


def _cast(op: Any, device: torch.device, settings: Settings, source: Any = None) -> tuple[Any, Any]:
    source = op if source is None else source
    if op.weight is None:
        return op.weight, op.bias
    if gguf.is_packed(op.weight):  # the pack has a cast of its own, which also unpacks
        bias = None if op.bias is None else gguf.unwrapped(source.bias)
        weight = gguf.unwrapped(source.weight).to(device)
        return weight, None if bias is None else bias.to(device, settings(op)["bias_dtype"])
    # Not `offloadable`: that would hand out one of two rotating buffers for each layer.
    weight, bias = _by_host(source, device=device, **settings(op))
    return gguf.unwrapped(weight), gguf.unwrapped(bias)


def _together(
    ops: Sequence[Any], device: torch.device, settings: Settings, stack: ExitStack
) -> Cast:
    _fetch_slots([op for op in ops if hasattr(op, "_v")], device, stack)
    sources = _fetch_offloaded([op for op in ops if not hasattr(op, "_v")], device, stack)
    return {op: _cast(op, device, settings, sources.get(op)) for op in ops}


def _fetch_slots(ops: Sequence[Any], device: torch.device, stack: ExitStack) -> None:
    """One transfer for a whole block. Separate ones would overwrite each other's buffer."""
    ops = [op for op in ops if not hasattr(op, "_prefetch")]  # the model's own prefetch has those
    if ops:
        stack.callback(_end_prefetch, ops)
        non_blocking = mm.device_supports_non_blocking(device)
        try:
            stream = comfy.ops.cast_modules_with_vbar(ops, None, device, None, non_blocking)
        except RuntimeError as error:
            # ComfyUI's buffer has no room for the whole block, though it may have for one layer.
            if str(error).startswith("VRAM grow failed"):
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        _await(stream, device, stack)


def _end_prefetch(ops: Sequence[Any]) -> None:
    try:
        compat.end_prefetch(ops)
    except Exception as error:
        capabilities.turn_off(Capability.BLOCK_UPLOADS, error)
        for op in ops:  # or its next call would read a buffer that holds another block
            vars(op).pop("_prefetch", None)


def _fetch_offloaded(ops: Sequence[Any], device: torch.device, stack: ExitStack) -> dict[Any, Any]:
    """Without dynamic VRAM: for each offloaded layer, a replica whose weights are uploaded."""
    if not ops:
        return {}
    stream, non_blocking = mm.get_offload_stream(device), mm.device_supports_non_blocking(device)

    def upload(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        plain = gguf.unwrapped(tensor)
        return mm.cast_to(plain, None, device, non_blocking=non_blocking, stream=stream)

    uploaded = {op: copy.copy(op) for op in ops}
    for op, replica in uploaded.items():
        vars(replica).update(weight=upload(op.weight), bias=upload(op.bias))
    _await(stream, device, stack)
    return uploaded


def _await(stream: Any, device: torch.device, stack: ExitStack) -> None:
    if stream is not None:
        current = mm.current_stream(device)
        current.wait_stream(stream)
        # The stream may reuse this memory only once the block is done with it.
        stack.callback(stream.wait_stream, current)


def _try_together(ops: Sequence[Any], device: torch.device, settings: Settings) -> None:
    ops = [op for op in ops if not has_functions(op)][:_TRIED_LAYERS]
    if any(hasattr(op, "_v") for op in ops):
        compat.try_ending_a_prefetch()
    with ExitStack() as stack:
        lent = _together(ops, device, settings, stack)
        ours = {op: [*map(_copy, pair)] for op, pair in lent.items()}
    for op in ops:
        require_same(op, ours.pop(op), alone(op, device, settings))


def require_same(op: Any, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    """Each is a weight and a bias of this layer."""
    tolerance = _ROUNDING if is_patched(op) or has_functions(op) else 0
    if not all(_agree(*pair, tolerance) for pair in zip(ours, theirs, strict=True)):
        raise Differs("a block's weights differ from those of its layers")


def _agree(first: Any, second: Any, tolerance: float) -> bool:
    if first is None or second is None:
        return first is second
    first, second = (t.dequantize() if formats.is_quantised(t) else t for t in (first, second))
    first, second = (t.flatten()[:: t.numel() // 2**16 + 1] for t in (first, second))
    first, second = first.to(second.dtype).float(), second.float()  # ComfyUI's may be cast already
    return bool((first - second).norm() <= tolerance * second.norm())


def is_patched(op: Any) -> bool:
    """Under dynamic VRAM: whether a LoRA is merged whenever its weights are uploaded."""
    return any(getattr(op, f"{name}_lowvram_function", None) for name in CAST)


def has_functions(op: Any) -> bool:
    """Then ComfyUI makes its weights anew for each call."""
    return bool(op.weight_function or op.bias_function)
