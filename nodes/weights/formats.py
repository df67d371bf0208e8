"""Reads the weight of a quantised linear layer of ComfyUI's as one of the engine's formats.

What ComfyUI does with such a weight depends on its file, the card and the layer's flags. Instead of
repeating those rules, a small replica of the layer is run beside each format that could fit.
A layer that none matches, in any layout, stays with ComfyUI's own operator.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import comfy.model_management as mm
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmstart.torchutil import modules
from warmstart.torchutil.values import SCALARS
from warmstart.weights.formats import Change, Dense, Fp8, Hosted, Int8, Packed, Weight

from ..comfyui import compat, complaints
from ..comfyui.compat import Capability, Differs, capabilities

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # comfy-kitchen's
_OWN_LAYOUTS = ("TensorCoreFP8Layout", "TensorWiseINT8Layout")
# The operators of other layouts may allocate a workspace by themselves, which voids a capture.
_CAPTURABLE_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreNVFP4Layout", "TensorCoreMXFP8Layout")
_TRIAL_ROWS = 16
# In fp32 the same arithmetic agrees far better than this, and rounding to int8 does far worse.
_SAME = 1e-3
_SIZES = ("in_features", "out_features")
_UNPACKING = ("_full_precision_mm", "comfy_force_cast_weights")


class Arithmetic(Enum):
    """How a layer multiplies by its weight."""

    DENSE = auto()
    UNPACKED = auto()  # only the weight is quantised
    ROUNDED = auto()  # its input is rounded to 8 bits too
    HOST = auto()


def is_quantised(weight: object) -> bool:
    return hasattr(weight, "__tensor_flatten__")


def parts_of(weight: Any) -> list[Tensor]:
    """The plain tensors that it is made of."""
    if not is_quantised(weight):
        return [weight]
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]


def joined(like: Any, parts: Sequence[Tensor]) -> Any:
    """The same weight, made of the first of these `parts`."""
    if not is_quantised(like):
        return parts[0]
    names, context = like.__tensor_flatten__()
    return like.__tensor_unflatten__(dict(zip(names, parts, strict=False)), context, 0, 0)


def is_narrow(weight: Tensor) -> bool:
    return is_quantised(weight) or weight.dtype in FP8


def arithmetic_of(layer: Any, dtype: torch.dtype) -> Arithmetic:
    """In a model that computes in `dtype`."""
    case, trial = (*_settings(layer), dtype), functools.partial(_try, layer, dtype)
    return capabilities.verdict(Capability.FORMATS, case, trial, Arithmetic.HOST)


def rounds_a_merge(layer: Any, dtype: torch.dtype) -> bool:
    """Whether it rounds a LoRA into its format even if it is streamed, under dynamic VRAM."""
    if (arithmetic := arithmetic_of(layer, dtype)) is not Arithmetic.HOST:
        return arithmetic is Arithmetic.ROUNDED
    unpacks = any(vars(layer).get(name) for name in _UNPACKING)
    return is_quantised(layer.weight) and not unpacks


def read(layer: Any, weight: Tensor, dtype: torch.dtype) -> Weight:
    """`weight` is the layer's as ComfyUI holds it on the device, with its LoRAs merged."""
    arithmetic, shape = arithmetic_of(layer, dtype), (layer.out_features, layer.in_features)
    if arithmetic is Arithmetic.HOST:
        return hosted(layer, weight, dtype)
    if is_quantised(weight) or (weight.dtype in FP8 and arithmetic is Arithmetic.ROUNDED):
        return _in_format(layer, weight, dtype, arithmetic)
    usual = arithmetic is Arithmetic.DENSE and weight.dtype == dtype
    return weight if usual else Dense(shape, dtype, weight)


def cast_settings(layer: Any, dtype: torch.dtype, *, keep_format: bool) -> dict[str, Any]:
    """For `cast_bias_weight`. Without `keep_format`, a LoRA may come merged into a dense weight."""
    settings = {"dtype": dtype, "bias_dtype": dtype, "compute_dtype": dtype}
    if is_quantised(layer.weight):
        return settings | {"dtype": layer.weight.dtype, "want_requant": keep_format}
    if layer.weight.dtype in FP8 and arithmetic_of(layer, dtype) is not Arithmetic.DENSE:
        merging = mm.lora_compute_dtype(mm.get_torch_device())
        return settings | {
            "dtype": layer.weight.dtype,
            "compute_dtype": merging,
            "want_requant": True,
        }
    return settings


def left_to_layer(layer: Any, dtype: torch.dtype) -> Hosted:
    """The layer fetches and patches its weight itself, in each call."""
    shape = layer.out_features, layer.in_features
    return Hosted(shape, dtype, "its own layer", multiply=lambda _, x, __: layer(x))


def hosted(
    layer: Any,
    weight: Any,
    dtype: torch.dtype,
    patches: tuple[Tensor, Callable[[Tensor], Sequence[Change]]] | None = None,
) -> Hosted:
    """A replica of the layer, with a weight that stays in place.

    `patches` are as for `Patched`. Its bias comes patched already.
    """
    others = {name: p.to(weight.device) for name, p in _other_parameters(layer).items()}
    parts = (*parts_of(weight), *(patches[:1] if patches else ()), *others.values())
    kind, attributes, read_patches = type(layer), _attributes(layer), patches and patches[1]
    like = joined(weight, [torch.empty_like(part, device="meta") for part in parts_of(weight)])
    made: dict[tuple[int, ...], nn.Module] = {}

    def multiply(given: Sequence[Tensor], x: Tensor, bias: Tensor | None) -> Any:
        if (key := tuple(map(id, given))) not in made:
            end = len(given) - len(others)
            weights = dict(zip(others, given[end:], strict=True), weight=joined(like, given))
            functions = {}
            if read_patches:  # by whether it has any, a layer picks its arithmetic
                changes = read_patches(given[end - 1])
                functions = {"weight_function": changes, "bias_function": [torch.positive]}
            made.clear()
            made[key] = modules.assemble(kind, attributes | functions, weights, {})
        vars(made[key])["bias"] = bias
        return made[key].forward(x)

    safe = not is_quantised(weight) or _is_one_of(weight, _CAPTURABLE_LAYOUTS)
    shape, label = (layer.out_features, layer.in_features), repr(_settings(layer))
    return Hosted(shape, dtype, label, parts, multiply, None, safe)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, group: int) -> Any:
    return torch.ops.comfy_kitchen.int8_linear(
        x, weight, scales, bias, _TYPE_CODES[x.dtype], group > 0, group or 256
    )


