import pytest

from plugin.nodes.comfyui.sizes import latent_size


@pytest.mark.parametrize(
    ("shape", "form", "expected"),
    [
        ((1, 4, 128, 96), "SDXL", "768x1024"),
        ((4, 128, 64, 64), "Flux2", "1024x1024, 4 pictures"),
        ((1, 16, 1, 128, 128), "Wan21", "1024x1024"),
        ((1, 48, 21, 44, 80), "Wan22", "1280x704 video"),
        ((1, 8, 16, 300), "ACEAudio", ""),
        ((1, 64, 1024), "StableAudio1", ""),
    ],
)
def test_latent_is_told_in_pixels(shape, form, expected):
    from comfy import latent_formats

    text = latent_size(shape, getattr(latent_formats, form)())
    assert text.replace("\N{MULTIPLICATION SIGN}", "x") == expected
