"""Finds another node on a MODEL that skips steps or thins attention.

There is no common mark for those, and there are dozens. They are known by the name of their method,
in the options that they set and in the names of the code that they attach.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

_METHODS = re.compile(
    r"(easy|lazy|tea|mag|deep|db|fb|(first[-_]?)?block|step)[-_]?cache|cache[-_]?dit|taylorseer"
    r"|spectrum|lemica|nabla|sparge|(radial|sparse|sol)[-_]?att(n|ention)|block[-_]?sparse",
    re.IGNORECASE,
)
_DEPTH = 6  # of options within options


def other_cache(patcher: Any, model_options: Mapping[str, Any]) -> str | None:
    """The name of its method, as that node spells it."""
    # Some replace the model's `forward` for good, and leave nothing on a later clone.
    model = patcher.model.diffusion_model
    replaced = [it for it in vars(model).values() if callable(it)]
    attached = [model_options, patcher.object_patches, replaced]
    found = (_METHODS.search(name) for name in _names(attached, _DEPTH))
    return next((match[0] for match in found if match), None)


def _names(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, partial):
        yield from _names(value.func, depth)
    elif isinstance(value, dict) and depth:
        # A pack may leave its key behind, with nothing in it, when it is turned off.
        used = {key: it for key, it in value.items() if it is not None and it is not False}
        yield from _names([*used.values()], depth)
        yield from (key for key in used if isinstance(key, str))
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from _names(item, depth - 1)
    elif callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        # ComfyUI names a pack's modules by their whole path, and the user's folders say nothing.
        module = re.split(r"[/\\]", str(getattr(named, "__module__", "")))[-1]
        yield f"{module}.{named.__qualname__}"
