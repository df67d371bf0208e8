"""Where histories are kept, and when they go."""

import pytest
import torch

from warmstart.approximate import run
from warmstart.base.status import Status

NOISES = torch.linspace(1, 0, 21).tolist()


def results(approximation, x, noises, branches=lambda step: ["positive", "negative"]):
    for step, noise in enumerate(noises):
        approximation.begin_call(noise)
        keys = branches(step)
        yield approximation.denoised(keys, x, lambda: [x * noise**2 for _ in keys])  # noqa: B023


def medium():
    return run.Approximation("medium", NOISES, (0, 1), Status())


@pytest.mark.gpu
def test_history_beyond_its_vram_waits_in_ram_and_gives_the_same(monkeypatch):
    x = torch.randn(2**20, device="cuda")
    expected = [[it.cpu() for it in step] for step in results(medium(), x, NOISES[:-1])]
    monkeypatch.setattr(run, "MOST_VRAM", 4 * x.nbytes)
    before = torch.cuda.memory_allocated()
    for step, wanted in zip(results(medium(), x, NOISES[:-1]), expected, strict=True):
        torch.testing.assert_close([it.cpu() for it in step], wanted)
        assert torch.cuda.memory_allocated() - before <= (4 + len(step)) * x.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("vram", [run.MOST_VRAM, 0])
def test_effect_of_added_noise_is_the_same_on_a_gpu(vram, monkeypatch):
    def last_result(device):
        approximation = medium()
        for noise, x in zip(NOISES, latents.to(device), strict=False):
            approximation.begin_call(noise)
            (result,) = approximation.denoised(["positive"], x, lambda: [x.tanh()])  # noqa: B023
        return result.cpu()

    latents = torch.randn(11, 2, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(run, "MOST_VRAM", vram)
    torch.testing.assert_close(last_result("cuda"), last_result("cpu"), atol=1e-3, rtol=1e-3)


def test_branches_that_keep_changing_are_computed_and_leave_nothing_behind():
    x, approximation = torch.ones(64), medium()
    assert len(list(results(approximation, x, NOISES[:-1], lambda step: [step]))) == 20
    assert approximation.skipped == 0 and approximation.history_bytes == 2 * x.nbytes


def test_sampler_that_adds_noise_to_begin_again_gets_no_forecast_from_before():
    x, again = torch.ones(4), NOISES[6:8]
    *_, (first, _), (second, _) = results(medium(), x, NOISES[:15] + again)
    assert [first[0].item(), second[0].item()] == pytest.approx([it**2 for it in again])


def test_second_denoising_within_one_run_goes_as_the_first_did():
    both = list(results(medium(), torch.ones(4), NOISES[:-1] * 2))
    torch.testing.assert_close(both[20:], both[:20])
