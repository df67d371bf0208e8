"""The tuned path for diffusers' UNet and ControlNet. Each rewrite is checked on first use."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.controlnets.controlnet import ControlNetModel, ControlNetOutput
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel, UNet2DConditionOutput
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ..model.families import Family, Rewrite
from ..ops.channels_last import ChannelsLast, is_plain_3x3, transposed
from .lora_layers import base_of

OUTPUTS = {UNet2DConditionModel: UNet2DConditionOutput, ControlNetModel: ControlNetOutput}
_USUAL_ARGUMENTS = 3  # the latent, the timestep and the prompt; pipelines name the rest


def replayable_step(
    kind: Any, step: Callable[..., Any], forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`step(forward, args, kwargs)` for a model of this class, in a form that a graph can replay.

    The timestep becomes a tensor on the device, and the result leaves the step as a tuple.
    """
    args, kwargs = list(args), dict(kwargs)
    if len(args) > _USUAL_ARGUMENTS:
        names = [*inspect.signature(kind.forward).parameters][1 + _USUAL_ARGUMENTS :]
        kwargs |= zip(names, args[_USUAL_ARGUMENTS:], strict=False)
        del args[_USUAL_ARGUMENTS:]
    sample = args[0] if args else kwargs.get("sample")
    holder, place = (args, 1) if len(args) > 1 else (kwargs, "timestep")
    if isinstance(sample, Tensor) and sample.is_cuda and (holder is args or place in holder):
        _put_on_device(holder, place, sample.device)
    as_object = kwargs.get("return_dict", True)
    result = step(forward, tuple(args), kwargs | {"return_dict": False})
    return OUTPUTS[kind](*result) if as_object else result


def _put_on_device(holder: Any, place: int | str, device: torch.device) -> None:
    dtype = torch.float64 if isinstance(holder[place], float) else None
    holder[place] = torch.as_tensor(holder[place], dtype=dtype, device=device)


def _is_stock(layer: Any, kind: type[nn.Module]) -> bool:
    """An adapter around it is merged into it, or else keeps the whole block uncompiled."""
    return type(base := base_of(layer)) is kind and getattr(base, "bias", True) is not None


def _is_plain_resnet(block: Any) -> bool:
    return (
        type(block) is ResnetBlock2D
        and block.upsample is block.downsample is None
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and not (block.skip_time_act or (block.training and block.dropout.p))
        and all(_is_stock(norm, nn.GroupNorm) for norm in (block.norm1, block.norm2))
        and all(_is_stock(conv, nn.Conv2d) for conv in (block.conv1, block.conv2))
        and _is_stock(block.nonlinearity, nn.SiLU)
        and _is_stock(block.time_emb_proj, nn.Linear)
        and (block.conv_shortcut is None or _is_stock(block.conv_shortcut, nn.Conv2d))
    )


def _resnet(ops: ChannelsLast, block: Any, input_tensor: Tensor, temb: Tensor) -> Tensor:
    layers = block.norm1, block.conv1, block.norm2, block.conv2
    return ops.res_block(layers, block.time_emb_proj, block.conv_shortcut, input_tensor, temb)


def _is_plain_upsample(block: Any) -> bool:
    plain = type(block) is Upsample2D and block.interpolate and block.norm is None
    conv = getattr(block, "conv", None)
    return plain and _is_stock(conv, nn.Conv2d) and is_plain_3x3(base_of(conv))


def _upsample(
    ops: ChannelsLast, block: Any, x: Tensor, output_size: Any = None, derived: Any = None
) -> Tensor:
    return ops.upsample(block.conv, x, output_size, derived)


def _norm(ops: ChannelsLast, layer: Any, x: Tensor) -> Tensor:
    result: Tensor = ops.norm(layer, x) if x.ndim == 4 else layer.forward(x)
    return result


FAMILY = Family(
    "UNet",
    (BasicTransformerBlock,),
    (
        Rewrite(_is_plain_resnet, _resnet),
        Rewrite(_is_plain_upsample, _upsample, derive=transposed),
        Rewrite(lambda layer: _is_stock(layer, nn.GroupNorm), _norm),
        Rewrite(lambda layer: _is_stock(layer, nn.Conv2d), ChannelsLast.conv),
    ),
    replayable=True,
)
