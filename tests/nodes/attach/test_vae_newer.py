"""VAE Speedup on narrow VAEs of LTX-2, MiniMax H3 and Flux 2, and on forms of later hosts."""

import json

import comfy.model_patcher
import comfy.sd
import pytest
import torch
from comfy.ldm.minimax import vae as h3
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae as wan
from comfy.ldm.wan import vae2_2 as wan22

from plugin.nodes.attach import vae as adapter
from support.comfyui.fast_vae import counters, fast, noise, seeded
from support.comfyui.workflows import error
from support.marks import on_request
from support.seeded import quantised, vaes
from warmstart.base.options import Options

pytestmark = pytest.mark.usefixtures("engine")
CPU = torch.device("cpu")


@torch.inference_mode()
def require_same(engine, vae, method, given, ours=None, **settings):
    before = counters(engine)
    result = getattr(ours or fast(vae), method)(given, **settings)
    expected, after = getattr(vae, method)(given, **settings), counters(engine)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result - expected).abs().max() < 2e-3 * expected.std()
    assert after["eager_calls"] == 0, engine.snapshot()["messages"]
    assert any(after[name] > before[name] for name in ("vae_calls", "compiled_calls"))


def pixels(*shape):
    return noise(*shape).sigmoid()


@pytest.fixture
def ltx():
    settings = vaes.ltx_settings(4, (1,) * 5)
    weights = seeded(vaes.ltx(settings)).state_dict()
    return comfy.sd.VAE(weights, metadata={"config": json.dumps({"vae": settings})})


def test_ltx_streams_its_frames(ltx, engine):
    ours = fast(ltx)
    for frames in (1, 3):
        require_same(engine, ltx, "decode", noise(2, 128, frames, 2, 3), ours)
    for frames in (1, 19):
        require_same(engine, ltx, "encode", pixels(frames, 64, 70, 3), ours)


@pytest.mark.parametrize(
    ("frames", "tile_t"), [(1, None), pytest.param(3, None, marks=on_request), (5, 3)]
)
def test_tiles_are_joined_as_comfyui_joins_them(ltx, engine, frames, tile_t):
    tiles = {"tile_x": 3, "tile_y": 3, "overlap": 1, "tile_t": tile_t, "overlap_t": tile_t and 1}
    require_same(engine, ltx, "decode_tiled", noise(1, 128, frames, 4, 6), **tiles)


def small_h3(monkeypatch, stored=None):
    """ComfyUI's loader builds only the published size."""
    model = seeded(vaes.h3(32, 4, 4, ch_mult=(1, 1, 1, 2, 2, 2), tile_size=32, tile_overlap_min=16))
    with monkeypatch.context() as patch:
        patch.setattr(h3, "MiniMaxH3VideoVAE", lambda **_: model)
        vae = comfy.sd.VAE(model.state_dict(), dtype=torch.float32)
    if stored:
        quantised.convert(model.decoder.transformer_blocks, stored)
    return vae


@pytest.mark.parametrize(
    ("method", "frames"),
    [("encode", 1), pytest.param("encode", 6, marks=on_request), ("encode_tiled", 1)],
)
def test_h3_encodes_its_tiles_in_stages(monkeypatch, engine, method, frames):
    require_same(engine, small_h3(monkeypatch), method, pixels(frames, 48, 32 + 32 // frames, 3))


@pytest.mark.parametrize("stored", [None, pytest.param("convrot", marks=on_request)])
def test_transformer_decoder_gets_regions_that_serve_all_sizes(monkeypatch, engine, stored):
    vae = small_h3(monkeypatch, stored)
    ours = adapter.attach(vae, Options(background=False), None, measure=False)
    for shape in [(1, 24, 12, 3, 4), (1, 24, 1, 4, 3), (1, 24, 7, 2, 4)]:
        if stored:  # a value on the edge between two 8-bit steps can go either way
            assert error(ours.decode(latent := noise(*shape)), vae.decode(latent)) < 1e-2
        else:
            require_same(engine, vae, "decode", noise(*shape), ours)
    counted = counters(engine)
    assert counted["compiles"] == 1 and counted["eager_calls"] == 0 < counted["compiled_calls"]


def test_flux2_with_its_packed_latent(engine):
    settings = dict(
        double_z=True, z_channels=32, resolution=256, in_channels=3, out_ch=3, ch=32,
        ch_mult=[1, 2, 2, 2], num_res_blocks=1, attn_resolutions=[], dropout=0.0,
        batch_norm_latent=True,
    )  # fmt: skip
    weights = seeded(AutoencoderKL(ddconfig=settings, embed_dim=32)).state_dict()
    vae = comfy.sd.VAE(weights, config={"params": {"ddconfig": settings, "embed_dim": 32}})
    vae.latent_channels, vae.upscale_ratio, vae.downscale_ratio = 128, 16, 16  # as its loader does
    require_same(engine, vae, "decode", noise(2, 128, 2, 3))
    require_same(engine, vae, "encode", pixels(2, 32, 48, 3))


@pytest.fixture
def for_stills(monkeypatch):
    """Wan 2.2's class as Qwen-Image 2.1 has it: RGBA, no patches, no frames, one more level."""
    model = wan22.WanVAE(8, 8, 4, [1, 2, 2, 4, 4], 1, temperal_downsample=[False, True, True, True])
    model.patch_size = 1
    ends = {"encoder.conv1": (4, 8), "decoder.head.2": (8, 4)}
    for path, old in list(model.named_modules()):
        if type(old) is wan.CausalConv3d:
            channels, side = ends.get(path, (old.in_channels, old.out_channels)), old.kernel_size[1]
            new = wan.CausalConv3d(*channels, (1, side, side), old.stride, (0, *old.padding[1:]))
            model.set_submodule(path, new)

    def encode(self, x):
        return self.conv1(self.encoder(x.unsqueeze(2)))[:, :4, 0]

    def decode(self, z):
        return self.decoder(self.conv2(z.unsqueeze(2)), [None] * 99, [0], True)[:, :, 0]

    for method in (encode, decode):  # as if ComfyUI had them
        monkeypatch.setattr(
            wan22.WanVAE, method.__name__, type(method)(method.__code__, vars(wan22))
        )
    vae = comfy.sd.VAE({})
    vae.first_stage_model, vae.device, vae.vae_dtype = seeded(model), CPU, torch.float32
    vae.patcher, vae.output_device = comfy.model_patcher.ModelPatcher(model, CPU, CPU), CPU
    vae.upscale_ratio, vae.downscale_ratio, vae.output_channels = 16, 16, 4
    return vae


def test_video_class_that_takes_stills_without_patches(for_stills, engine):
    require_same(engine, for_stills, "decode", noise(2, 4, 3, 2))
    require_same(engine, for_stills, "encode", pixels(2, 48, 32, 4))


def test_clone_by_a_later_host_stays_fast(ltx, engine, monkeypatch):
    def clone(self):
        other = comfy.sd.VAE({})
        vars(other).update({name: getattr(self, name) for name in vars(ltx)})
        other.patcher = self.patcher.clone()
        return other

    monkeypatch.setattr(comfy.sd.VAE, "clone", clone, raising=False)
    ours = fast(ltx).clone()
    assert ours.patcher is not ltx.patcher
    require_same(engine, ltx, "decode", noise(1, 128, 1, 2, 2), ours)
