"""Models that ComfyUI 0.30.0 lacks, on a real server and beside eager."""

import os
from functools import partial

import pytest

from support import CHECKOUT
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, text_to_image, with_cached_prefix
from support.marks import on_request
from support.seeded import models, quantised

DEVICES = [pytest.param("cpu", marks=on_request), pytest.param("gpu", marks=pytest.mark.gpu)]
STG = "LTXVSpatioTemporalGuidance"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tmp_path_factory, folder, store):
    path = [str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"WARMSTART_CACHE_DIR": store, "PYTHONPATH": os.pathsep.join(path)}
    flags = ["--cpu"] * (request.param == "cpu")
    with Server(tmp_path_factory.mktemp("later"), folder, *flags, env=env) as running:
        running.keep_compiler()
        yield running


def compare(server, workflow, nodes=(), **settings):
    ours = server.run(workflow([*nodes, COMPILE], **settings))
    assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], server.status()
    assert error(ours.latent, server.run(workflow(nodes, **settings)).latent) < 3e-2
    return ours


def test_form_of_qwen_image_21_compiles_once_with_its_cache_and_without(server):
    first = compare(server, with_cached_prefix, steps=3)
    assert (first.counted["compiled_calls"], first.counted["callouts"]) == (4 * 3, 3)
    other = compare(server, with_cached_prefix, width=96, prompt="hen " * 9)
    assert other.counted["traces"] == 0
    uncached = compare(server, with_cached_prefix, steps=3, cached=False)
    assert error(uncached.latent, first.latent) < 3e-2 and uncached.counted["traces"] <= 1
    longer = compare(server, with_cached_prefix, prompt="hen " * 9, cached=False)
    assert longer.counted["traces"] == 0


def test_ltx_25_compiles_with_a_lora_and_its_guidance(server, folder):
    if not server.request(f"/object_info/{STG}"):
        pytest.skip("this ComfyUI has no LTX-2.5")
    quantised.write(folder, "tiny_ltx25", "convrot")
    models.write(folder, "tiny_ltx25_lora")
    workflow = partial(text_to_image, "tiny_ltx25", stored="convrot", frames=17)
    first = compare(server, workflow)
    assert (first.counted["compiled_calls"], first.counted["callouts"]) == (2 * 2, 0)
    other = compare(server, workflow, [lora("tiny_ltx25_lora")], width=160, prompt="hen " * 9)
    assert other.counted["traces"] == 0
    settings = {"scale": 3.0, "blocks": "1", "start_percent": 0.0, "end_percent": 1.0}
    assert error(compare(server, workflow, [(STG, settings)]).latent, first.latent) > 0.06
    assert "unet missing" not in server.log() and "unet unexpected" not in server.log()
