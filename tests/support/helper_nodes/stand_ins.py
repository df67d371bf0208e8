"""Stand-ins for the templates' text encoders and VAEs that cannot be loaded from a small file."""

import zlib
from functools import partial
from types import SimpleNamespace

import comfy.sd
import torch

from . import NODE_CLASS_MAPPINGS, _set, node


@node("CLIP", width="INT", options="STRING")
def SeededClip(width, options):
    encode = partial(NODE_CLASS_MAPPINGS["SeededPrompt"]().run, width=width, least=0)
    return SimpleNamespace(
        tokenize=lambda text, **_: text,
        encode_from_tokens_scheduled=lambda text: encode(text=text, options=options)[0],
    )


@node("VAE")
def NarrowH3Vae():
    """ComfyUI builds only the published size. This decoder is too shallow to be compiled."""
    from comfy.ldm.minimax import vae

    with _set(vae, "ViT3DDecoder", partial(vae.ViT3DDecoder, num_layers=2, heads=4)):
        model = vae.MiniMaxH3VideoVAE(ch=32, ch_mult=(1, 1, 1, 2, 2, 2))
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        weight.data.normal_(0, weight.shape[1:].numel() ** -0.5, generator=generator)
    with _set(vae, "MiniMaxH3VideoVAE", lambda **_: model):
        return comfy.sd.VAE(model.state_dict(), dtype=torch.float32)


@node("VAE")
def NoiseVae():
    """An audio VAE with LTX-2's latents, whose sound is its latent's values."""
    model = SimpleNamespace(
        latent_frequency_bins=16,
        output_sample_rate=44100,
        num_of_latents_from_frames=lambda frames, _: frames,
    )
    return SimpleNamespace(
        latent_channels=8,
        first_stage_model=model,
        decode=lambda latent: latent.reshape(len(latent), -1, 2).tanh().repeat(1, 16, 1),
    )
