"""The one place where a step or a block falls back to eager.

Whatever finds that a fast way does not apply raises `Unsupported`, with a reason for the user, and
leaves the inputs as they were.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..base.errors import Unsupported
from ..torchutil import modules, toolchain


def or_eager(
    fast: Callable[[], Any], note: Callable[[Unsupported], None], eager: Callable[[], Any]
) -> Any:
    try:
        return fast()
    except Unsupported as error:
        note(error)
    return eager()  # out here, since the error's frames hold the tensors of the attempt


def rules_everything_out(device: torch.device) -> str | None:
    """Why nothing of ours may run on this thread now, if so."""
    if torch.is_grad_enabled():
        return "gradients are being recorded"
    if reason := toolchain.missing_backend(device):
        return reason
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "the host is capturing a graph of its own"  # which any wait of ours would void
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if modules.has_global_hooks():
        return "a forward hook is registered for all modules"
    if mode := modules.foreign_mode():
        return f"other code intercepts torch's functions ({mode})"
    return None
