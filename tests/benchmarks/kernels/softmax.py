"""The softmax of wide attention: fp32 scores to bf16 weights, for 1024 and 2048 pixels."""

import torch
from bandwidth import report


def functions(kernels, x, _):
    scores = x[0]
    return (
        lambda: (scores * 0.04).softmax(1).bfloat16(),
        lambda: kernels.softmax(scores, scores.shape[1], 0.04, torch.bfloat16),
    )


if __name__ == "__main__":
    report("softmax", 1.5, functions, [(1, 4096, 128**2), (1, 4096, 256**2)], torch.float32)
