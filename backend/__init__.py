"""Warmstart's engine: it compiles the structure of a diffusion model, never its weights.

To follow one sampling step, read `runtime.run`, then `runtime.blocks`.
"""

from typing import Any, TypeVar

__version__ = "0.1.0"
_Target = TypeVar("_Target")


def compile(target: _Target, *, when: str = "auto") -> _Target:
    """Speeds up a diffusers pipeline, or one module, in place. Returns it, ready to call.

    With `when="background"` it runs uncompiled until its code is ready. `auto` follows
    `WARMSTART_WHEN`, and otherwise waits for the compile in the first call.
    """
    from .diffusers import attach

    attach.attach(target, when)
    return target


def restore(target: _Target) -> _Target:
    """Undoes `compile`, and gives back the memory that it kept."""
    from .diffusers import attach

    attach.detach(target)
    return target


def snapshot() -> dict[str, Any]:
    """What `compile` has done in this process, with the fields of `GET /warmstart/status`."""
    from .diffusers import process

    return process.engine().snapshot()
