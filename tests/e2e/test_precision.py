import pytest

from support.comfyui.workflows import COMPILE, error, exact_guidance, text_to_image

BF16 = ("ModelComputeDtype", {"dtype": "bf16"})


@pytest.mark.parametrize("model", ["small_flux", "small_sd15"])
def test_error_in_bf16_is_close_to_eagers_own(cpu_server, model):
    exact, eager, ours = (
        cpu_server.run(text_to_image(model, nodes, steps=4, edit=exact_guidance))
        for nodes in ([], [BF16], [BF16, COMPILE])
    )
    assert ours.counted["compiled_calls"] > 0 == ours.counted["eager_calls"]
    assert cpu_server.status()["models"][-1]["uncompiled"] == {}
    assert 1e-4 < error(ours.latent, exact.latent) <= 1.5 * error(eager.latent, exact.latent) < 0.1


def test_device_without_fp8_says_so_and_gives_the_default(cpu_server):
    asked, usual = (
        cpu_server.run(text_to_image("small_flux", [(COMPILE[0], inputs)]))
        for inputs in ({"precision": "fp8"}, {})
    )
    assert asked.counted["compiled_calls"] > 0 and asked.latent.equal(usual.latent)
    assert "not fp8: it needs an NVIDIA GPU" in " ".join(cpu_server.status()["messages"])
