"""Channels-last forms of the UNet's convolution blocks. Each is checked against the original.

They are written out, since compiling convolutions with symbolic sizes takes minutes.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from warmstart.model.families import Rewrite
from warmstart.ops.channels_last import (
    ChannelsLast,
    is_plain_3x3,
    is_pointwise,
    to_map,
    to_tokens,
    transposed,
)

from ..comfyui.compat import class_named
from ..weights.layers import is_packed

SpatialTransformer = class_named("comfy.ldm.modules.attention.SpatialTransformer")
ResBlock = class_named("comfy.ldm.modules.diffusionmodules.openaimodel.ResBlock")
Upsample = class_named("comfy.ldm.modules.diffusionmodules.openaimodel.Upsample")


def _is_made_of(layers: Any, *kinds: type[nn.Module]) -> bool:
    return (
        type(layers) is nn.Sequential
        and len(layers) == len(kinds)
        and all(_is_stock(layer, kind) for layer, kind in zip(layers, kinds, strict=True))
    )


def _is_stock(layer: Any, kind: type[nn.Module]) -> bool:
    """A rewrite reads a layer's weights and never calls it, so a subclass would be ignored."""
    known = type(layer) is kind or type(layer).__module__ == "comfy.ops"
    if kind is nn.Linear and is_packed(layer):  # which is called, in its twin's form
        return layer.bias is not None
    return known and isinstance(layer, kind) and getattr(layer, "bias", True) is not None


def _is_plain_res_block(block: Any) -> bool:
    return (
        type(block) is ResBlock
        and not (block.updown or block.use_scale_shift_norm or block.exchange_temb_dims)
        and not (block.skip_t_emb or block.training)
        and _is_made_of(block.in_layers, nn.GroupNorm, nn.SiLU, nn.Conv2d)
        and _is_made_of(block.emb_layers, nn.SiLU, nn.Linear)
        and _is_made_of(block.out_layers, nn.GroupNorm, nn.SiLU, nn.Dropout, nn.Conv2d)
        and any(_is_stock(block.skip_connection, kind) for kind in (nn.Identity, nn.Conv2d))
    )


def _res_block(ops: ChannelsLast, block: Any, x: Tensor, emb: Tensor) -> Tensor:
    first_norm, _, first_conv = block.in_layers
    second_norm, _, _, second_conv = block.out_layers
    layers = first_norm, first_conv, second_norm, second_conv
    return ops.res_block(layers, block.emb_layers[1], block.skip_connection, x, emb)


def _is_plain_transformer(block: Any) -> bool:
    if type(block) is not SpatialTransformer or not _is_stock(block.norm, nn.GroupNorm):
        return False
    kind = nn.Linear if block.use_linear else nn.Conv2d
    return all(
        _is_stock(layer, kind) and (block.use_linear or is_pointwise(layer))
        for layer in (block.proj_in, block.proj_out)
    )


def _transformer(
    ops: ChannelsLast,
    block: Any,
    x: Tensor,
    context: Any = None,
    transformer_options: Any = None,
    *,
    part: Callable[..., Tensor],
) -> Tensor:
    options = {} if transformer_options is None else transformer_options
    options["activations_shape"] = list(x.shape)
    tokens = part(_into_tokens, x)
    for index, inner in enumerate(block.transformer_blocks):
        options["block_index"] = index
        own_context = context[index] if isinstance(context, list) else context
        tokens = inner(tokens, context=own_context, transformer_options=options)
    return part(_back_onto, x, tokens)


def _into_tokens(ops: ChannelsLast, block: Any, x: Tensor) -> Tensor:
    return ops.project(block.proj_in, to_tokens(ops.norm(block.norm, x)))


def _back_onto(ops: ChannelsLast, block: Any, x: Tensor, tokens: Tensor) -> Tensor:
    tokens = ops.project(block.proj_out, tokens, with_bias=False)
    return ops.add(to_map(tokens, x), x, block.proj_out.bias)


def _is_plain_upsample(block: Any) -> bool:
    plain = type(block) is Upsample and block.use_conv and _is_stock(block.conv, nn.Conv2d)
    return plain and is_plain_3x3(block.conv)


def _upsample(
    ops: ChannelsLast, block: Any, x: Tensor, output_shape: Any = None, derived: Any = None
) -> Tensor:
    return ops.upsample(block.conv, x, output_shape and output_shape[2:], derived)


def _is_head(layers: Any) -> bool:
    return _is_made_of(layers, nn.GroupNorm, nn.SiLU, nn.Conv2d)


def _head(ops: ChannelsLast, layers: Any, x: Tensor) -> Tensor:
    norm, _, conv = layers
    return ops.conv(conv, ops.norm(norm, x, silu=True))


ALL = (
    Rewrite(_is_plain_res_block, _res_block),
    Rewrite(_is_plain_transformer, _transformer, inner_list="transformer_blocks"),
    Rewrite(_is_plain_upsample, _upsample, derive=transposed),
    Rewrite(_is_head, _head),
    Rewrite(lambda layer: _is_stock(layer, nn.Conv2d), ChannelsLast.conv),
)
