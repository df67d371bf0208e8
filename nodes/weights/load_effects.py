"""Shows whether ComfyUI's load of a dynamic model does anything that our shorter way left out."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from warmstart.base.override import Override
from warmstart.torchutil.values import SCALARS

from ..comfyui.compat import Differs

SIGNATURE = "_v_signature"
_DEPTH = 3
_READING = ("loaded_size",)  # calls on the pages that change nothing


def require_same_effects(
    patcher: Any, short: Callable[[], object], full: Callable[[], object], *, dirty: bool
) -> None:
    """Runs both loads. The slots are left as the short one marked them, unless they differ."""
    our_calls, our_state = _effects_of(short, patcher)
    tables = [vars(m) for m in patcher.model.modules() if SIGNATURE in vars(m)]
    signatures = [(table, table[SIGNATURE]) for table in tables]
    calls, state = _effects_of(full, patcher)
    if missing := calls - our_calls:
        raise Differs(f"a load also calls {min(missing)}")
    for place in sorted(our_state.keys() | state.keys()):
        if our_state.get(place) != state.get(place):
            raise Differs(f"a load also sets {place[1]} of {place[0] or 'the model'}")
    if any(table[SIGNATURE] is not (None if dirty else ours) for table, ours in signatures):
        raise Differs("a load marks its slots in another way")
    for table, ours in signatures:
        table[SIGNATURE] = ours


def _effects_of(
    load: Callable[[], object], patcher: Any
) -> tuple[set[str], dict[tuple[str, str], object]]:
    """The calls that a load makes on the model's pages, and the attributes that it leaves."""
    calls: set[str] = set()

    def note(name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        calls.add(name)
        return method(*args, **kwargs)

    with ExitStack() as stack:
        for vbar in patcher.model.dynamic_vbars.values():
            for name, member in vars(type(vbar)).items():
                if callable(member) and not name.startswith("_") and name not in _READING:
                    stack.enter_context(Override(vbar, name, partial(note, name)))
        load()
    return calls, {
        (path, name): _outline(value, _DEPTH)
        for path, owner in [("its patcher", patcher), *patcher.model.named_modules()]
        for name, value in vars(owner).items()
        if name != SIGNATURE and "_log_" not in name
    }


def _outline(value: Any, depth: int) -> object:
    """Equal for a value and for one that a load makes anew with the same meaning."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype, value.device
    if depth == 0 or isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, dict):
        return {key: _outline(item, depth - 1) for key, item in list(value.items())}
    if isinstance(value, list | tuple):
        return [_outline(item, depth - 1) for item in value]
    own = getattr(value, "__dict__", {}).items()
    return type(value).__name__, {name: item for name, item in own if type(item) in SCALARS}
