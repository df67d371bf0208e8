"""Models that only partly fit, quantised ones, and memory that somebody else needs."""

import pytest

from plugin.nodes.comfyui.compat import Capability
from support import card
from support.comfyui.scenarios import patch
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, stock, stored_as, switch, text_to_image
from support.seeded import quantised

pytestmark = pytest.mark.gpu
KEPT = ("graphs", "copy_bytes", "pristine_bytes")
FORMATS = {
    "fp8": {"model": "small_flux", "edit": stored_as("fp8_e4m3fn")},
    "fp8_unet": {"model": "small_sd15_other", "edit": stored_as("fp8_e4m3fn")},
    "fp8_fast": {"model": "small_flux", "edit": stored_as("fp8_e4m3fn_fast")},
    "scaled_fp8": {"model": "small_flux", "stored": "scaled"},
    "scaled_fp8_unet": {"model": "small_sd15_other", "stored": "scaled"},
    **{
        stored: {"model": "small_flux", "stored": stored}
        for stored in ("scaled_full", "int8", "convrot", "mixed", "nvfp4", "mxfp8")
    },
}


@pytest.fixture(scope="module", autouse=True)
def files(model_folder):
    for settings in FORMATS.values():
        if "stored" in settings:
            quantised.write(model_folder, settings["model"], settings["stored"])


def kept(server):
    return {name for report in server.status()["models"] for name in KEPT if report[name]}


def keep_everything(server, mode):
    for strength in (0.4, 0.6):
        server.run(text_to_image(nodes=[switch(strength=strength), COMPILE], steps=5))
    assert kept(server) == set(KEPT if mode == "default" else KEPT[:2])


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_format_runs_compiled(compare, server, name):
    flux = "flux" in FORMATS[name]["model"]
    node = switch("small_flux_lora" if flux else "small_lora_linear")

    def tolerance(nodes):
        """Rounding to 8 bits magnifies any last bit, so hold us to less than the format's error."""
        size = {"nodes": stock(nodes), "width": 256, "height": 256, "steps": 5}
        exact = server.run(text_to_image("small_flux" if flux else "small_sd15_other", **size))
        rounded = server.run(text_to_image(**FORMATS[name], **size))
        return max(error(rounded.latent, exact.latent), 3e-2)

    base = compare(**FORMATS[name], tolerance=tolerance([]))
    limit = tolerance([node])
    patched = compare(before=[node], **FORMATS[name], tolerance=limit, settled=True)
    assert error(patched.latent, base.latent) > limit and patched.counted["traces"] == 0
    assert patched.counted["replays"] > 0, server.status()["messages"]
    assert (base.counted["callouts"] > 0) == (name in ("nvfp4", "mxfp8"))


def test_model_that_computes_in_another_type_is_replayed(compare):
    in_bf16 = ("ModelComputeDtype", {"dtype": "bf16"})
    for nodes in ([in_bf16], [switch(), in_bf16]):
        assert compare(before=nodes, tolerance=6e-2).counted["replays"] > 0


@pytest.fixture(scope="module")
def streaming(server, mode, flags, store, model_folder, tmp_path_factory):
    """Settings for `compare` under which most weights arrive anew for each call."""
    if mode == "default":
        yield {"after": [("KeepInVram", {"mib": 32})]}
        return
    base, env = tmp_path_factory.mktemp("offloaded"), {"WARMSTART_CACHE_DIR": store}
    with Server(base, model_folder, *flags, "--novram", env=env) as offloaded:
        yield {"on": offloaded}


@pytest.mark.parametrize("name", ["small_sd15", "fp8_unet", "scaled_fp8_unet"])
def test_streamed_model_stays_compiled_with_loras_and_patches(compare, streaming, mode, name):
    # Only scaled fp8 rounds its inputs to 8 bits, which magnifies any last bit.
    settings = FORMATS.get(name, {}) | ({"tolerance": 6e-2} if name == "scaled_fp8_unet" else {})
    base = compare(**settings, **streaming)
    assert base.counted["replays"] == 0
    if (mode, name) == ("legacy", "scaled_fp8_unet"):  # ComfyUI unpacks these for any LoRA
        assert compare(before=[lora(strength=0.3)], **settings, **streaming).counted["traces"] <= 1
    for nodes in ([switch()], [lora(), switch("small_lora_linear")]):  # the first changes biases
        patched = compare(before=nodes, settled=True, **settings, **streaming)
        assert error(patched.latent, base.latent) > 5e-2 and patched.counted["traces"] == 0
    if name == "small_sd15":
        compare(before=[switch(), patch("adapter")(1.0)], **streaming)


