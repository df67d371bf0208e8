"""Keeps what the engine allocates out of a host's recording of a step's allocations.

Such a host serves each later step from the same places. So what is allocated during a block must
be freed during it. The model's own code and compiled code keep to that, and run recorded. What
supplies their weights steps `aside`, and what happens only once `end`s the recording.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

_Value = TypeVar("_Value")


class Allocations:
    def model_call(self) -> AbstractContextManager[None]:
        """Around all else. It nests, and the outermost begins before the host's recording does.

        Raises `Unsupported` if the host can neither be stopped from recording nor be worked with.
        """
        return nullcontext()

    def aside(self) -> AbstractContextManager[None]:
        """What is allocated inside may last. It must not free what was recorded, or call `end`."""
        return nullcontext()

    def set_up_aside(
        self, manager: AbstractContextManager[_Value]
    ) -> AbstractContextManager[_Value]:
        """`manager` begins and ends `aside`. What runs between the two is recorded."""
        return manager

    def after_block(self) -> None:
        """Before anything is freed. It ends a recording if an allocation has outlived its block."""

    def end(self) -> None:
        """Nothing more is recorded in this call of the model. Tensors that were stay valid."""
