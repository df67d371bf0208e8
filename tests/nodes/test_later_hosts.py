"""What releases after 0.30.0 do differently, in small blocks that are written as theirs are.

The real comfy-kitchen serves where it has the function, and a case skips where it has not.
"""

from functools import partial

import comfy.ldm.modules.attention as attention
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy_kitchen as kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from plugin.nodes.attach import vae
from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support import toys
from support.comfyui.workflows import error
from support.seeded import quantised
from warmstart.base.options import Options
from warmstart.batch.servers import Install

CPU, OPS, WIDTH = torch.device("cpu"), comfy.ops.disable_weight_init, 64
OVERRIDE = "optimized_attention_override"


class Host(ComfyHost):
    def __init__(self, *args):
        super().__init__(*args)
        self.code.packages |= {__name__.partition(".")[0], "support"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = OPS.Linear(WIDTH, 3 * WIDTH), OPS.Linear(WIDTH, WIDTH)
        for weight in self.parameters():
            nn.init.normal_(weight, std=WIDTH**-0.5)


def run(engine, block, *args, stored=None, **options):
    """The distance from eager, and the step."""
    model, x = toys.Stack(block), torch.randn(2, 8, WIDTH)
    model = quantised.convert(model, stored) if stored else model
    patcher = ModelPatcher(model, CPU, CPU)
    with toys.Session(engine, model, host=Host(patcher, torch.float32, Progress(None))) as step:
        result = step(x, *args, transformer_options=dict(options))
    with torch.inference_mode():
        return error(result, model(x, *args, transformer_options=dict(options))), step


def needs(name):
    return pytest.mark.skipif(not hasattr(kitchen, name), reason=f"comfy-kitchen has no {name}")


def windowed(q, k, v, heads, **_):
    return attention.attention_pytorch(q, k[:, :3], v[:, :3], heads)


def with_a_preference(function, q, k, v, *, preferred, transformer_options):
    """An override comes first, then the file's choice, then ComfyUI's."""
    if OVERRIDE not in transformer_options and preferred.function is not None:
        return preferred.function(q, k, v, 2)
    return function(q, k, v, 2, transformer_options=transformer_options)


class Choosing(Block):
    def __init__(self):
        super().__init__()
        self.choice = nn.Module()
        self.choice.function = windowed

    def forward(self, x, transformer_options):
        result = with_a_preference(
            attention.optimized_attention, *self.qkv(x).chunk(3, -1),
            preferred=self.choice, transformer_options=transformer_options,
        )  # fmt: skip
        return x + self.out(result)


def test_attention_that_a_file_picks_is_compiled_and_only_a_users_override_outranks_it(engine):
    distance, step = run(engine, Choosing)
    assert distance < 1e-5 and (step.counted["compiled_calls"], step.counted["callouts"]) == (2, 0)
    distance, step = run(engine, Choosing, **{OVERRIDE: lambda f, *a, **k: f(*a, **k) * 2})
    assert distance < 1e-5 and step.counted["compiled_calls"] == step.counted["callouts"] == 2


def sparse(q, k, v, heads, *, tau):
    return kitchen.sol_attn(*(x.repeat(1, 1, 2)[:, :, None] for x in (q, k, v)), tau)[:, :, 0, :64]


class Sparse(Choosing):
    def __init__(self):
        super().__init__()
        self.choice.function = partial(sparse, tau=0.5)
        self.choice.config = {"tau": 0.5}


@needs("sol_attn")
def test_sparse_attention_that_a_file_picks_is_compiled(engine):
    distance, step = run(engine, Sparse)
    assert distance < 1e-5 and (step.counted["compiled_calls"], step.counted["callouts"]) == (2, 0)


class Launching(Block):
    def forward(self, x, transformer_options):
        weight = torch.ones(WIDTH, WIDTH, dtype=torch.int8)
        return self.out(kitchen.int8_linear(x, weight, x.new_ones(()) / 64, None, x.dtype))


def test_kitchens_backend_never_runs_in_a_trace(engine):
    distance, step = run(engine, Launching)
    assert distance == 0 == step.counted["compiled_calls"]
    assert "launches a kernel that no trace can see" in next(iter(step.report.uncompiled))


class Accumulating(Block):
    def forward(self, x, transformer_options):
        return kitchen.fp16_linear(F.gelu(x), self.out.weight, self.out.bias, x, self.out.bias)


@needs("fp16_linear")
def test_fp16_linear_is_a_product_in_the_graph(engine):
    distance, step = run(engine, Accumulating)
    assert distance < 1e-5 and step.counted["compiled_calls"] == 2


class Activating(Block):
    def forward(self, x, transformer_options):
        return x + comfy.ops.linear_input_act(self.out, self.qkv(x)[..., :128], "swiglu")


@pytest.mark.parametrize("stored", ["convrot", "scaled"])
def test_linear_input_act_on_a_quantised_layer_is_compiled(engine, stored):
    distance, step = run(engine, Activating, stored=stored)
    assert distance < 5e-3 and (step.counted["compiled_calls"], step.counted["callouts"]) == (2, 0)


class Rotating(Block):
    def forward(self, x, matrices, transformer_options):
        norm, (scale, shift) = self.out.bias[:32], self.qkv(x[:, :1]).chunk(3, -1)[:2]
        x = kitchen.rms_adaln(kitchen.adaln(x, scale, shift), shift, scale)
        q, k, v = (part.unflatten(2, (2, 32)) for part in self.qkv(x).chunk(3, -1))
        kitchen.rms_rope_split_half_(q, k, matrices, norm, norm)
        q, k = kitchen.apply_rope_split_half(q, k, matrices)
        q, k = kitchen.rms_rope_split_half(q, k, matrices, norm, norm)
        return self.out((q + k + v).flatten(2))


@needs("rms_adaln")
def test_kitchens_norms_and_rotations_are_compiled(engine):
    distance, step = run(engine, Rotating, torch.randn(1, 8, 1, 16, 2, 2))
    assert distance < 1e-5 and step.counted["compiled_calls"] == 2


class Containing(Block):
    def forward(self, x, transformer_options):
        qkv = map(attention.AttentionTensorContainer, self.qkv(x).chunk(3, -1))
        function = attention.optimized_attention
        return x + self.out(function(*qkv, 2, transformer_options=transformer_options))


containers = pytest.mark.skipif(
    not hasattr(attention, "AttentionTensorContainer"), reason="this ComfyUI has no containers"
)


@containers
def test_overrides_container_function_is_the_one_that_runs(engine):
    def override(function, *args, **kwargs):
        raise AssertionError

    override.container_function = lambda *a, **_: windowed(*(c.take() for c in a[:3]), a[3])
    distance, step = run(engine, Containing, **{OVERRIDE: override})
    assert distance < 1e-5 and step.counted["compiled_calls"] == step.counted["callouts"] == 2


@containers
def test_kitchens_attention_frees_its_inputs_between_its_two_steps(engine, monkeypatch):
    """Its kernels need a GPU, so two plain functions stand in for them."""
    inputs = []

    def first(*qkv, **_):
        inputs[:] = map(
            torch.multiprocessing.reductions.StorageWeakRef, (t.untyped_storage() for t in qkv)
        )
        return [tensor.half() for tensor in qkv]

    def second(held):
        freed.append(all(storage.expired() for storage in inputs))
        return F.scaled_dot_product_attention(*(tensor.float() for tensor in held))

    monkeypatch.setattr(kitchen, "prequantize_int8_attention", first)
    monkeypatch.setattr(kitchen, "int8_attention_from_prequantized", second)
    patcher, freed = ModelPatcher(nn.Module(), CPU, CPU), []
    patcher.set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
    distance, step = run(engine, Containing, **patcher.model_options["transformer_options"])
    assert distance < 1e-4 and (step.counted["compiled_calls"], step.counted["callouts"]) == (2, 0)
    assert all(freed)


def test_clone_of_a_vae_stays_sped_up(engine, monkeypatch):
    def clone(self):
        plain = object.__new__(comfy.sd.VAE)
        plain.first_stage_model = self.first_stage_model
        return plain

    monkeypatch.setattr(comfy.sd.VAE, "clone", clone, raising=False)
    monkeypatch.setattr(vae.vae_families, "family_name", lambda _: "image")
    original = object.__new__(comfy.sd.VAE)
    original.first_stage_model = nn.Module()
    original.patcher = comfy.model_patcher.ModelPatcher(original.first_stage_model, CPU, CPU)
    fast = vae.attach(original, Options(), None, measure=True)
    assert type(copy := fast.clone()) is vae.FastVAE and copy.warmstart is fast.warmstart


@pytest.mark.parametrize(
    ("known", "flags", "added"),
    [(True, (), True), (False, (), False), (True, ("--enable-assets",), False)],
)
def test_batch_worker_scans_no_assets_where_that_is_the_default(tmp_path, known, flags, added):
    (tmp_path / "comfy").mkdir()
    (tmp_path / "main.py").touch()
    (tmp_path / "comfy/cli_args.py").write_text('add_argument("--disable-assets")' * known)
    assert ("--disable-assets" in Install(tmp_path, None, flags).command()) == added


def by_size(q, k, v, **settings):
    if q.nelement() < 2 * 12 * WIDTH:
        return F.scaled_dot_product_attention(q, k, v, **settings)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, **settings)


class Attending(Block):
    def forward(self, x):
        return self.out(attention.optimized_attention(*self.qkv(x).chunk(3, -1), 2))


def test_backend_picked_by_size_needs_one_trace(engine, monkeypatch):
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", by_size)
    model = toys.Stack(Attending)
    patcher = ModelPatcher(model, CPU, CPU)  # the host does not keep it alive
    host = Host(patcher, torch.float32, Progress(None))
    with toys.Session(engine, model, host=host) as step, torch.inference_mode():
        for x in (torch.randn(2, 8, WIDTH), torch.randn(2, 24, WIDTH)):
            assert error(step(x), model(x)) < 1e-5
    counters = engine.status.snapshot()["counters"]
    assert (counters["traces"], counters["eager_calls"]) == (1, 0) and counters["compiled_calls"]
