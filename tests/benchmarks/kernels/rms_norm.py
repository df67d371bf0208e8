"""The video autoencoders' norm and SiLU."""

import torch.nn.functional as F
from bandwidth import report


def functions(kernels, x, tokens):
    weight, shift = tokens[0, :2]
    return (
        lambda: F.silu(F.normalize(x, dim=1) * len(weight) ** 0.5 * weight[:, None, None]),
        lambda: kernels.rms_norm(tokens, weight, shift, silu=True),
    )


if __name__ == "__main__":
    report("rms_norm", 2, functions, [(4, 384, 120, 208), (4, 192, 240, 416), (4, 96, 480, 832)])
