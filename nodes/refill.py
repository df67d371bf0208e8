"""Merges new LoRAs into a dynamic model's slots, starting from pristine weights.

The arithmetic is ComfyUI's own, so a slot has the same bits whoever filled it. A slot that is not
filled here stays marked as empty, and ComfyUI fills it on first use. A quantised file gets no
pristine copies, which would take the VRAM that it was chosen to save.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import comfy.float
import comfy.lora
import comfy.utils
import torch
from torch import Tensor

from warmstart.host import Host, memory
from warmstart.torchutil.modules import copy_all
from warmstart.weights.pristine import PristineWeights

from . import layers, weights
from .comfyui import formats, pinning
from .comfyui.compat import Capability, Differs, capabilities
from .layers import CAST

Layers = dict[str, Any]

# One group is uploaded while the one before it is merged.
_GROUP_BYTES = 256 * 2**20
# Uploading a layer of this size takes longer than the Python that launches it.
_SLOW_LAYER_BYTES = 16 * 2**20


class Refill:
    """The slots that wait for one switch. All methods need the model to be held."""

    def __init__(self, patcher: Any, stale: Layers, host: Host, pristine: PristineWeights) -> None:
        self._patches, self._host, self._pristine = patcher.patches, host, pristine
        self._waiting = {
            op: name for name, op in stale.items() if hasattr(op, "_v") and _can_be_merged(op)
        }
        self._to_keep: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def plan(self, *, keep: bool) -> bool:
        """Decides which layers get a pristine copy. True if the GPU would wait for the uploads."""
        sizes = {
            name: op._v[2]
            for op, name in self._waiting.items()
            if not self._pristine.find(name, _sources(op))
        }
        room = self._host.memory.spare_between_runs() - 2 * memory.RESERVE if keep and sizes else 0
        if any(map(layers.is_packed, self._waiting)):
            room = 0
        totals = itertools.accumulate(sizes.values())
        self._to_keep = {name for name, total in zip(sizes, totals, strict=True) if total <= room}
        return sum(sizes.values()) > _SLOW_LAYER_BYTES * len(self._waiting)

    def fill(self, wanted: Iterable[Any] | None = None) -> None:
        """Those of the `wanted` layers that still wait, or all."""
        chosen = [op for op in (self._waiting if wanted is None else wanted) if op in self._waiting]
        ops = {self._waiting.pop(op): op for op in dict.fromkeys(chosen)}
        empty = {name: op for name, op in ops.items() if op._v_signature is None}
        capabilities.attempt(Capability.SWITCHING, partial(self._fill, empty), None)

    def _fill(self, ops: Layers) -> None:
        for group in _groups(ops):
            _restore(group, self._host.device, self._pristine, self._to_keep)
            for name, op in group.items():
                _merge(name, op, self._patches, self._host.compute_dtype)
                if f"{name}.weight" in self._patches:
                    trial = partial(self._try_merge, op)
                    case = op._v_weight.dtype, getattr(op._v_weight, "layout_cls", None)
                    if not capabilities.confirm(Capability.SWITCHING, trial, case):
                        return
                op._v_signature = pinning.signature(op)

    def _try_merge(self, op: Any) -> None:
        """ComfyUI fills the slot again, and must come to the same bits."""
        ours = weights.bytes_in_ram(_contents(op))  # it waits for our merge; an upload would not
        weights.fill([op], self._host.device, self._host.compute_dtype)
        if not all(map(torch.equal, ours, weights.bytes_in_ram(_contents(op)))):
            raise Differs("it merges a LoRA in another way")


def _can_be_merged(op: Any) -> bool:
    """The layers of `fp8_e4m3fn_fast` merge in a type of their own."""
    return not layers.unsupported(op) and not (
        layers.is_packed(op) and op.weight.dtype in formats.FP8
    )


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
    _upload_unpatched(list(to_upload.values()), device)
    for name, op in to_upload.items():
        if name in keep:
            pristine.keep(name, _sources(op), _contents(op))


def _upload_unpatched(ops: list[Any], device: torch.device) -> None:
    names = [f"{name}_lowvram_function" for name in CAST]
    saved = [{name: vars(op).get(name) for name in names} for op in ops]
    try:
        for op in ops:
            vars(op).update(dict.fromkeys(names), _v_signature=None)
        weights.fill(ops, device)
    finally:
        for op, functions in zip(ops, saved, strict=True):
            vars(op).update(functions, _v_signature=None)


def _merge(path: str, op: Any, patches: dict[str, Any], dtype: Any) -> None:
    for name, slot in zip(CAST, (op._v_weight, op._v_bias), strict=True):
        key = f"{path}.{name}"
        if slot is not None and key in patches:
            weight, quantised = (
                slot.to(weights.compute_dtype(op, dtype)),
                formats.is_quantised(slot),
            )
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
