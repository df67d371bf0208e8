"""Decides which layers of a dynamic model stay in VRAM when not all can.

ComfyUI keeps the start of a model's address range, where it puts the largest layers. Some blocks
then stream most of their weights and others none, so the GPU and the bus take turns at waiting.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from warmstart.torchutil import devices

from . import pinning

_DONE = "warmstart_spread"
_SMALL = 64 * 2**10  # bytes; starting such a layer's upload takes longer than the upload
_ALIGNMENT = 512
_GOLDEN = 0.618034  # the fractions of its multiples are evenly spread, however few are taken


def spread(
    model: nn.Module, vbar: Any, blocks: Iterable[Sequence[Any]], device: torch.device
) -> None:
    """Moves the slots, once, so that each block streams about as many bytes, whatever fits.

    That empties them. So it is left while all are resident, and nothing streams anyway.
    """
    if vars(vbar).get(_DONE) or vbar.loaded_size() >= vbar.offset:
        return
    slotted = _slotted(model, vbar)
    # From 0.33.0 a model can ask for one range of addresses for each block.
    if any(hasattr(m, "_v_block") or hasattr(m, "_prefetch") for m in model.modules()):
        return
    depths = _depths(blocks, set(slotted))
    order = [op for op in slotted if op not in depths]
    order += sorted(depths, key=depths.__getitem__, reverse=True)
    sizes = [op._v[2] + -op._v[2] % _ALIGNMENT for op in order]
    devices.synchronize(device)  # queued work reads the old places
    for op, address in zip(order, itertools.accumulate([vbar.base_addr, *sizes]), strict=False):
        op._v, op._v_signature = (vbar, address, op._v[2]), None
    vars(vbar)[_DONE] = True


def claim(model: nn.Module, vbar: Any) -> None:
    """Takes the pages that fit before any is filled. The first block's activations evict the rest.

    Otherwise the early blocks would fill slots that they lose again to the later ones.
    """
    for op in _slotted(model, vbar):
        if pinning.signature(op) is None:
            return


def _slotted(model: nn.Module, vbar: Any) -> list[Any]:
    modules: Iterable[Any] = model.modules()
    found = (op for op in modules if hasattr(op, "_v") and op._v[0] is vbar)
    return sorted(found, key=lambda op: op._v[1])


def _depths(blocks: Iterable[Sequence[Any]], slotted: set[Any]) -> dict[Any, float]:
    """For each layer, how many bytes the average block streams when this one begins to.

    Small layers go first. Each block gives up its next one at another point of that layer's size.
    """
    depths: dict[Any, float] = {}
    for number, ops in enumerate(blocks):
        layers = [op for op in ops if op in slotted and op._v[2] > _SMALL]
        layers.sort(key=lambda op: (op._v[2], op._v[1]))
        before, share = 0, number * _GOLDEN % 1
        for _, neighbours in itertools.groupby(layers, _kind):
            group = list(neighbours)
            size = sum(op._v[2] for op in group)
            depths |= dict.fromkeys(group, before + share * size)
            before += size
    return depths


def _kind(op: Any) -> Hashable:
    """Attention's square layers stay side by side, where one product serves them all."""
    is_square = op.bias is None and len(set(op.weight.shape)) == 1
    return op._v[2] if is_square else op
