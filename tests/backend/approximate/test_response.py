"""The forecast of a model's answer to added noise."""

import pytest
import torch

from warmstart.approximate.history import History
from warmstart.approximate.response import NoiseResponse

SHAPES = [(2, 3, 32, 32), (2, 3, 4, 16, 16)]
SIGMAS = 1.0, 0.9, 0.8
NOISES = [sigma / (1 + sigma) for sigma in SIGMAS]


def drawn(shape, count):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


def effect_after(latents, pictures):
    """On the third latent."""
    response = NoiseResponse([history := History(torch.device("cpu"))])
    for x, noise, picture in zip(latents, NOISES, pictures, strict=False):
        response.learn(x, noise, picture)
        history.pictures.append(picture.float())
    return response.effect(latents[2], NOISES[2])


def latents_of(clean, noise, *steps):
    """Each step is the noise that it mixes in, and its share."""
    noises = [noise]
    for new, share in steps:
        noises.append((1 - share**2) ** 0.5 * noises[-1] + share * new)
    return [clean + sigma * it for sigma, it in zip(SIGMAS, noises, strict=True)]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_learns_each_pictures_and_channels_own_answer(shape):
    clean, old, first, second = drawn(shape, 4)
    gains = torch.linspace(0, 0.05, 6).view(2, 3, *[1] * (len(shape) - 2))
    latents = latents_of(clean, old, (first, 0.5), (second, 0.5))
    effect, wanted = effect_after(latents, [clean, clean + gains * first]), gains * second
    assert (effect - wanted).norm() < 0.4 * wanted.norm() and not effect[0, 0].any()


def test_steps_without_noise_do_not_make_it_magnify_later_noise():
    clean, old, first, second = drawn(SHAPES[0], 4)
    latents = latents_of(clean, old, (first, 1e-3), (second, 0.5))
    assert effect_after(latents, [clean, clean + 0.1 * first]).norm() <= 0.1001 * first.norm()


def test_sampler_that_adds_little_noise_gets_next_to_no_effect():
    clean, old, first, second = drawn(SHAPES[0], 4)
    latents = latents_of(clean, old, (first, 0.1), (second, 0.1))
    assert effect_after(latents, [clean, clean + 0.1 * first]).norm() < 0.01 * first.norm()


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (1, 4, 2, 3), SHAPES[0]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_blank_and_tiny_latents_give_finite_effects(shape, dtype):
    for values in drawn(shape, 5).to(dtype), torch.zeros(5, *shape, dtype=dtype):
        assert effect_after(values[:3], values[3:]).isfinite().all()


def test_autocast_changes_nothing():
    values = drawn((1, 2, 512, 512), 5)
    wanted = effect_after(values[:3], values[3:])
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(effect_after(values[:3], values[3:]), wanted)


def test_tokens_and_huge_latents_go_without():
    shapes = (1, 16, 21, 90, 160), (1, 4096, 64), (1, 16, 200, 90, 160)
    found = [NoiseResponse.suits(torch.empty(shape, device="meta")) for shape in shapes]
    assert found == [True, False, False]
