"""Which Python belongs to the model, how to trace it, and where other people's patches come in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..ops.callouts import Exchange
from ..torchutil.arguments import Arguments


class Code:
    #: Packages whose code belongs to the model. Any other code in a block is somebody's patch.
    packages: frozenset[str] = frozenset()
    #: Changes when the host's stand-ins or decompositions do. It is part of every key.
    version = ""

    def cannot_be_traced(self, module_name: str) -> bool:
        """Whether a module's functions launch kernels behind torch's back."""
        return False

    def is_plumbing(self, module_name: str, function: str) -> bool:
        """Whether a function's globals cannot change a result, and so need no guard."""
        return module_name.partition(".")[0] == "einops"

    def is_adapter(self, module_name: str) -> bool:
        """Whether a module is part of this host object, and so covered by `version`."""
        return False

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Plain PyTorch for the host's opaque operators, so that they fuse."""
        return {}

    def tracing(self) -> AbstractContextManager[None]:
        """Meanwhile the host's functions that cannot be traced give way to equal ones that can."""
        return nullcontext()

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        """A block's arguments as a region takes them.

        Each patch becomes a callout of `exchange`, or else this raises `Unsupported`.
        """
        return arguments

    def step_arguments(self, arguments: Arguments) -> Arguments:
        """A step's arguments as a replay takes them. Raises `Unsupported` if it is patched."""
        return arguments

    def shows_activations(self, arguments: Arguments) -> bool:
        """Whether this step hands feature maps to other code, which may expect the usual layout."""
        return False