def _in_format(layer: Any, weight: Any, dtype: torch.dtype, arithmetic: Arithmetic) -> Packed:
    shape, rounded = tuple(weight.shape), arithmetic is Arithmetic.ROUNDED
    if is_quantised(weight):
        data, scale = weight.layout_cls.get_plain_tensors(weight)
    else:
        data, scale = weight, _one(weight.device)
    if data.dtype == torch.int8:
        group = weight.params.convrot_groupsize * getattr(weight.params, "convrot", False)
        return Int8(shape, dtype, data, scale, group, rounded)
    input_scale = getattr(layer, "input_scale", None)
    input_scale = _one(data.device) if input_scale is None else input_scale.to(data.device)
    return Fp8(shape, dtype, data, scale, rounded, input_scale if rounded else None)


@functools.cache
def _one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.float32, device=device)


def _settings(layer: Any) -> tuple[object, ...]:
    """All about a layer that ComfyUI could pick its arithmetic by, apart from its sizes."""
    weight = layer.weight
    own = [(n, v) for n, v in _attributes(layer).items() if type(v) in SCALARS and n not in _SIZES]
    layout: list[object] = [weight.dtype]
    if is_quantised(weight):
        layout.append(weight.layout_cls)
        for field in dataclasses.fields(weight.params):
            value = getattr(weight.params, field.name)
            if field.name != "orig_shape":
                layout.append(value.numel() > 1 if isinstance(value, Tensor) else value)
    return type(layer).forward, *sorted(own), *layout, *_other_parameters(layer)


def _attributes(layer: Any) -> dict[str, Any]:
    own = {n: v for n, v in modules.attributes(layer) if not compat.is_bookkeeping(n)}
    forced = getattr(layer, "comfy_force_cast_weights", False)
    return own | {"comfy_cast_weights": True, "comfy_force_cast_weights": forced}


def _other_parameters(layer: Any) -> dict[str, Tensor]:
    named = modules.weights(layer)
    return {n: p for n, p in named if p is not None and n not in ("weight", "bias")}


@torch.inference_mode()  # as in a job; outside it, torch takes a layer apart before ComfyUI sees it
@complaints.collected("comfy_kitchen.tensor.fp8")  # that a CPU has no product in fp8
def _try(layer: Any, dtype: torch.dtype) -> Arithmetic:
    """On the CPU and in fp32, where different arithmetic gives clearly different results."""
    real, others = layer.weight, _other_parameters(layer)
    stored = real.storage_dtype if is_quantised(real) else real.dtype
    packed = is_narrow(real)
    if others.keys() - {"input_scale"} or (packed and not _is_known_layout(real)):
        return Arithmetic.HOST
    width = max(getattr(getattr(real, "params", None), "convrot_groupsize", 0), 256)
    generator = torch.Generator().manual_seed(0)
    dense, x = torch.randn(2, _TRIAL_ROWS, width, generator=generator, device="cpu").float()
    if is_quantised(real):
        weight = real.requantize_from_float(dense, scale="recalculate")
        if real.dtype != dtype:  # then the small weight must not have its input's type either
            weight = weight.to(torch.bfloat16)
    else:
        weight = dense.to(stored if packed else torch.float32)
    scales = {name: torch.tensor(3 / 448, device="cpu") for name in others}  # so that some saturate
    attributes = _attributes(layer) | dict(zip(_SIZES, (width, _TRIAL_ROWS), strict=True))
    replica = modules.assemble(
        type(layer), attributes, {"weight": weight, "bias": None} | scales, {}
    )

    expected = [replica.forward(x.clone())]
    if with_activation := getattr(comfy.ops, "linear_input_act", None):
        expected.append(with_activation(replica, x.clone(), "gelu_tanh"))
    for arithmetic in _candidates(real):
        ours: Packed = Dense(dense.shape, x.dtype, weight)
        if arithmetic is not Arithmetic.DENSE:
            ours = _in_format(replica, weight, x.dtype, arithmetic)
        gelu = F.gelu(x, approximate="tanh")
        results = ours.linear(x, None), ours.linear(gelu, None)
        if all(itertools.starmap(_agree, zip(results, expected, strict=False))):
            return arithmetic
    raise Differs(f"no format matches its {stored} layers")


def _is_known_layout(weight: Any) -> bool:
    if not is_quantised(weight):
        return True
    return _is_one_of(weight, _OWN_LAYOUTS) and tuple(weight.storage_shape) == tuple(weight.shape)


def _is_one_of(weight: Any, layouts: Sequence[str]) -> bool:
    return any(kind.__name__ in layouts for kind in weight.layout_cls.__mro__)


def _candidates(weight: Any) -> Iterator[Arithmetic]:
    if is_narrow(weight):
        yield Arithmetic.ROUNDED
    yield Arithmetic.UNPACKED if is_quantised(weight) else Arithmetic.DENSE


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= _SAME * theirs.norm())
