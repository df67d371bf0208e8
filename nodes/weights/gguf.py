"""Reads the layers of the ComfyUI-GGUF pack, which keeps a LoRA beside a packed weight."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmstart.base.override import Override
from warmstart.base.packages import package_of
from warmstart.kernels.quantised.gguf_blocks import BlockType
from warmstart.weights.formats import Dense, Gguf, Hosted, Packed

from ..comfyui import compat
from ..comfyui.compat import Capability, Differs, capabilities
from .patches import LORA, low_rank

_UNPACKED_TYPES = (None, "F32", "F16")
_RANK_STEP = 16  # a rank is padded to a multiple, so that one kernel serves all
_TRIAL_ROWS = 16


def is_layer(module: nn.Module) -> bool:
    return any(base.__name__ == "GGMLLayer" for base in type(module).__mro__)


def packages(patcher: Any) -> set[str]:
    """The pack's, if it loaded this model. Its norms and convolutions then count as ComfyUI's."""
    kind = type(patcher)
    return {package_of(kind.__module__)} if kind.__name__ == "GGUFModelPatcher" else set()


def is_packed(tensor: object) -> bool:
    """The pack also wraps tensors that are stored as they are."""
    return _type_name(tensor) not in _UNPACKED_TYPES


def unwrapped(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if type(tensor).__name__ == "GGMLTensor" else tensor


def read(layer: Any, data: Tensor, dtype: torch.dtype) -> Packed:
    """`data` are the bytes of the layer's weight, on the device."""
    weight = layer.weight
    if (name := _type_name(weight)) in BlockType.__members__:
        case, trial = (type(layer), name, layer.dequant_dtype), partial(_try, layer, weight)
        agrees = capabilities.verdict(Capability.FORMATS, case, trial, False)
        if agrees and (ours := _in_format(layer, weight, data, dtype)) is not None:
            return ours

    def unpack(parts: Sequence[Tensor], dtype: torch.dtype) -> Any:
        return unwrapped(layer.get_weight(_like(weight, parts[0], weight.shape), dtype)).to(dtype)

    # In each call the pack uploads the patches, and it unpacks its rarest types on the CPU.
    return Hosted(tuple(weight.shape), dtype, f"GGUF {name}", (data,), unpack=unpack)


def staying_in_vram(patcher: Any) -> AbstractContextManager[None]:
    """On a change of LoRA the pack moves the whole model to RAM and back. If it fits, it stays."""

    def unpatch(own: Any, args: Any, kwargs: Any) -> Any:
        return own(None, *args[1:], **kwargs) if args else own(**kwargs)

    def load(own: Any, args: Any, kwargs: Any) -> Any:
        fits = False
        with suppress(*compat.CHANGES):
            device, spare = args
            model = patcher.model
            fits = spare > 0 and model.device == device and not model.model_lowvram
        with Override(patcher, "unpatch_model", unpatch) if fits else nullcontext():
            return own(*args, **kwargs)

    return Override(patcher, "partially_load", load) if packages(patcher) else nullcontext()


def _type_name(tensor: object) -> str | None:
    return getattr(getattr(tensor, "tensor_type", None), "name", None)


def _like(weight: Any, data: Tensor, shape: Sequence[int], patches: Any = None) -> Any:
    patches = weight.patches if patches is None else patches
    return type(weight)(data, tensor_type=weight.tensor_type, tensor_shape=shape, patches=patches)


def _in_format(layer: Any, weight: Any, data: Tensor, dtype: torch.dtype) -> Packed | None:
    """None if it has a patch that is not a plain LoRA."""
    shape, kind = tuple(weight.shape), BlockType[_type_name(weight) or ""]
    data = data.view(torch.uint8).reshape(shape[0], -1)
    factors = [_factors(p, shape, data.device) for patches, _ in weight.patches for p in patches]
    if kind.width(data) != shape[1] or any(pair is None for pair in factors):
        return None
    work = {None: torch.float16, "target": dtype}.get(layer.dequant_dtype, layer.dequant_dtype)
    if not factors and kind is BlockType.BF16:
        return Dense(shape, dtype, data.view(torch.bfloat16))
    if not factors:
        return Gguf(shape, dtype, data, kind, work)
    ups, downs = zip(*filter(None, factors), strict=True)
    up, down = torch.cat(ups, 1).to(dtype), torch.cat(downs).to(dtype)
    if padding := -len(down) % _RANK_STEP:
        up, down = F.pad(up, (0, padding)), F.pad(down, (0, 0, 0, padding))
    return Gguf(shape, dtype, data, kind, work, up, down)


def _factors(
    patch: Sequence[Any], shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """Two matrices whose product the patch adds to the weight, if that is all that it does."""
    if (factors := low_rank(patch, shape)) is None:
        return None
    up, down, scale, axis, first, length = factors
    up, down = (part.to(device, non_blocking=device.type != "cpu") for part in (up, down))
    up = up.float() * scale
    around = first, shape[axis] - first - length
    if axis == 0:
        return F.pad(up, (0, 0, *around)) if any(around) else up, down
    return up, F.pad(down, around)


def _try(layer: Any, weight: Any) -> bool:
    """The first rows of the layer, with a strong LoRA on some, by the pack and by us."""
    data = unwrapped(weight).reshape(weight.shape[0], -1)[:_TRIAL_ROWS].cpu()
    (rows, _), width = data.shape, weight.shape[1]
    generator = torch.Generator().manual_seed(0)
    up, down, x = (
        torch.randn(size, generator=generator, device="cpu").float()
        for size in ((rows // 2, 2), (2, width), (4, width))
    )
    lora = LORA(set(), (up, down, 0.05, None, None, None))
    replica = copy.copy(layer)
    for patches in ([], [([(0.7, lora, 1.0, (0, rows // 2, rows // 2), None)], "weight")]):
        small = _like(weight, data, torch.Size((rows, width)), patches)
        vars(replica).update(weight=small, bias=None)
        ours, theirs = _in_format(layer, small, data, x.dtype), replica.forward(x)
        if ours is None or (ours.linear(x, None) - theirs).norm() > 1e-2 * theirs.norm():
            raise Differs(f"ComfyUI-GGUF unpacks {_type_name(weight)} in another way")
    return True
