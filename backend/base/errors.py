"""The one way in which a part of the engine says "run this the slower way"."""

import traceback
from contextlib import suppress


class Unsupported(Exception):
    """A fast path does not apply. The message is a reason that a user can read."""


class NoCode(Unsupported):
    """There is no compiled code, though nothing is wrong with the block itself."""

    def __init__(self, reason: str, *, for_now: bool = False) -> None:
        super().__init__(reason)
        self.for_now = for_now


class CacheMiss(RuntimeError):
    """The one failure that stops a job, because the user asked for that."""

    def __init__(self, reason: str) -> None:
        advice = "Run it once through Compile Model, or import a bundle that fits"
        super().__init__(f"Warmstart: {reason}. {advice}.")


class Damaged(Unsupported):
    """A stored entry is not what was written, and never will be again."""


class ThreadBusy(Unsupported):
    """Another thread is in the way of a capture. A later run may find it out of the way."""


class OutOfRoom(Unsupported):
    """A fast path ran out of memory and left its inputs as they were. Eager may need less."""


class recovering_from_memory:
    """Wraps work that can be done again. Every block does, and a generator takes twice as long."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_ours = isinstance(error, Unsupported)
        if isinstance(error, Exception) and not is_ours and is_out_of_memory(error):
            drop_frames(error)
            raise OutOfRoom("the faster way ran out of memory") from error


def drop_frames(error: BaseException | None) -> None:
    """Its traceback holds the tensors of the failed attempt."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018  (a tracer's copy of them goes when it is read again)
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    # cuBLAS, cuDNN and the driver each report a failed allocation in words of their own.
    words = ("out of memory", "alloc_failed", "allocation_failed", "can't allocate memory")
    kinds = {kind.__name__ for kind in type(error).__mro__}  # by name, so as not to import torch
    named = not kinds.isdisjoint(("OutOfMemoryError", "MemoryError"))
    return named or any(word in str(error).lower() for word in words)


def summary(error: BaseException) -> str:
    """The cause of `error`, short enough for one log line."""
    if isinstance(error, Unsupported):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory"
    first_line = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line.strip()}"[:240]
