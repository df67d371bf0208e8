"""Quantised files at Flux's real width, and comfy-kitchen's int8 attention."""

import pytest

from support import comfyui_path
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, stock, switch, text_to_image
from support.seeded import models, quantised

pytestmark = pytest.mark.gpu
MODEL, LORA = "short_flux", "short_flux_lora"
SIZE = {"width": 512, "height": 512, "steps": 5}


@pytest.fixture(scope="module")
def sample(server, model_folder):
    models.write_at_once(model_folder, [MODEL, LORA])
    for stored in ("scaled", "convrot"):
        quantised.write_apart(model_folder, MODEL, stored)
    return lambda stored, *nodes, **settings: server.run(
        text_to_image(MODEL, nodes, stored=stored, **SIZE | settings)
    )


@pytest.mark.parametrize("stored", ["scaled", "convrot"])
def test_lora_is_replayed_compiles_nothing_and_is_as_exact_as_stocks(sample, server, stored):
    sample(stored, COMPILE)
    for nodes in ([switch(LORA)], [lora(LORA, -0.6)]):
        ours = sample(stored, *nodes, COMPILE)
        counted = ours.counted
        assert counted["traces"] == counted["callouts"] == counted["eager_calls"] == 0
        assert counted["replays"] > 0, server.status()["messages"]
        exact, plain = (sample(file, *stock(nodes)).latent for file in (None, stored))
        assert error(ours.latent, exact) < 1.1 * error(plain, exact) < 0.2
    assert sample(stored, COMPILE, width=400, height=176).counted["traces"] == 0
    assert not any("does not work as expected" in text for text in server.status()["messages"])


@pytest.mark.parametrize("stored", ["scaled", "convrot"])
def test_quick_switch_has_comfyuis_bits_and_keeps_no_copy(sample, server, dynamic, stored):
    sample(
        stored, lora(LORA, 0.5)
    )  # ComfyUI's first picture in a process can differ from later ones
    expected = sample(stored, lora(LORA, -0.7)).latent
    for strength in (1.0, 0.3, -0.7):
        result = sample(stored, switch(LORA, strength))
    reports = [report for report in server.status()["models"] if stored in report["file"]]
    assert (result.counted["switches"], error(result.latent, expected)) == (1, 0)
    assert not any(report["pristine_bytes"] for report in reports)


def test_hosts_int8_operator_serves_without_our_kernels_and_stays_out_of_graphs(sample, server):
    try:
        ours = sample("convrot", ("Without", {"parts": "int8"}), COMPILE)
    finally:
        sample("convrot", ("Without", {"parts": ""}), steps=1)
    assert ours.counted["replays"] == ours.counted["eager_calls"] == 0 < ours.counted["callouts"]
    assert error(ours.latent, sample("convrot").latent) < 3e-2
    assert not any("int8 operator" in text for text in server.status()["messages"])


@pytest.mark.skipif(
    "use-ck-attention" not in (comfyui_path() / "comfy/cli_args.py").read_text(encoding="utf-8"),
    reason="this ComfyUI has no --use-ck-attention",
)
def test_kitchens_attention_runs_inside_compiled_code(compare, dynamic, model_folder, tmp_path):
    with Server(tmp_path, model_folder, "--use-ck-attention") as server:
        for model in ("small_flux", "small_sd15"):
            counted = compare(model, on=server, tolerance=3e-2).counted
            assert counted["callouts"] == 0 < counted["replays"], server.status()["messages"]
        assert not server.status()["attention"]  # torch's never ran in its place
