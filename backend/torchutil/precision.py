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


def adopt(given: Flags) -> None:
    """Sets what `flags` gave, here or in another process. For a worker."""
    values, matmul = dict(given), torch.backends.cuda.matmul
    torch.set_default_dtype(getattr(torch, values["default dtype"].removeprefix("torch.")))
    torch.set_autocast_dtype(
        "cuda", getattr(torch, values["autocast dtype"].removeprefix("torch."))
    )
    torch.use_deterministic_algorithms(values["deterministic algorithms"] == "True")
    torch._C._set_fp32_precision_setter("cuda", "matmul", values["fp32 matmul precision"])
    torch._C._set_fp32_precision_setter("cuda", "conv", values["fp32 convolution precision"])
    matmul.allow_fp16_accumulation = values["fp16 accumulation"] == "True"
    matmul.allow_fp16_reduced_precision_reduction = values["fp16 reduction"] == "True"
    matmul.allow_bf16_reduced_precision_reduction = values["bf16 reduction"] == "True"