@pytest.mark.parametrize("name", ["scaled_fp8", "scaled_full", "convrot", "nvfp4"])
def test_streamed_quantised_model_stays_compiled_with_a_lora(compare, streaming, mode, name):
    settings = FORMATS[name] | streaming | {"tolerance": 6e-2}
    if mode == "default":
        settings["after"] = [("KeepInVram", {"mib": 0})]
    base, patched = compare(**settings), compare(before=[switch("small_flux_lora")], **settings)
    assert error(patched.latent, base.latent) > 6e-2 and base.counted["replays"] == 0
    assert patched.counted["traces"] == 0 or mode == "legacy"


@pytest.mark.parametrize("stored", [None, "scaled", "convrot"])
def test_streamed_model_gives_the_picture_of_one_that_fits(server, streaming, mode, stored):
    job = {"width": 256, "height": 256, "steps": 5, "stored": stored}
    on = streaming.get("on", server)
    limit = [("KeepInVram", {"mib": 0})] * (mode == "default")
    # Without dynamic VRAM, ComfyUI rounds a LoRA only into the quantised layers that stay.
    for strength in (0.0,) if stored and mode == "legacy" else (0.0, 1.0, 1.0, 0.5):
        nodes = [switch("small_flux_lora", strength), COMPILE]
        whole = server.run(text_to_image("small_flux", nodes, **job))
        streamed = on.run(text_to_image("small_flux", nodes + limit, **job))
        assert error(streamed.latent, whole.latent) < 1e-6
        assert streamed.counted["eager_calls"] == streamed.counted["replays"] == 0
    assert not [it for it in on.status()["messages"] if it.startswith(Capability.STREAMING.value)]


def test_refused_pages_are_asked_for_again(compare, dynamic):
    expected = compare(before=[switch()], steps=8).latent
    refusal = ("RefusePages", {"mib": 32, "pause": 2.5})
    result = compare(before=[switch()], after=[refusal], steps=8)
    assert result.counted["replays"] > 0 == error(result.latent, expected)


def test_eviction_inside_a_step_does_not_cost_the_run_its_weights(compare, dynamic):
    eviction = ("Meddle", {"kind": "failed_allocation", "amount": 0.0, "from_step": 0})
    assert compare(after=[eviction], steps=8, uncompiled=True).counted["replays"] > 0


def test_unloading_through_a_plain_clone_frees_all(server, mode):
    keep_everything(server, mode)
    server.run(text_to_image(nodes=[lora()]))
    server.free()
    assert not kept(server)


def test_unloading_one_model_frees_its_part(server, mode):
    keep_everything(server, mode)
    server.run(text_to_image(nodes=[("UnloadAfterwards", {})]))
    server.wait_until(lambda: not kept(server), "the memory to be freed", timeout=10)


def test_memory_gives_way_to_the_next_model(server, mode):
    keep_everything(server, mode)
    with card.all_held_but(3 * card.GIB):  # too much to count as pressure, too little to decode
        server.run(text_to_image(width=1024, height=1024, steps=1, decode=True))
        assert not kept(server)


def test_memory_gives_way_to_another_process_unasked(server, mode):
    keep_everything(server, mode)
    before = card.used_by(server)
    with card.all_held_but(card.GIB // 2):
        server.wait_until(lambda: not kept(server), "the memory to be freed", timeout=10)
        server.wait_until(lambda: card.used_by(server) < before, "the driver to have it", 10)


def test_graph_is_made_on_a_card_full_of_idle_weights_that_give_way(server, dynamic):
    server.free()
    server.run(text_to_image(prompt="so that the text encoder loads", steps=1, decode=True))
    with card.all_held_but(card.GIB + 64 * card.MIB):
        job = text_to_image(nodes=[COMPILE], prompt="so that the text encoder loads", steps=5)
        assert server.run(job).counted["replays"] > 0, str(server.status()["models"])
