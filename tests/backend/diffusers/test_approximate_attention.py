"""Eight steps or fewer are never forecast, so attention makes the whole difference."""

from types import SimpleNamespace

import pytest
import torch

import warmstart
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipelines import image
from warmstart.approximate.attention import run, sparse
from warmstart.diffusers.approximate_attention import layout_of
from warmstart.diffusers.process import engine

SIZE = {"height": 112, "width": 112, "output_type": "latent"}  # 784 tokens


@pytest.mark.usefixtures("traced_engine")
def test_later_steps_are_sparse_in_compiled_and_uncompiled_blocks(monkeypatch):
    monkeypatch.setattr(run, "LEAST_FOR_SPARSE", 500)
    monkeypatch.setattr(run, "_SPARSE_OVERHEAD", 1)
    thinned, real = [], sparse.SparseAttention.run
    monkeypatch.setattr(
        sparse.SparseAttention, "run", lambda it, call: thinned.append(it.picture) or real(it, call)
    )
    exact = image(warmstart.compile(pipelines.flux()), **SIZE)
    before = engine().snapshot()["counters"]
    pipe = warmstart.compile(pipelines.flux(), approximate="strong")
    ours, after = image(pipe, **SIZE), engine().snapshot()["counters"]
    assert thinned[1:] == [range(5, 784)] * 4  # after a trial; the prompt has five tokens
    assert after["compiled_calls"] - before["compiled_calls"] == 8
    assert all(after[it] == before[it] for it in ("traces", "eager_calls"))
    assert 1e-5 < error(ours, exact) < 0.1 and image(pipe, **SIZE).equal(ours)

    monkeypatch.setenv("WARMSTART_DISABLE", "regions")
    uncompiled = image(warmstart.compile(pipelines.flux(), approximate="strong"), **SIZE)
    assert engine().snapshot()["counters"]["eager_calls"] - after["eager_calls"] == 8
    assert error(uncompiled, ours) < error(ours, exact) / 5


@pytest.mark.parametrize(
    ("shape", "config", "tokens"),
    [
        ((1, 16384, 64), {"patch_size": 1}, 16384),  # Flux
        ((1, 16, 21, 90, 160), {"patch_size": (1, 2, 2), "out_channels": 16}, 75600),  # Wan
        ((1, 22, 16, 96, 170), {"patch_size": 2, "patch_size_t": 2, "out_channels": 16}, 44880),
        ((1, 16, 16, 60, 90), {"patch_size": 2, "patch_size_t": 1, "out_channels": 16}, 21600),
        ((2, 4, 128, 128), {}, 16384),  # a UNet
    ],
)
def test_tokens_are_counted_for_each_form_of_latent(shape, config, tokens):
    assert layout_of(SimpleNamespace(config=config), torch.Size(shape)).counts[0] == tokens
