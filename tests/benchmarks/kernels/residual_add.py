"""A convolution's bias and the residual sum."""

from bandwidth import UNET, report


def functions(kernels, x, tokens):
    bias, skip, skip_tokens = tokens[0, 0], x.clone(), tokens.clone()
    return (
        lambda: x + bias[:, None, None] + skip,
        lambda: kernels.residual_add(tokens, skip_tokens, bias),
    )


if __name__ == "__main__":
    report("residual_add", 3, functions, [*UNET, (4, 96, 480, 832)])
