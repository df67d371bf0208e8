"""VAE Speedup on narrow versions of ComfyUI's own autoencoders."""

import math
import os
import random
import weakref

import comfy.ldm.modules.diffusionmodules.model as image
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae as wan
from comfy.ldm.wan import vae2_2 as wan22

from plugin.nodes.attach import vae as adapter
from plugin.nodes.attach import vae_families
from support.comfyui.fast_vae import counters, fast, noise, seeded
from support.comfyui.workflows import error
from support.seamless import tile, untile
from support.seeded import vaes
from warmstart import kernels
from warmstart.base.options import Options
from warmstart.host import Host
from warmstart.host.weights import Slot
from warmstart.ops import own_kernels
from warmstart.vae import checks, runner, strips
from warmstart.vae import network as networks
from warmstart.vae.image_ops import ImageOps
from warmstart.vae.stages import Features
from warmstart.vae.weights import borrowed

pytestmark = pytest.mark.usefixtures("engine")

CPU = torch.device("cpu")
IMAGE = dict(
    double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=32,
    ch_mult=[1, 2, 2, 2], num_res_blocks=1, attn_resolutions=[], dropout=0.0,
)  # fmt: skip
VIDEO = dict(dim=8, z_dim=4, num_res_blocks=1, temperal_downsample=[False, True, True])
MODELS = {
    "image": lambda: AutoencoderKL(ddconfig=IMAGE, embed_dim=4),
    "wan": lambda: wan.WanVAE(**VIDEO),
    "wan22": lambda: wan22.WanVAE(dec_dim=8, **VIDEO),
    "ltx": lambda: vaes.ltx(vaes.ltx_settings(4, (1,) * 5)),
    "older ltx": lambda: vaes.ltx(vaes.ltx_settings(4, (1,) * 5, older=True)),
}


def run(network, x, room):
    slots = [
        Slot(m, name) for m in network.part.modules() for name, _ in m.named_parameters("", False)
    ]
    with borrowed(Host(CPU), slots, x.dtype) as weights:
        return network.run(network.operations(kernels.load(CPU), Host(CPU), weights), x, room)


