"""VAE Speedup on Stability AI's trained SDXL autoencoder, whose file SDXL_VAE names."""

import os

import comfy.sd
import diffusers
import numpy
import pytest
import torch
from matplotlib import cbook
from PIL import Image
from safetensors.torch import load_file

import warmstart
from support import launchers
from support.comfyui.fast_vae import counters, fast
from support.comfyui.workflows import error
from warmstart import kernels
from warmstart.diffusers import process
from warmstart.vae.checks import Checks
from warmstart.vae.network import Network

SIDES = (64, 112)

pytestmark = pytest.mark.skipif("SDXL_VAE" not in os.environ, reason="needs SDXL_VAE")


@pytest.fixture(scope="module")
def weights():
    return load_file(os.environ["SDXL_VAE"])


@pytest.fixture(scope="module")
def photo():
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return torch.from_numpy(numpy.array(image.resize(SIDES)))[None] / 255


def pair(weights, dtype):
    plain = comfy.sd.VAE(dict(weights), dtype=dtype)
    return plain, fast(plain)


def mirrored(photo):
    return torch.cat([photo, photo.flip(1), photo.flip(2), photo.flip(1, 2)])


def test_bf16_is_fast_both_ways_and_about_as_exact_as_eager(weights, photo, engine):
    (exact, _), (plain, ours) = pair(weights, torch.float32), pair(weights, torch.bfloat16)
    photos = mirrored(photo)
    latents = exact.encode(photos)
    assert error(ours.encode(photos), latents) < 1.5 * error(plain.encode(photos), latents)
    latent = latents[:1]
    image = exact.decode(latent)
    assert error(ours.decode(latent), image) < 1.5 * error(plain.decode(latent), image)
    assert counters(engine)["eager_calls"] == 0 < counters(engine)["vae_calls"]


def test_strips_leave_no_seam(weights, photo, engine, monkeypatch):
    plain, ours = pair(weights, torch.float32)
    latent = plain.encode(photo)
    expected, run = plain.decode(latent), Network.run

    def in_half_the_room(network, ops, x, room):
        return run(network, ops, x, network.peak_elements(x.shape) // 2 if x.shape[2] > 6 else room)

    monkeypatch.setattr(Network, "run", in_half_the_room)
    assert (ours.decode(latent) - expected).abs().max() < 0.1 / 255
    assert counters(engine)["vae_strips"] > 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_triton_kernels_take_the_encoders_huge_values(weights, photo, engine, monkeypatch):
    pytest.importorskip("triton")
    launched = []

    def launcher(*args, **constants):
        launched.append(launchers.interpreted(*args, **constants))

    monkeypatch.setattr(Checks, "require_same_result", lambda *_: None)  # the interpreter is slow
    monkeypatch.setattr(kernels, "references", lambda: kernels.launched_by(launcher))
    (plain, ours), piece = pair(weights, torch.float32), photo[:, 32:64, 16:48]
    assert error(ours.encode(piece), plain.encode(piece)) < 1e-3
    assert launched and counters(engine)["vae_calls"] == 1


def test_diffusers_encodes_fast_in_bf16(weights, photo, engine, monkeypatch):
    monkeypatch.setattr(process, "_make_engine", lambda: engine)
    monkeypatch.setattr(
        Checks, "require_faster", lambda *_: None
    )  # on a CPU the plain VAE would win
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512], layers_per_block=2,
    )  # fmt: skip
    vae.load_state_dict(weights)
    pixels = mirrored(photo).movedim(3, 1) * 2 - 1
    exact = vae.encode(pixels).latent_dist.mean
    vae, pixels = vae.bfloat16(), pixels.bfloat16()
    plain = vae.encode(pixels).latent_dist.mean
    ours = warmstart.compile(vae).encode(pixels).latent_dist.mean
    assert error(ours, exact) < 1.5 * error(plain, exact)
    assert counters(engine)["vae_calls"] == 1
