"""Warmstart's engine: it compiles the structure of a diffusion model, never its weights.

To follow one sampling step, read `runtime.run`, then `runtime.blocks`.
"""

import logging
from typing import Any, TypeVar

__version__ = "0.1.0"
_Target = TypeVar("_Target")


def compile(
    target: _Target,
    *,
    when: str = "auto",
    precision: str = "default",
    approximate: str | None = None,
) -> _Target:
    """Speeds up a diffusers pipeline, or one module, in place. Returns it, ready to call.

    With `when="background"` it runs uncompiled until its code is ready. `auto` follows
    `WARMSTART_WHEN`, and otherwise waits for the compile in the first call. A `precision` of
    `fp8` or `int8` multiplies the large linear layers in 8 bits, which changes the picture.
    So does `approximate`: at `light`, `medium` or `strong`, a pipeline forecasts some of its steps.
    """
    if problem := _torch_problem():
        message = "Warmstart: the %s runs uncompiled: %s."
        logging.getLogger("warmstart").warning(message, type(target).__name__, problem)
        return target
    from .diffusers import attach

    attach.attach(target, when, precision, approximate)
    return target


def restore(target: _Target) -> _Target:
    """Undoes `compile`, and gives back the memory that it kept."""
    if not _torch_problem():
        from .diffusers import attach

        attach.detach(target)
    return target


def snapshot() -> dict[str, Any]:
    """What `compile` has done in this process, with the fields of `GET /warmstart/status`."""
    if problem := _torch_problem():
        messages = [f"models run uncompiled: {problem}."]
        return {"version": __version__, "models": [], "counters": {}, "messages": messages}
    from .diffusers import process

    return process.engine().snapshot()


def _torch_problem() -> str | None:
    """It is asked first, since the engine cannot even be imported on some versions of torch."""
    from .torchutil import toolchain

    return toolchain.torch_problem()
