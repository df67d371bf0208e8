"""The guards on ComfyUI's own models: replaced functions, and what a step's graph depends on."""

import contextvars

import comfy.ops
import pytest
import torch
import torch.nn.functional as F
from comfy.cldm.cldm import ControlNet
from comfy.ldm.flux.model import Flux
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.modules.diffusionmodules import openaimodel
from comfy.model_patcher import ModelPatcher

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from plugin.nodes.host.families import family_of
from support import toys
from support.comfyui.workflows import error
from support.simulated import interpreted
from warmstart.base.errors import Unsupported
from warmstart.guards.recorder import Recorder
from warmstart.runtime.plan import Plan

CPU, OPS = torch.device("cpu"), comfy.ops.disable_weight_init
UNET = dict(
    image_size=8, in_channels=4, model_channels=32, channel_mult=[1, 1], num_res_blocks=[1, 1],
    use_spatial_transformer=True, transformer_depth=[0, 0], transformer_depth_output=[0] * 4,
    transformer_depth_middle=1, context_dim=16, num_heads=2, legacy=False, operations=OPS,
)  # fmt: skip


def seeded(model):
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(std=weight[0].numel() ** -0.5)
    return model.eval()


def host_of(model):
    host = ComfyHost(patcher := ModelPatcher(model, CPU, CPU), torch.float32, Progress(None))
    host.kept = patcher
    return host


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    """A run that has made its first step, and a function that makes another."""
    model = seeded(openaimodel.UNetModel(out_channels=4, **UNET))
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([500.0]), torch.randn(1, 3, 16)

    def both():
        with torch.inference_mode():
            expected = model(*inputs, transformer_options={})
        assert error(step(*inputs, transformer_options={}), expected) < 1e-4
        return expected

    with pytest.MonkeyPatch.context() as patch:
        engine = interpreted.engine(tmp_path_factory.mktemp("store"), patch)
        with toys.Session(engine, model, host=host_of(model), family=family_of(model)) as step:
            yield step, both


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((F, name) for name in ("group_norm", "linear", "layer_norm", "interpolate", "gelu")),
        (F, "silu"),
        (openaimodel, "checkpoint"),
    ],
)
def test_function_that_is_replaced_after_a_step_runs(unet, monkeypatch, owner, name):
    (step, both), original = unet, getattr(owner, name)
    before = both()
    assert step.counted["kernel_calls"] > 0 < step.counted["compiled_calls"]
    assert not step.report.uncompiled
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs).sin())
    assert error(both(), before) > 1e-3
    assert ["other code was patched in" in why for why in step.report.uncompiled] == [True]


def test_function_that_is_replaced_by_another_of_torchs_runs(unet, monkeypatch):
    step, both = unet
    both()
    monkeypatch.setattr(F, "dropout", F.hardtanh)  # which the faster form never calls
    both()
    assert step.report.uncompiled


@pytest.fixture
def flux(monkeypatch):
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", attention_pytorch)  # as on a GPU
    return seeded(Flux(
        in_channels=4, out_channels=4, vec_in_dim=8, context_in_dim=8, hidden_size=32, mlp_ratio=2,
        num_heads=2, depth=1, depth_single_blocks=1, axes_dim=[4, 6, 6], theta=100, patch_size=2,
        qkv_bias=True, guidance_embed=True, txt_ids_dims=[], operations=OPS,
    ))  # fmt: skip


def record_step(model):
    """As a capture does. The graph is replayed for as long as this has no change."""
    recorder, x = Recorder(host_of(model)), torch.randn(1, 4, 4, 4)
    with torch.inference_mode():
        inputs = x, torch.ones(1), torch.randn(1, 3, 8), None, torch.ones(1), [x]
        recorder.call(model._forward, *inputs, transformer_options={})
    return recorder.provenance()


@pytest.mark.parametrize(
    "edit",
    [
        lambda params: setattr(params, "guidance_embed", False),
        lambda params: setattr(params, "default_ref_method", "index"),
        lambda params: params.txt_ids_dims.append(1),
    ],
)
def test_setting_that_is_edited_in_place_ends_a_steps_graph(flux, edit):
    provenance = record_step(flux)
    flux.params.note = "no code reads this"
    assert provenance.changed_state() is None
    edit(flux.params)
    assert provenance.changed_state().startswith("Flux.params.")


def test_graph_is_not_kept_for_other_settings_that_look_the_same(flux):
    def identity():
        plan = Plan(flux, family_of(flux), host)
        for unit in plan.units:
            unit.identity = tuple
        return plan.identity()

    host, first = host_of(flux), flux.params
    before = identity()
    assert identity() == before
    flux.params = type(first)(**vars(first))
    assert identity() != before


def test_step_that_reads_what_no_guard_can_see_is_not_captured(flux):
    flux.params.default_ref_method = contextvars.ContextVar("method")
    with pytest.raises(Unsupported, match=r"Flux\.params\.default_ref_method"):
        record_step(flux)


def test_controlnets_step_can_be_captured_and_other_sizes_leave_that_graph_valid(monkeypatch):
    monkeypatch.setattr("comfy.ldm.modules.attention.optimized_attention", attention_pytorch)
    net = seeded(ControlNet(hint_channels=3, **UNET))

    def step(side):
        x, hint = torch.randn(1, 4, side, side), torch.randn(1, 3, 8 * side, 8 * side)
        return x, hint, torch.ones(1), torch.randn(1, 3, 16)

    (recorder := Recorder(host_of(net))).call(net.forward, *step(4))
    provenance = recorder.provenance()
    net(*step(6))
    assert provenance.changed_state() is None
