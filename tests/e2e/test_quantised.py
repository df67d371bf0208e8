"""Quantised checkpoints run in compiled regions, and keep ComfyUI's own arithmetic."""

import pytest

from support.workflows import error, stored_as, switch

# Where activations are rounded to 8 bits, the last bit before that can flip one of them.
ROUNDED = 2e-2
FORMATS = {
    "fp8": {"model": "small_flux", "edit": stored_as("fp8_e4m3fn")},
    "fp8_e5m2": {"model": "small_flux", "edit": stored_as("fp8_e5m2")},
    "scaled_fp8": {"model": "small_flux_scaled"},
    "int8": {"model": "small_flux_int8", "tolerance": ROUNDED},
}


@pytest.mark.parametrize("name", FORMATS)
def test_format_runs_compiled_with_and_without_a_lora(compare, name):
    exact, plain = compare("small_flux"), compare(**FORMATS[name])
    patched = compare(before=[switch("small_flux_lora")], **FORMATS[name])
    assert 1e-4 < error(plain.latent, exact.latent) < error(patched.latent, exact.latent)
    assert patched.counted["traces"] == 0
    if name.startswith("fp8"):
        assert plain.counted["traces"] == 0
