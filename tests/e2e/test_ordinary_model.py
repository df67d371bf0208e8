"""The MODEL that goes in stays as it was, and the one that comes out works with any node."""

from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from support.comfyui.workflows import COMPILE, Workflow, error, lora, text_to_image


@pytest.fixture(scope="module")
def base(compare):
    return compare().latent


def test_input_model_gives_the_same_bits_afterwards(cpu_server, compare):
    before = cpu_server.run(text_to_image()).latent
    compare(after=[lora()])
    after = cpu_server.run(text_to_image())
    assert torch.equal(after.latent, before)
    assert after.counted["compiled_calls"] == 0


def test_loras_on_both_sides_and_other_checkpoints_compile_nothing(compare, base):
    results = [
        compare(before=[lora()]),
        compare(before=[lora()], after=[lora("small_lora_other", -0.5)]),
        compare("small_sd15_other"),
    ]
    latents = [base, *(result.latent for result in results)]
    assert all(error(a, b) > 1e-2 for a, b in pairwise(latents))
    assert not any(result.counted["traces"] for result in results)
    assert torch.equal(compare().latent, base)


DEEP_SHRINK = ("PatchModelAddDownscale", {
    "block_number": 1, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": 0.5,
    "downscale_after_skip": True, "downscale_method": "bicubic", "upscale_method": "bicubic",
})  # fmt: skip


def meddle(kind):
    return "Meddle", {"kind": kind, "amount": -2.0, "from_step": 1}


@pytest.mark.parametrize(
    "node",
    [
        ("Patch", {"kind": "skip", "amount": 0.5}),
        DEEP_SHRINK,
        ("ModelSamplingDiscrete", {"sampling": "v_prediction", "zsnr": False}),
        ("RescaleCFG", {"multiplier": 0.7}),
        meddle("block_hook"),
        meddle("viewing_hook"),
        meddle("replaced_outer_function"),
        meddle("replaced_model_forward"),
        meddle("seamless"),
    ],
    ids=lambda node: node[1].get("kind", node[0]),
)
def test_patch_between_blocks_takes_effect_and_keeps_them_compiled(compare, base, node):
    result = compare(after=[node])
    assert error(result.latent, base) > 1e-3
    assert result.counted["traces"] == 0


@pytest.mark.parametrize(
    ("node", "eager_calls", "reason"),
    [
        (meddle("replaced_method"), 7, "replaced GEGLU.forward"),
        (meddle("replaced_global"), 7, "other code was patched in"),
    ],
    ids=lambda value: value[1]["kind"] if isinstance(value, tuple) else "",
)
def test_patch_inside_a_block_takes_effect_and_says_why(
    cpu_server, compare, base, node, eager_calls, reason
):
    result = compare(before=[node], uncompiled=True)
    assert error(result.latent, base) > 1e-3
    assert (result.counted["eager_calls"], result.counted["compiles"]) == (eager_calls, 0)
    assert any(reason in message for message in cpu_server.status()["messages"])
    assert torch.equal(compare().latent, base)


def test_patched_layer_is_called_from_compiled_code_and_leaves_no_trace(cpu_server, compare, base):
    hooked = compare(before=[meddle("inner_hook")])
    replaced = compare(after=[meddle("replaced_forward")])
    for result in (hooked, replaced):
        assert error(result.latent, base) > 1e-3 and result.counted["callouts"] == 1
    assert {"the patched layer attn2": 1} in [m["callouts"] for m in cpu_server.status()["models"]]
    plain = compare()
    assert torch.equal(plain.latent, base)
    assert replaced.counted["traces"] == plain.counted["traces"] == 0


@pytest.mark.parametrize("way", ["copy", "subclass", "wrapper"])
def test_model_keeps_its_speed_when_another_pack_copies_it(cpu_server, base, way):
    result = cpu_server.run(text_to_image(nodes=[COMPILE, ("CopyModel", {"way": way})]))
    assert torch.equal(result.latent, base) and result.counted["compiled_calls"] == 14


def test_model_that_another_pack_has_made_anew_shows_as_uncompiled(cpu_server, base):
    result = cpu_server.run(text_to_image(nodes=[COMPILE, ("CopyModel", {"way": "anew"})]))
    assert (result.counted["compiled_calls"], result.counted["eager_calls"]) == (0, 1)
    status = cpu_server.status()
    assert any("made a new MODEL" in str(model["uncompiled"]) for model in status["models"])
    assert "made a new MODEL" in status["messages"][-1]


def test_vae_keeps_its_speed_when_another_pack_copies_it_or_shows_that_it_lost_it(cpu_server):
    for way in ("copy", "deep", "wrapper", "anew"):
        graph = Workflow()
        vae = graph.add("VAELoader", vae_name="small_wan_vae.safetensors")
        vae = graph.add(
            "CopyVae", vae=graph.add("WarmstartVaeSpeedup", vae=vae, measure=False), way=way
        )
        latent = graph.add("SeededLatent", shape="1 16 1 2 2", seed=0)
        graph.add("Nothing", image=graph.add("VAEDecode", samples=latent, vae=vae))
        counted = cpu_server.run(graph).counted
        assert (counted["vae_calls"], counted["eager_calls"]) == (
            (0, 1) if way == "anew" else (1, 0)
        )
    assert "made a new VAE" in cpu_server.status()["messages"][-1]


def test_patch_of_an_unknown_kind_leaves_blocks_uncompiled(cpu_server, compare):
    result = compare(after=[("Patch", {"kind": "unknown", "amount": 0})], uncompiled=True)
    assert result.counted["compiled_calls"] == 0
    assert any("a_new_kind" in message for message in cpu_server.status()["messages"])


def test_model_can_be_merged_and_saved(cpu_server, compare, base):
    def merge(graph, inputs):
        other = graph.add(
            "UNETLoader", unet_name="small_sd15_other.safetensors", weight_dtype="default"
        )
        inputs["model"] = graph.add(
            "ModelMergeSimple", model1=inputs["model"], model2=other, ratio=0.5
        )
        graph.add("ModelSave", model=inputs["model"], filename_prefix="merged")

    assert error(compare(edit=merge).latent, base) > 1e-2
    ours, plain = map(load_file, sorted((cpu_server.base / "output").glob("merged*")))
    assert ours.keys() == plain.keys()
    assert all(torch.equal(ours[name], plain[name]) for name in plain)


def test_stock_compile_node_on_top_is_left_to_itself(cpu_server, compare, base):
    stock = ("TorchCompileEagerly", {})
    assert compare(after=[stock], uncompiled=True).counted["compiled_calls"] == 0
    assert "TorchCompileModel is applied to it too" in cpu_server.status()["messages"][-1]


def test_compiling_twice_is_compiling_once(cpu_server, base):
    result = cpu_server.run(text_to_image(nodes=[COMPILE, COMPILE]))
    assert torch.equal(result.latent, base)
    assert result.counted["compiled_calls"] == 14
