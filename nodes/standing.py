"""Puts a model's report in a few words, for the panel and for the line on its node."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from warmstart.base.status import IN_BACKGROUND

State = Literal[
    "starting", "compiling", "compiled", "stopped", "cached", "ready", "partial", "uncompiled"
]


class Standing(NamedTuple):
    state: State
    text: str
    reasons: tuple[str, ...] = ()

    @property
    def settled(self) -> bool:
        """Whether the next run will go as the last one did, so that its times still hold."""
        return self.state not in ("starting", "compiling", "compiled", "stopped")


def standing(model: Mapping[str, Any]) -> Standing:
    """`model` is one of the status's `models`."""
    finished, total = model["compiles_finished"], model["compiles_total"]
    if finished < total:
        return Standing("compiling", f"Compiling {finished + 1} of {total}")
    waited = IN_BACKGROUND in model["uncompiled"]
    if model["state"] == "waiting" or (waited and not total):  # a run's first step is under way
        return Standing("starting", "Starting")
    if waited:
        if failed := model["compiles_failed"]:
            reason = f"{failed} of {total} compiles were cancelled or failed"
            return Standing("stopped", "Compiling stopped", (reason,))
        return Standing("compiled", "Compiled. The next run uses it")
    if model["state"] == "compiled":
        if model["from_store"]:
            return Standing("cached", "Loaded from cache")
        return Standing("ready", "Ready")
    reasons = tuple(
        f"{count} of {model['blocks']} blocks: {reason}" if model["blocks"] else reason
        for reason, count in model["uncompiled"].items()
    )
    if model["compiled_blocks"]:
        return Standing("partial", "Partly uncompiled", reasons)
    return Standing("uncompiled", "Uncompiled", reasons)
