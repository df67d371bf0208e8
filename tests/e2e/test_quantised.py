"""Quantised files run inside compiled regions, with the arithmetic of ComfyUI's layers."""

import pytest

from support.comfyui.workflows import COMPILE, error, lora, stored_as, switch, text_to_image
from support.seeded import models, quantised

# Where activations are rounded to 8 bits, the last bit before that can flip one of them.
ROUNDED = 2e-2


def with_and_without_a_lora(compare, model, **settings):
    exact, plain = compare(model), compare(model, **settings)
    for node in (switch(f"{model}_lora"), lora(f"{model}_lora", -0.8)):
        patched = compare(model, before=[node], **settings)
        assert 1e-4 < error(plain.latent, exact.latent) < error(patched.latent, exact.latent)
        assert patched.counted["traces"] == 0
    return plain


@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_plain_fp8_shares_the_code_of_16_bits(compare, weight_dtype):
    plain = with_and_without_a_lora(compare, "small_flux", edit=stored_as(weight_dtype))
    assert plain.counted["traces"] == 0


@pytest.mark.parametrize(
    ("model", "stored", "tolerance"),
    [
        ("small_flux", "scaled", 1e-4),  # a CPU has no fp8 product
        ("tiny_wan21", "convrot", ROUNDED),
        ("tiny_wan21", "mixed", ROUNDED),
    ],
)
def test_format_runs_compiled_with_no_callout(compare, model_folder, model, stored, tolerance):
    for name in (model, f"{model}_lora"):
        models.write(model_folder, name)
    quantised.write(model_folder, model, stored)
    plain = with_and_without_a_lora(compare, model, stored=stored, tolerance=tolerance)
    assert plain.counted["callouts"] == 0


@pytest.mark.parametrize(("model", "stored"), [("small_flux", "scaled"), ("tiny_wan21", "convrot")])
def test_lora_is_no_further_from_the_unquantised_merge_than_stocks(
    cpu_server, model_folder, model, stored
):
    quantised.write(model_folder, model, stored)
    node = lora(models.write(model_folder, f"{model}_lora").stem)
    exact, stock, ours = (
        cpu_server.run(text_to_image(model, nodes, stored=file, width=128, height=128))
        for nodes, file in [([node], None), ([node], stored), ([node, COMPILE], stored)]
    )
    assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"]
    assert error(ours.latent, exact.latent) < 1.05 * error(stock.latent, exact.latent)


def test_other_layouts_run_through_comfyuis_operator_and_share_their_code(compare, model_folder):
    for name in ("tiny_wan21", "tiny_wan21_lora"):
        models.write(model_folder, name)
    for number, stored in enumerate(["nvfp4", "mxfp8"]):
        quantised.write(model_folder, "tiny_wan21", stored)
        result = compare("tiny_wan21", before=[lora("tiny_wan21_lora")], stored=stored)
        assert result.counted["callouts"] >= 10 * result.counted["compiled_calls"]
        assert result.counted["traces"] == 0 or number == 0


def test_unet_keeps_its_convolution_blocks(compare, cpu_server, model_folder):
    quantised.write(model_folder, "small_sd15_other", "scaled")
    assert compare("small_sd15_other", stored="scaled").counted["kernel_calls"] > 0
    assert cpu_server.status()["models"][-1]["uncompiled"] == {}
