"""Merges new LoRAs into a dynamic model's slots, starting from pristine weights.

The arithmetic is ComfyUI's own, so a slot has the same bits whoever filled it. A slot that is not
filled here stays marked as empty, and ComfyUI fills it on first use. A quantised file gets no
pristine copies, which would take the VRAM that it was chosen to save.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.float
import comfy.lora
import comfy.utils
import torch
from torch import Tensor

from warmstart.base.errors import summary
from warmstart.base.options import Options
from warmstart.host import Host, memory
from warmstart.torchutil.modules import copy_all
from warmstart.weights.copies import PristineWeights

from ..comfyui.compat import Capability, Differs, capabilities
from ..comfyui.progress import Progress
from ..comfyui.services import services
from ..host import ComfyHost
from ..host.families import family_of
from ..weights import casts, formats, layers, pinning, uploads
from ..weights.layers import CAST

Layers = dict[str, Any]

# One group is uploaded while the one before it is merged.
_GROUP_BYTES = 256 * 2**20


def switch(patcher: Any, options: Options, sample_args: Any, stale: Layers) -> None:
    """Fills the slots that the load before one sampler run has left empty."""
    if options.narrows:  # its copies are made from streamed weights
        return
    engine, model = services.engine, patcher.model.diffusion_model
    name = type(patcher.model).__name__
    state = engine.state_of(model, name, family_of(model).name, patcher.load_device)
    try:
        host = host_for_loading(patcher, sample_args)
        with host.weights.hold() as epoch:
            # If the model does not fit, ComfyUI merges whenever it streams a weight.
            fits, keep = epoch is not None, options.uses("copies")
            if fits and fill_slots(patcher, stale, host, state.pristine, keep=keep):
                engine.status.count({"switches": 1})
    except Exception as error:
        state.release()
        engine.status.say_once(f"ComfyUI merges a LoRA its slower way: {summary(error)}.")
    state.update_report()


def host_for_loading(patcher: Any, sample_args: tuple[Any, ...]) -> ComfyHost:
    host = ComfyHost(patcher, patcher.model.get_dtype_inference(), Progress(None))
    if sample_args:
        batch, *rest = sample_args[0].shape  # the noise, which CFG doubles
        host.memory.step_bytes = patcher.model.memory_required([2 * batch, *rest])
    return host


def fill_slots(
    patcher: Any, stale: Layers, host: Host, pristine: PristineWeights, *, keep: bool
) -> bool:
    """The model must be held. `keep` allows new pristine copies. False if no layer is ours."""
    ops = {name: op for name, op in stale.items() if _can_be_merged(op, host)}
    to_keep = _that_fit(ops, host, pristine) if keep else set()

    def fill() -> None:
        for group in _groups({name: op for name, op in ops.items() if op._v_signature is None}):
            _restore(group, host.device, pristine, to_keep)
            for name, op in group.items():
                _merge(name, op, patcher.patches, host.compute_dtype)
                if f"{name}.weight" in patcher.patches:
                    case = op._v_weight.dtype, getattr(op._v_weight, "layout_cls", None)
                    trial = partial(_try_merge, op, host)
                    if not capabilities.confirm(Capability.SWITCHING, trial, case):
                        return
                op._v_signature = pinning.signature(op)

    capabilities.attempt(Capability.SWITCHING, fill, None)
    return bool(ops)


def _that_fit(ops: Layers, host: Host, pristine: PristineWeights) -> set[str]:
    """The layers that lack a pristine copy, as far as there is VRAM to spare for one."""
    sizes = {name: op._v[2] for name, op in ops.items() if not pristine.find(name, _sources(op))}
    if not sizes or any(map(layers.is_packed, ops.values())):
        return set()
    room = host.memory.spare_between_runs() - 2 * memory.RESERVE
    totals = itertools.accumulate(sizes.values())
    return {name for name, total in zip(sizes, totals, strict=True) if total <= room}


def _try_merge(op: Any, host: Host) -> None:
    """ComfyUI fills the slot again, and must come to the same bits."""
    ours = casts.bytes_in_ram(_contents(op))  # it waits for our merge; an upload would not
    casts.fill([op], host.device, host.compute_dtype)
    if not all(map(torch.equal, ours, casts.bytes_in_ram(_contents(op)))):
        raise Differs("it merges a LoRA in another way")


def _can_be_merged(op: Any, host: Host) -> bool:
    """The layers of `fp8_e4m3fn_fast` merge in a type of their own."""
    if not hasattr(op, "_v") or host.layers.unsupported(op):
        return False
    return not (layers.is_packed(op) and op.weight.dtype in formats.FP8)


def _groups(ops: Layers) -> Iterator[Layers]:
    group: Layers = {}
    size = 0
    for name, op in ops.items():
        group[name], size = op, size + op._v[2]
        if size >= _GROUP_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _sources(op: Any) -> list[Tensor]:
    return [tensor for tensor in (op.weight, op.bias) if tensor is not None]


def _contents(op: Any) -> list[Tensor]:
    return [tensor for tensor in (op._v_weight, op._v_bias) if tensor is not None]


def _restore(ops: Layers, device: torch.device, pristine: PristineWeights, keep: set[str]) -> None:
    pairs: list[tuple[Tensor, Tensor]] = []
    to_upload = {}
    for name, op in ops.items():
        copies = pristine.find(name, _sources(op))
        # A LoRA that resizes a weight makes it lose its slot, and get another one later.
        if copies and op._v_weight.data_ptr() == op._v[1]:
            pairs += zip(_contents(op), copies, strict=True)
        else:
            to_upload[name] = op
    copy_all(pairs)
    with uploads.unpatched(unfilled := list(to_upload.values())):
        casts.fill(unfilled, device)
    for name, op in to_upload.items():
        if name in keep:
            pristine.keep(name, _sources(op), _contents(op))


def _merge(path: str, op: Any, patches: dict[str, Any], dtype: Any) -> None:
    for name, slot in zip(CAST, (op._v_weight, op._v_bias), strict=True):
        key = f"{path}.{name}"
        if slot is not None and key in patches:
            weight = slot.to(casts.compute_dtype(op, dtype))
            quantised = formats.is_quantised(slot)
            weight = weight.dequantize() if quantised else weight
            merged = comfy.lora.calculate_weight(patches[key], weight, key, weight.dtype)
            if merged is slot:
                continue
            seed = comfy.utils.string_to_seed(op.seed_key)
            if quantised:
                rounding = {"scale": "recalculate", "stochastic_rounding": seed}
                slot.copy_(slot.requantize_from_float(merged, **rounding))
            else:
                slot.copy_(comfy.float.stochastic_rounding(merged, slot.dtype, seed=seed))
