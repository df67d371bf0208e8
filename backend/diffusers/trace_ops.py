"""Forms of diffusers' functions that a trace can follow, and that fuse."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..base.packages import package_of
from ..base.swaps import swapped
from ..compiler.size_guards import meaning
from ..ops.fused import ROPE
from . import attention

_EMBEDDINGS = "diffusers.models.embeddings"


def tracing() -> AbstractContextManager[None]:
    """Each model's module has its own name for them. One that other code replaced is left alone."""
    forms: dict[tuple[str, str], Callable[[Any], Callable[..., Any]]] = {
        (attention.DISPATCH, "dispatch_attention_fn"): lambda _: attention.traced_dispatch,
        (_EMBEDDINGS, "apply_rotary_emb"): lambda own: functools.partial(_rotate, own),
    }
    tables = [vars(m) for name, m in sys.modules.copy().items() if package_of(name) == "diffusers"]
    return swapped(
        (table, name, form(table[name]))
        for (home, name), form in forms.items()
        for table in tables
        if getattr(table.get(name), "__globals__", {}).get("__name__") == home
    )


def _rotate(
    own: Callable[..., Tensor],
    x: Tensor,
    freqs_cis: Any,
    use_real: bool = True,
    use_real_unbind_dim: int = -1,
    sequence_dim: int = 2,
) -> Tensor:
    """Neighbouring channels, by a cosine and a sine for each token and channel."""
    if use_real and (use_real_unbind_dim, sequence_dim, x.ndim) == (-1, 1, 4):
        cos, sin = freqs_cis
        fits = cos.ndim == 2 and cos.shape == sin.shape == x.shape[1::2]
        if fits and cos.device == x.device and isinstance(meaning(x.shape[2]), int):
            pairs = int(x.shape[3]) // 2
            cos, sin = (part.float().unflatten(1, (pairs, 2)) for part in (cos, sin))
            entries = torch.stack([cos[..., 0], -sin[..., 0], sin[..., 1], cos[..., 1]], 2)
            rotated: Tensor = ROPE([x], [], 0.0, entries.view(1, -1, 1, pairs, 2, 2), False)
            return rotated
    return own(x, freqs_cis, use_real, use_real_unbind_dim, sequence_dim)
