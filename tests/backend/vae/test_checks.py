import torch

from warmstart.vae.checks import is_only_rounding


def test_small_fault_everywhere_is_not_hidden_by_large_rounding_in_one_place():
    def eager(x):
        return x + (x.dtype != torch.float64) * (1e-3 + 9 * (x == x.max()))

    probes = [torch.randn(1, 4, 6, 6, generator=torch.Generator().manual_seed(0))]
    assert is_only_rounding(lambda x: eager(x) + 5e-4, eager, probes)
    assert not is_only_rounding(lambda x: eager(x) + 5e-2, eager, probes)
    assert not is_only_rounding(lambda x: eager(x) * torch.nan, eager, probes)
