"""GroupNorm and SiLU, alone and after a residual sum."""

import torch.nn.functional as F
from bandwidth import UNET, VAE, report


def alone(kernels, x, tokens):
    weight, bias = tokens[0, :2]
    return (
        lambda: F.silu(F.group_norm(x, 32, weight, bias)),
        lambda: kernels.group_norm(tokens, 32, weight, bias, 1e-5, silu=True),
    )


def after_a_sum(kernels, x, tokens):
    (weight, bias), skip, skip_tokens = tokens[0, :2], x.clone(), tokens.clone()

    def ours():
        total, moments = kernels.add_with_moments(tokens, skip_tokens, bias)
        return kernels.group_norm(total, 32, weight, bias, 1e-5, silu=True, moments=moments)

    return lambda: F.silu(F.group_norm(x + bias[:, None, None] + skip, 32, weight, bias)), ours


if __name__ == "__main__":
    report("group_norm", 3, alone, UNET + VAE)
    report("sum and group_norm", 5, after_a_sum, VAE)