@pytest.mark.parametrize("seed", range(30 if os.environ.get("ALL_FAMILIES") else 25))
def test_any_size_in_any_room_gives_eagers_result(monkeypatch, seed):
    chance, family, decodes = random.Random(seed), list(MODELS)[seed % 5], seed % 2 == 0
    network = vae_families.read(seeded(MODELS[family]()), decodes=decodes)
    rows = chance.randint(20, 30) if network.factor < 32 else chance.randint(7, 8)
    sides = [rows, chance.randint(1 + network.edges.mirrored, 3 - (network.factor == 32))]
    if not decodes:  # the others take only whole latent pixels
        sides = [s * network.factor + chance.randrange(8) * (network.factor == 8) for s in sides]
    many = 4 if decodes else 2 * network.frame_group + 2
    frames = [[1, 2, many][seed // 10]] if network.video else []
    x = noise(chance.randint(1, 2), network.channels, *frames, *sides)
    before, expected = x.clone(), getattr(network.part, network.method)(x)
    for share in (9, chance.uniform(0.2, 0.7)):
        monkeypatch.setattr(networks, "CHUNKS", [2 ** chance.randint(8, 18)])
        result, count = run(network, x, int(share * network.peak_elements(x.shape)))
        assert result.shape == expected.shape and (count > 1) == (share < 1)
        assert (result - expected).abs().max() < 1e-3 * expected.std()
    assert torch.equal(x, before)


@pytest.mark.parametrize(("family", "frames"), [("image", []), ("wan", [2])])
def test_no_convolution_gets_a_map_that_cudnn_is_slow_on(monkeypatch, family, frames):
    model = wan.WanVAE(**VIDEO | {"dim": 16}) if frames else MODELS[family]()
    network = vae_families.read(seeded(model), decodes=True)
    x, sizes = noise(2, network.channels, *frames, 24, 2), []
    limit = 24 * 2 * 64 * (64 if family == "image" else 48)  # that of the largest map
    for module in (strips, networks):
        monkeypatch.setattr(module, "SLOW_MAP", limit)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (torch.conv2d, torch.conv_transpose2d):
                sizes.extend([args[0].numel(), result.numel()])
            return result

    with Watching():
        outcome = run(network, x, 2**50)
    assert outcome.strips > 1 and max(sizes) < limit
    assert error(outcome.result, getattr(network.part, network.method)(x)) < 1e-5


def loaded(model, dtype=None):
    config = {"params": {"ddconfig": IMAGE, "embed_dim": 4}}
    return comfy.sd.VAE(model.state_dict(), config=config, dtype=dtype)


@pytest.fixture
def vae():
    return loaded(seeded(MODELS["image"]()))


def reason(engine):
    (report,) = engine.snapshot()["models"]
    assert report["state"] == "uncompiled" and report["kind"] == "vae"
    return report["detail"]


def test_the_vae_that_went_in_is_unchanged_and_nothing_is_kept(vae, engine):
    latent = noise(2, 4, 5, 7)
    expected, attributes = vae.decode(latent), dict(vars(vae))
    ours = fast(fast(vae))
    result = ours.decode(latent)
    assert error(result, expected) < 1e-5 and result.stride() == expected.stride()
    assert error(ours.encode(expected), vae.encode(expected)) < 1e-4
    assert torch.equal(vae.decode(latent), expected) and vars(vae) == attributes
    assert counters(engine)["vae_calls"] == 2 and not engine.holders(CPU)


@pytest.mark.parametrize("axes", [None, "x", "y"])
def test_seamless_tiling_keeps_the_fast_path(vae, engine, axes):
    ours, latent = fast(vae), noise(1, 4, 4, 5)
    plain = ours.decode(latent)
    tile(vae.first_stage_model, axes)
    expected = vae.decode(latent)
    assert error(ours.decode(latent), expected) < 1e-5 < error(plain, expected) / 1000
    assert error(ours.encode(expected), vae.encode(expected)) < 1e-4
    untile(vae.first_stage_model)
    assert torch.equal(ours.decode(latent), plain) and counters(engine)["vae_calls"] == 4


def test_panorama_that_wraps_only_sideways_runs_in_strips():
    tile(model := seeded(MODELS["image"]()), "x")
    network, x = vae_families.read(model, decodes=True), noise(1, 4, 24, 3)
    result, count = run(network, x, network.peak_elements(x.shape) // 2)
    assert count > 1 and error(result, network.part(x)) < 1e-5


def test_job_that_does_not_wait_makes_one_check_and_races_on_a_small_probe(
    vae, engine, monkeypatch
):
    probes = []
    monkeypatch.setitem(checks._TIMED_SIDES, "cpu", (2, 8))
    monkeypatch.setattr(runner, "_PROBE_TIME", 0)
    monkeypatch.setattr(runner, "_PATIENCE", math.inf)
    monkeypatch.setattr(checks, "_seconds", lambda _, probe: probes.append(probe.shape[-1]) or 1)
    ours, latent = (
        adapter.attach(vae, Options(background=True), None, measure=True),
        noise(1, 4, 8, 8),
    )
    first = ours.decode(latent)
    assert not probes
    for _ in range(2):
        assert torch.equal(ours.decode(latent), first) and probes == [2] * 4
    assert counters(engine)["vae_calls"] == 3


@pytest.mark.parametrize(("work", "stays"), [({4: 1.3, 12: 1.5}, True), ({4: 3.0}, False)])
def test_loss_on_a_small_probe_counts_only_if_launches_did_not_cause_it(
    vae, engine, monkeypatch, work, stays
):
    raced = []

    def clock(path, probe):  # our launches take 1.3 s
        if path.__name__ != "forward":
            return work.get(probe.shape[-1], 1.3)
        raced.append(probe.shape[-1])
        return {4: 0.9, 12: 6.0}[raced[-1]]

    monkeypatch.setitem(checks._TIMED_SIDES, "cpu", (4, 12))
    monkeypatch.setattr(runner, "_PATIENCE", math.inf)
    monkeypatch.setattr(checks, "_seconds", clock)
    ours = adapter.attach(vae, Options(background=True), None, measure=True)
    for probe_time in (0, 0, 0, math.inf, math.inf):  # as when the first calls were slow
        monkeypatch.setattr(runner, "_PROBE_TIME", probe_time)
        ours.decode(noise(1, 4, 12, 12))
    assert raced == [4] * 3 + [12] * 2 * stays
    assert counters(engine)["vae_calls"] == (5 if stays else 1)


@pytest.mark.parametrize(("worth_a_wait", "put_off"), [(math.inf, 2), (10**5, 0)])
def test_small_jobs_that_do_not_wait_share_the_checks_and_a_large_one_makes_all(
    vae, engine, monkeypatch, worth_a_wait, put_off
):
    monkeypatch.setattr(runner, "_PATIENCE", 0)
    monkeypatch.setattr(runner, "_WORTH_A_WAIT", worth_a_wait)
    latent = noise(1, 4, 8, 8)

    def decode(on):  # as when ComfyUI caches no node's result
        return adapter.attach(on, Options(background=True), None, measure=False).decode(latent)

    for _ in range(put_off):
        assert torch.equal(decode(vae), vae.decode(latent)) and "being checked" in reason(engine)
    assert error(decode(loaded(vae.first_stage_model)), vae.decode(latent)) < 1e-5
    assert (counters(engine)["eager_calls"], counters(engine)["vae_calls"]) == (put_off, 1)


def test_job_whose_kernels_are_on_order_loads_the_model_once(vae, engine, monkeypatch):
    loads, load, build = [], comfy.model_management.load_models_gpu, object()

    def require(_, model, kind, use):
        engine.kernels.rehearsed[model] = {kind: ["a form"]}
        if build not in engine.kernel_builds.ended:
            engine.kernel_builds.jobs["a form"] = build
            raise own_kernels.NotBuilt

    monkeypatch.setattr(own_kernels.RunKernels, "require", require)
    monkeypatch.setattr(runner, "_PATIENCE", math.inf)
    monkeypatch.setattr(
        comfy.model_management, "load_models_gpu", lambda *a, **k: loads.append(load(*a, **k))
    )
    ours = adapter.attach(vae, Options(background=True), None, measure=False)
    ours.decode(latent := noise(1, 4, 2, 2))
    loads.clear()
    ours.decode(latent)
    assert len(loads) == 1 and "in the background" in reason(engine)
    engine.kernel_builds.ended.append(build)
    ours.decode(latent)
    assert counters(engine)["vae_calls"] == 1


def test_only_the_first_rehearsals_are_cut_short(vae, engine, monkeypatch):
    ended = []

    def require(_, model, kind, use):
        ended.append(use(kernels.references()))

    monkeypatch.setattr(own_kernels.RunKernels, "require", require)
    monkeypatch.setattr(runner, "_PATIENCE", 0)
    ours = adapter.attach(vae, Options(background=True), None, measure=False)
    for count in (0, 0, 0, 1):
        assert torch.equal(ours.decode(latent := noise(1, 4, 2, 2)), vae.decode(latent))
        assert len(ended) == count and "being checked" in reason(engine)


def test_changed_weights_count_at_once(vae, engine):
    ours, latent = fast(vae), noise(1, 4, 4, 4)
    first = ours.decode(latent)
    vae.first_stage_model.decoder.up[1].upsample.conv.weight.data.neg_()
    assert error(ours.decode(latent), vae.decode(latent)) < 1e-5 < error(first, vae.decode(latent))
    assert counters(engine)["vae_calls"] == 2


def _hook(model, patch):
    model.decoder.mid.block_1.register_forward_hook(lambda m, i, out: out * 2)


def _method(model, patch):
    conv = model.decoder.conv_out
    conv._conv_forward = lambda *args: type(conv)._conv_forward(conv, *args) / 2


def _function(model, patch):
    patch.setattr(image, "nonlinearity", lambda x: x.relu())


def _layer(model, patch):
    model.decoder.mid.block_2.swish = torch.nn.ReLU()


def _attention(model, patch):
    model.decoder.mid.attn_1.optimized_attention = lambda q, k, v: v


def _torchs(name):
    def change(model, patch):
        original = getattr(torch.nn.functional, name)
        patch.setattr(torch.nn.functional, name, lambda *a, **k: original(*a, **k).sin())

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *((_torchs(name), "patched in") for name in ("group_norm", "interpolate", "conv2d")),
        (_hook, "forward hook"),
        (_method, "replaced _conv_forward"),
        (_function, "nonlinearity"),
        (_layer, "ReLU"),
        (_attention, "AttnBlock"),
    ],
)
def test_patch_after_a_fast_call_keeps_its_effect(vae, engine, monkeypatch, change, words):
    ours, latent = fast(vae), noise(1, 4, 4, 4)
    before = ours.decode(latent)
    change(vae.first_stage_model, monkeypatch)
    assert torch.equal(ours.decode(latent), vae.decode(latent))
    assert error(vae.decode(latent), before) > 1e-2
    assert words in reason(engine) and counters(engine)["vae_calls"] == 1


def test_vae_is_fast_again_once_a_patch_is_gone(vae, engine):
    ours, latent = fast(vae), noise(1, 4, 4, 4)
    with pytest.MonkeyPatch.context() as patch:
        _torchs("group_norm")(vae.first_stage_model, patch)
        assert torch.equal(ours.decode(latent), vae.decode(latent))
    assert error(ours.decode(latent), vae.decode(latent)) < 1e-5
    assert (counters(engine)["eager_calls"], counters(engine)["vae_calls"]) == (1, 1)


def as_our_own(function):
    """So that it passes for a fault of Warmstart's, and not for a patch."""
    scope = globals() | {"__name__": "warmstart.faulty"}
    return type(function)(function.__code__, scope, closure=function.__closure__)


def test_wrong_result_is_noticed_before_it_is_used(vae, engine, monkeypatch):
    monkeypatch.setattr(ImageOps, "add", as_our_own(lambda self, x, skip: skip))
    latent = noise(1, 4, 4, 4)
    assert torch.equal(fast(vae).decode(latent), vae.decode(latent))
    assert "differed from the uncompiled one" in reason(engine)


@pytest.fixture
def touchy():
    """Its decoder adds a large value and takes it away again, so that bf16 loses most digits."""
    model = seeded(MODELS["image"]())
    model.decoder.mid.block_1.conv2.bias += 128
    model.decoder.mid.block_2.conv2.bias -= 128
    return loaded(model, torch.bfloat16)


def test_magnified_rounding_is_not_taken_for_a_wrong_result(touchy, engine):
    latent = noise(1, 4, 6, 6)
    assert error(fast(touchy).decode(latent), touchy.decode(latent)) > 5e-2
    assert counters(engine)["vae_calls"] == 1


def test_magnified_rounding_does_not_hide_a_wrong_result(touchy, engine, monkeypatch):
    upsample = ImageOps.upsample
    monkeypatch.setattr(
        ImageOps,
        "upsample",
        as_our_own(lambda ops, layer, x: upsample(ops, layer, Features(x.with_bias().flip(2)))),
    )
    latent = noise(1, 4, 4, 4)
    assert torch.equal(fast(touchy).decode(latent), touchy.decode(latent))
    assert "differed from the uncompiled one" in reason(engine)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("decodes", [False, True])
def test_exact_result_is_that_of_the_model_in_fp64(family, decodes):
    model = seeded(MODELS[family]()).bfloat16()
    network = vae_families.read(model, decodes=decodes)
    sizes = [2 if decodes else 5] * network.video + [2 if decodes else 2 * network.factor] * 2
    x, method = noise(1, network.channels, *sizes).bfloat16(), getattr(network.part, network.method)
    result = checks.in_fp64(method, x)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    model.double()
    assert result.dtype == torch.float64 and torch.allclose(result, method(x.double()), atol=1e-10)


@pytest.mark.parametrize("seconds", [(1.0, 2.0), (2.0, 1.0)])
def test_the_faster_way_is_kept_and_only_a_win_is_stored(vae, engine, monkeypatch, seconds):
    timed = []

    def clock(path, probe):
        timed.append(path)
        return seconds[path.__name__ == "forward"]

    monkeypatch.setattr(checks, "_seconds", clock)
    ours, wins = fast(vae, measure=True), seconds[0] < seconds[1]
    for side in (4, 5):
        latent = noise(1, 4, side, side)
        assert error(ours.decode(latent), vae.decode(latent)) < 1e-5
    assert len(timed) == (4 if wins else 6) and counters(engine)["vae_calls"] == 2 * wins
    assert wins or "faster as it is (1000 ms against 2000)" in reason(engine)
    fast(vae, measure=True).decode(latent)
    assert len(timed) == (4 if wins else 12)


@pytest.mark.parametrize(("rows", "in_strips"), [(100, True), (48, False)])
def test_running_out_of_memory_leads_to_strips_and_then_to_eager(
    vae, engine, monkeypatch, rows, in_strips
):
    ours, latent, add = fast(vae), noise(1, 4, 24, 2), ImageOps.add
    ours.decode(latent)

    lost = []

    def add_in_little_memory(self, x, skip):
        assert not any(tensor() is not None for tensor in lost), "a failed attempt holds memory"
        if x.shape.rows > rows or not in_strips:
            lost.append(weakref.ref(x.tensor))
            torch.empty(2**50)
        return add(self, x, skip)

    monkeypatch.setattr(ImageOps, "add", add_in_little_memory)
    assert error(ours.decode(latent), vae.decode(latent)) < 1e-5
    assert counters(engine)["vae_strips"] > 1 if in_strips else "out of memory" in reason(engine)


def test_latent_of_another_model_gets_comfyuis_own_error(vae):
    with pytest.raises(RuntimeError, match="16 channels"):
        fast(vae).decode(noise(1, 16, 4, 4))


def test_other_vae_passes_through_and_says_so(engine):
    from comfy.taesd.taesd import TAESD

    other = comfy.sd.VAE(seeded(TAESD()).state_dict())
    assert fast(other) is other
    assert "no kernels for a TAESD, so it passes through" in reason(engine)
