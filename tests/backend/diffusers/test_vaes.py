"""The autoencoders of Wan, Qwen-Image, Flux 2 and LTX, through `warmstart.compile`."""

import copy
import gc
import weakref

import pytest
import torch

import warmstart
from support.comfyui.workflows import error
from support.marks import on_request
from support.seeded.diffusers_vaes import SETTINGS, vae
from warmstart.vae.network import Network

pytestmark = pytest.mark.usefixtures("pipeline_engine")


def decode(model, latent, *rest):
    return model.decode(latent, *rest).sample


def encode(model, pixels):
    return model.encode(pixels).latent_dist.parameters


def counted(call, ours, plain, *arguments):
    """What the status counts for our call, whose result must be the plain one."""
    before = warmstart.snapshot()["counters"]
    with torch.no_grad():
        result, expected = call(ours, *arguments), call(plain, *arguments)
    assert result.shape == expected.shape
    assert error(result, expected) < (2e-4 if result.is_cpu else 2e-2)
    return {name: n - before[name] for name, n in warmstart.snapshot()["counters"].items()}


def latent_for(model, frames, rows=3, columns=4):
    channels = model.config.get("z_dim") or model.config.latent_channels
    frames = [] if "Flux" in type(model).__name__ else [frames]
    return torch.randn(2, channels, *frames, rows, columns, device=model.device)


def reasons():
    return "\n".join(warmstart.snapshot()["messages"])


@pytest.mark.parametrize("frames", [pytest.param(1, marks=on_request), 3])
@pytest.mark.parametrize("name", SETTINGS)
def test_both_halves_match(device, name, frames):
    ours, plain = warmstart.compile(vae(name).to(device)), vae(name).to(device)
    latent = latent_for(plain, frames)
    takes_time = [torch.full((2,), 0.05, device=device)] * (name == "LTX-Video 0.9.5")
    assert counted(decode, ours, plain, latent, *takes_time)["vae_calls"] == 1, reasons()
    with torch.no_grad():
        pixels = decode(plain, latent, *takes_time).tanh()
    assert counted(encode, ours, plain, pixels)["vae_calls"] == 1, reasons()


def test_ltx_follows_each_calls_timestep():
    ours, plain = warmstart.compile(vae("LTX-Video 0.9.5")), vae("LTX-Video 0.9.5")
    latent = latent_for(plain, 2)
    for times, fast in (([0.0, 0.0], 1), ([0.9, 0.9], 1), ([0.0, 0.9], 0)):
        assert counted(decode, ours, plain, latent, torch.tensor(times))["vae_calls"] == fast


@pytest.mark.parametrize("name", ["Wan 2.1", "LTX-Video 0.9"])
def test_large_video_runs_in_strips(name, monkeypatch):
    ours, plain = warmstart.compile(vae(name)), vae(name)
    latent = latent_for(plain, 2, 40, 2)[:1]
    with torch.no_grad():
        pixels = decode(plain, latent).tanh()
    run = Network.run

    def in_little_room(network, ops, x, room, port):
        is_probe = x.shape[-1] == x.shape[-2]
        return run(network, ops, x, room if is_probe else network.peak_elements(x.shape) // 3, port)

    monkeypatch.setattr(Network, "run", in_little_room)
    for call, x in ((decode, latent), (encode, pixels)):
        assert counted(call, ours, plain, x)["vae_strips"] > 1, reasons()


@pytest.mark.parametrize(("name", "fast"), [("Qwen-Image", False), ("LTX-2", True)])
def test_tiles_stay_as_they_are(name, fast):
    ours, plain = warmstart.compile(vae(name)), vae(name)
    for model in (ours, plain):
        model.enable_tiling(64, 64, tile_sample_stride_height=48, tile_sample_stride_width=48)
    counts = counted(decode, ours, plain, latent_for(plain, 1, 9, 3)[:1])
    assert counts["vae_calls"] > 1 if fast else "enable_tiling is on" in reasons()


def test_wans_vae_follows_a_patch_a_new_part_and_offloading():
    ours, plain = warmstart.compile(vae("Wan 2.1")), vae("Wan 2.1")
    latent = latent_for(plain, 1)
    hooks = [m.decoder.conv_in.register_forward_hook(lambda *a: -a[2]) for m in (ours, plain)]
    assert counted(decode, ours, plain, latent)["vae_calls"] == 0
    for model, hook in zip((ours, plain), hooks, strict=True):
        hook.remove()
        model.post_quant_conv = copy.deepcopy(model.post_quant_conv)
        model.post_quant_conv.weight.data.neg_()
    pytest.importorskip("accelerate").cpu_offload_with_hook(ours, "cpu")
    assert counted(decode, ours, plain, latent)["vae_calls"] == 1, reasons()
    for other in (copy.deepcopy(ours), warmstart.restore(ours)):
        assert not any(counted(decode, other, plain, latent).values())


def test_deleted_vae_is_freed_without_a_collection():
    model = warmstart.compile(vae("Wan 2.1"))
    with torch.no_grad():
        decode(model, latent_for(model, 1))
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.decoder.conv_in.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
