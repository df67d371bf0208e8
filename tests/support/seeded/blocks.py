"""One block of each much used family with its arguments, at its template's size or a tiny one.

ComfyUI must be importable. Each function takes whether to be full-size, the settings of ComfyUI's
layers, and `noise(*shape, dtype=...)`.
"""

import comfy.ops
import torch
from comfy.ldm.flux import layers as flux
from comfy.ldm.krea2 import model as krea
from comfy.ldm.lightricks import av_model as ltx
from comfy.ldm.lumina.model import JointTransformerBlock
from comfy.ldm.minimax.model import DiTBlock
from comfy.ldm.qwen_image.model import QwenImageTransformerBlock
from comfy.ldm.wan.model import WanAttentionBlock

from . import quantised


def _rotations(noise, *shape, dtype=torch.float32):
    angles = noise(*shape, dtype=torch.float32)
    entries = angles.cos(), -angles.sin(), angles.sin(), angles.cos()
    return torch.stack(entries, -1).unflatten(-1, (2, 2)).to(dtype)


def minimax_h3(full, layers, noise):
    width, heads, hidden, tokens = (5376, 56, 14336, 16321) if full else (64, 2, 128, 9)
    block = DiTBlock(width, heads, 128, hidden, 8, 1e-5, 1e-5, apply_silu=False, **layers)
    x = noise(tokens, width)
    rows = (torch.arange(tokens, device=x.device) * 30 // tokens).clamp(max=5)
    return block, dict(
        x=x, t_emb=noise(2, 8) / 4, mod_segments=[(None, None, rows)],
        rope_freqs=_rotations(noise, 1, tokens, 1, 48, dtype=x.dtype),
    )  # fmt: skip


def ltx_2(full, layers, noise):
    heads, frames, patches, sounds, words = (32, 16, 880, 126, 1024) if full else (2, 3, 4, 5, 7)
    video, audio, tokens = 128 * heads, 64 * heads, frames * patches
    block = ltx.BasicAVTransformerBlock(
        video, audio, heads, heads, 128, 64, video, audio,
        apply_gated_attention=True, cross_attention_adaln=True, **layers,
    )  # fmt: skip

    def by_frame(count):
        return ltx.CompressedTimestep(noise(1, frames, count * video) / 4, patches, per_frame=True)

    def positions(count, pairs):
        return _rotations(noise, 1, count, heads, pairs, dtype=layers["dtype"]), True

    return block, dict(
        x=(noise(1, tokens, video), noise(1, sounds, audio)),
        v_context=noise(1, words, video), a_context=noise(1, words, audio),
        v_timestep=by_frame(9), a_timestep=noise(1, 1, 9 * audio) / 4,
        v_pe=positions(tokens, 64), a_pe=positions(sounds, 32),
        v_cross_pe=positions(tokens, 32), a_cross_pe=positions(sounds, 32),
        v_cross_scale_shift_timestep=by_frame(4), v_cross_gate_timestep=by_frame(1),
        a_cross_scale_shift_timestep=noise(1, 1, 4 * audio) / 4,
        a_cross_gate_timestep=noise(1, 1, audio) / 4,
        v_prompt_timestep=noise(1, 1, 2 * video) / 4, a_prompt_timestep=noise(1, 1, 2 * audio) / 4,
    )  # fmt: skip


def z_image(full, layers, noise):
    heads, tokens = (30, 4160) if full else (3, 9)
    width = 128 * heads
    block = JointTransformerBlock(
        0, width, heads, heads, 256, 8 / 3, 1e-5, True, z_image_modulation=True,
        operation_settings=layers,
    )  # fmt: skip
    return block, dict(
        x=noise(1, tokens, width), x_mask=None, adaln_input=noise(1, 256) / 4,
        freqs_cis=_rotations(noise, 1, tokens, 1, 64),
    )  # fmt: skip


def wan_14b(full, layers, noise):
    heads, hidden, tokens, words = (40, 13824, 33600, 512) if full else (2, 256, 9, 5)
    width = 128 * heads
    block = WanAttentionBlock(
        "t2v_cross_attn", width, hidden, heads, cross_attn_norm=True, operation_settings=layers
    )
    return block, dict(
        x=noise(1, tokens, width), e=noise(1, 1, 6, width) / 4, context=noise(1, words, width),
        freqs=_rotations(noise, 1, tokens, 1, 64),
    )  # fmt: skip


def krea_2(full, layers, noise):
    heads, tokens = (48, 4299) if full else (4, 9)
    width = 128 * heads
    block = krea.SingleStreamBlock(width, heads, 4, kvheads=max(heads // 4, 2), **layers)
    return block, dict(
        x=noise(1, tokens, width), vec=noise(1, 1, 6 * width) / 4,
        freqs=_rotations(noise, 1, 1, tokens, 64),
    )  # fmt: skip


def qwen_edit(full, layers, noise):
    """With one reference picture."""
    heads, picture, words = (24, 4096, 223) if full else (2, 4, 5)
    width = 128 * heads
    return QwenImageTransformerBlock(width, heads, 128, **layers), dict(
        hidden_states=noise(1, 2 * picture, width), encoder_hidden_states=noise(1, words, width),
        encoder_hidden_states_mask=None, temb=noise(1, width) / 4,
        image_rotary_emb=_rotations(noise, 1, 1, 2 * picture + words, 64, dtype=layers["dtype"]),
    )  # fmt: skip


def _klein(kind, full, layers, noise, **settings):
    heads, picture, words = (32, 8192, 512) if full else (2, 9, 5)
    width = 128 * heads
    block = kind(width, heads, 3.0, modulation=False, mlp_silu_act=True, **settings, **layers)
    vectors = [flux.ModulationOut(*(noise(1, 1, width) / 4 for _ in range(3))) for _ in range(4)]
    streams = noise(1, picture, width), noise(1, words, width)
    return block, streams, vectors, _rotations(noise, 1, 1, picture + words, 64)


def klein_double(*given):
    block, (img, txt), vectors, pe = _klein(flux.DoubleStreamBlock, *given, proj_bias=False)
    return block, dict(img=img, txt=txt, vec=(tuple(vectors[:2]), tuple(vectors[2:])), pe=pe)


def klein_single(*given):
    block, streams, vectors, pe = _klein(flux.SingleStreamBlock, *given, bias=False)
    return block, dict(x=torch.cat(streams, 1), vec=vectors[0], pe=pe)


FAMILIES = {
    make.__name__: make
    for make in (minimax_h3, ltx_2, z_image, wan_14b, krea_2, qwen_edit, klein_double, klein_single)
}


@torch.no_grad()
def seeded(name, stored=None, *, full=False, device="cpu", dtype=torch.float32):
    """`stored` is one of `quantised.FORMATS`."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    def made(operations, device):
        layers = {"operations": operations, "dtype": dtype, "device": device}
        return FAMILIES[name](full, layers, noise)

    operations, state = comfy.ops.disable_weight_init, {}
    for key, like in made(operations, "meta")[0].state_dict().items():
        weight = noise(*like.shape) * (like.shape[-1] ** -0.5 if like.ndim > 1 else 0.5)
        state[key] = weight
        if stored and "gate_logits" not in key:
            parts = quantised._pack(quantised.FORMATS[stored], f"blocks.0.{key}", weight)
            state |= {whole.removeprefix("blocks.0."): part for whole, part in parts.items()}
    if stored:
        operations = comfy.ops.mixed_precision_ops(compute_dtype=dtype)
    block, arguments = made(operations, device)
    block.load_state_dict(state, assign=True)
    return block.eval().requires_grad_(False), arguments | {"transformer_options": {}}
