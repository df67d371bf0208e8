"""Approximate Model in a server, with and without Compile Model."""

import torch

from support.comfyui.workflows import (
    COMPILE,
    approximate,
    error,
    text_to_image,
    with_controlnet,
)
from support.seeded import models

STEPS = 21


def test_compiled_or_not_and_in_either_order_it_gives_one_picture(cpu_server):
    def run(*nodes):
        return cpu_server.run(text_to_image("small_flux", nodes, steps=STEPS))

    exact, alone = run(COMPILE), run(approximate("strong"))
    before, after = run(approximate("strong"), COMPILE), run(COMPILE, approximate("strong"))
    assert alone.counted["compiled_calls"] == exact.counted["skipped_steps"] == 0
    assert torch.equal(before.latent, after.latent)
    assert error(after.latent, alone.latent) < 1e-3 < error(alone.latent, exact.latent)
    for counted in before.counted, after.counted, alone.counted:
        assert counted["skipped_steps"] == 14
        assert counted["eager_calls"] == counted["traces"] == counted["compiles"] == 0
    assert 3 * after.counted["compiled_calls"] == exact.counted["compiled_calls"]
    assert torch.equal(run(COMPILE).latent, exact.latent)


def test_controlnet_that_ends_starts_a_new_history(cpu_server):
    def edit(graph, inputs):
        with_controlnet(graph, inputs, end=0.5)

    result = cpu_server.run(text_to_image(nodes=[approximate("strong")], steps=STEPS, edit=edit))
    assert 12 <= result.counted["skipped_steps"] < 14


def test_video_with_sound_is_forecast(cpu_server, model_folder):
    models.write(model_folder, "tiny_h3")

    def run(*nodes, seed=1):
        settings = {"steps": 20, "sampler": "res_multistep", "seed": seed}
        return cpu_server.run(text_to_image("tiny_h3", nodes, **settings))

    exact, other, ours = run().latent, run(seed=2).latent, run(approximate("light"))
    assert ours.counted["skipped_steps"] == 5
    assert 0 < error(ours.latent, exact) < error(other, exact) / 4
