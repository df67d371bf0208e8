"""What people change from one job to the next compiles nothing."""

import pytest

from support.comfyui.workflows import error


def assert_compiles_nothing(result):
    assert result.counted["traces"] == result.counted["compiles"] == 0


@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("small_sd15", "UNet"),
        ("small_sdxl", "UNet"),
        ("small_flux", "Flux"),
        ("small_wan", "general"),
    ],
)
def test_each_family_matches_eager_at_any_size(cpu_server, compare, model, family):
    # Equal lengths let ComfyUI put both prompts in one batch.
    prompts = {"prompt": "a red fox", "negative": "a bad photo"}
    first = compare(model, **prompts)
    (report,) = cpu_server.status()["models"][-1:]
    assert (report["family"], report["state"]) == (family, "compiled")
    assert (first.counted["kernel_calls"] > 0) == (family == "UNet")
    prompts = {"prompt": "a fox " * 9, "negative": "a blur " * 9}
    for width, height in [(144, 80), (48, 208)]:
        assert_compiles_nothing(compare(model, width=width, height=height, **prompts))


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        # Half of each side, since its attention takes minutes on a CPU. A GPU test has them whole.
        ("small_sd15", [(448, 384), (480, 360), (504, 504)]),
        ("small_flux", [(1024, 1024), (512, 2048), (2048, 512), (1000, 1000)]),
    ],
)
def test_full_resolutions_compile_nothing(compare, model, sizes):
    settings = {"steps": 1, "cfg": 1.0}
    compare(model, **settings)
    for width, height in sizes:
        assert_compiles_nothing(compare(model, width=width, height=height, **settings))


def test_prompt_length_compiles_at_most_one_variant(compare):
    compare()
    # Prompts of different lengths cannot always share a batch, which makes a batch of one.
    counts = [compare(prompt="fox " * words).counted["compiles"] for words in (5, 100, 300, 700)]
    assert sum(counts) <= 1
    for words in (6, 160, 290, 500):
        assert_compiles_nothing(compare(prompt="fox " * words))


def test_seed_steps_sampler_cfg_and_batch_compile_nothing(compare):
    base = compare()
    changes = [{"seed": 2}, {"steps": 3}, {"sampler": "dpm_2"}, {"cfg": 2.5}]
    for change in changes:
        result = compare(**change)
        assert_compiles_nothing(result)
        assert error(result.latent, base.latent) > 1e-3
    assert_compiles_nothing(compare(batch=3))


def test_inpainting_batches_after_a_single_image_compile_nothing(compare):
    def inpaint(graph, inputs):
        mask = graph.add("SolidMask", value=1.0, width=320, height=224)
        mask = graph.add("FeatherMask", mask=mask, left=300, top=0, right=0, bottom=100)
        inputs["latent_image"] = graph.add(
            "SetLatentNoiseMask", samples=inputs["latent_image"], mask=mask
        )

    compare(width=256, height=256, steps=1)
    for batch in (2, 4):
        # Without CFG a batch of 4 is as much as a CPU test can afford.
        assert_compiles_nothing(
            compare(width=320, height=224, batch=batch, steps=1, cfg=1.0, edit=inpaint)
        )
