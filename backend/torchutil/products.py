"""Matrix products that torch has only in private form."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16  # channels; cuBLAS multiplies no other matrices of 8 bits
_FEW_ROWS = 128  # for some such fp8 products with a bias, cuBLAS has no fast accumulation


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With the tanh form of GELU, which cuBLAS applies before it writes the product out."""
    if not x.is_cuda:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")
    flat = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True)
    return flat.view(*x.shape[:-1], len(weight))


def scaled_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Both matrices are fp8, and both have one scale or a column of them."""
    if not (x.is_cuda and _is_aligned(weight) and weight.dtype == torch.float8_e4m3fn):
        wide = dtype if x.is_cuda else torch.float32
        x, weight = x.to(wide).mul_(x_scales), weight.to(wide).mul_(scales)
        return F.linear(x, weight, None if bias is None else bias.to(wide)).to(dtype)
    if x_scales.ndim:  # such a product is written only in bf16
        bias = None if bias is None else bias.bfloat16()
        return _scaled(x, x_scales, weight, scales.T, bias, torch.bfloat16).to(dtype)
    scales = scales.float().reshape(())
    if bias is not None and dtype == torch.float32:  # which takes no bias
        return _scaled(x, x_scales, weight, scales, None, dtype).add_(bias)
    return _scaled(x, x_scales, weight, scales, bias, dtype)


def _scaled(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    product = partial(torch._scaled_mm, x, weight.T, x_scales, scales, bias, out_dtype=dtype)
    if len(x) > _FEW_ROWS:
        try:
            return product(use_fast_accum=True)
        except RuntimeError as error:
            if "NOT_SUPPORTED" not in str(error):
                raise
    return product()


def whole_product(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer on two int8 matrices, in fp32."""
    if x.is_cuda and torch.version.cuda and _is_aligned(weight) and len(x) > _FEW_ROWS:
        return torch._int_mm(x, weight.T).float()
    return F.linear(x.float(), weight.float())


def _is_aligned(weight: Tensor) -> bool:
    return not (weight.shape[0] % _ALIGNMENT or weight.shape[1] % _ALIGNMENT)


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
