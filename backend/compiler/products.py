"""Matrix products that torch has only in private form."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 128  # for some such fp8 products with a bias, cuBLAS has no fast accumulation


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With the tanh form of GELU, which cuBLAS applies before it writes the product out."""
    if not x.is_cuda:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")
    flat = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True)
    return flat.view(*x.shape[:-1], len(weight))


def scaled_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    """Both matrices are fp8, with a column of scales. The result is bf16."""
    if not x.is_cuda:
        wide = F.linear(x.float() * x_scales, weight.float() * scales)
        return (wide if bias is None else wide + bias).bfloat16()
    bias = None if bias is None else bias.bfloat16()
    product = partial(
        torch._scaled_mm, x, weight.T, x_scales, scales.T, bias, out_dtype=torch.bfloat16
    )
    if len(x) > _FEW_ROWS:
        try:
            return product(use_fast_accum=True)
        except RuntimeError as error:
            if "NOT_SUPPORTED" not in str(error):
                raise
    return product()


def joined(matrices: Sequence[Tensor]) -> Tensor | None:
    """One view of equal matrices, if each begins where the one before ends. It owns nothing."""
    first = matrices[0]
    for index, matrix in enumerate(matrices):
        alike = matrix.shape == first.shape and matrix.is_contiguous()
        if not alike or matrix.data_ptr() != first.data_ptr() + index * first.nbytes:
            return None
    size = len(matrices) * first.nbytes
    storage = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, size)
    return first.new_empty(0).set_(storage).view(-1, first.shape[1])


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
