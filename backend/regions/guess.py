"""Guesses the call of a block that is likely to come next, so that its code is ready by then."""

import torch

from ..compiler.trace_input import TraceInput
from ..torchutil.arguments import fill
from .request import Request


def with_other_batch(request: Request) -> tuple[Request, TraceInput] | None:
    """A batch of one has code of its own. A change of CFG or of the batch size leads to the other.

    None unless each tensor begins with the batch. The request serves only for its key.
    """
    call = request.call
    batches = {len(x) if x.ndim > 1 and x.is_contiguous() else 0 for x in call.tensors}
    if len(batches) != 1 or 0 in batches:
        return None
    shapes = [(2 if batches == {1} else 1, *x.shape[1:]) for x in call.tensors]
    # A key tells sizes of 1 from larger ones, and no more.
    tiny = [x.new_empty([min(n, 2) for n in s]) for x, s in zip(call.tensors, shapes, strict=True)]
    other = Request(
        request.structure, fill(call.template, tiny, call.ints, call.hidden), request.weights,
        host=request.host, classes=request.classes, flags=request.flags, run=request.run,
    )  # fmt: skip
    source = other.trace_input()
    source.call = source.call.with_tensors([torch.empty(s, device="meta") for s in shapes])
    return other, source
