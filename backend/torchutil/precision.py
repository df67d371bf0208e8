"""The global switches of torch that change what an operation computes."""

import torch

Flags = tuple[tuple[str, str], ...]


def flags() -> Flags:
    matmul = torch.backends.cuda.matmul
    values = {
        "default dtype": torch.get_default_dtype(),
        "autocast dtype": torch.get_autocast_dtype("cuda"),  # some blocks ask even with it off
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "fp32 matmul precision": torch._C._get_fp32_precision_getter("cuda", "matmul"),
        "fp32 convolution precision": torch._C._get_fp32_precision_getter("cuda", "conv"),
        "fp16 accumulation": matmul.allow_fp16_accumulation,
        "fp16 reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bf16 reduction": matmul.allow_bf16_reduced_precision_reduction,
    }
    return tuple((name, str(value)) for name, value in values.items())
