"""What the nodes' schemas share."""

import inspect
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from warmstart.base.options import PRECISIONS, WHEN

CATEGORY = "Warmstart"
_COSMETIC = ("advanced", "search_aliases")


def tolerant(make: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    """`make(...)` without the cosmetic settings that an old ComfyUI lacks, so that a node loads."""
    known = inspect.signature(make).parameters
    return make(*args, **{k: v for k, v in settings.items() if k in known or k not in _COSMETIC})


def when_input() -> Any:
    return tolerant(
        io.Combo.Input,
        "when",
        options=list(WHEN),
        default="auto",
        optional=True,
        advanced=True,
        tooltip=(
            "background samples uncompiled until the code is ready. before_sampling waits, so "
            "that the first image has the same bits as later ones. auto is background, unless "
            "WARMSTART_WHEN says otherwise."
        ),
    )


def precision_input() -> Any:
    return io.Combo.Input(
        "precision",
        options=list(PRECISIONS),
        default="default",
        optional=True,
        tooltip=(
            "default gives the picture that you would get without this node. fp8 is faster and "
            "needs less VRAM, but changes the picture. It needs an RTX 40 series, an H100 or later."
        ),
    )
