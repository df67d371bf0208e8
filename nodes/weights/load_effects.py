"""Shows whether ComfyUI's load of a dynamic model does anything that our shorter way left out."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from warmstart.base.override import Override
from warmstart.threads import garbage
from warmstart.torchutil.values import SCALARS

from ..comfyui.compat import Differs

SIGNATURE = "_v_signature"
_DEPTH = 3
_TABLES = dict, OrderedDict, set
_READING = ("loaded_size",)  # calls on the pages that change nothing

_Seen = dict[int, object]  # outlines, by the id of their value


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
    for path in sorted(our_state.keys() | state.keys()):
        before, after = our_state.get(path, {}), state.get(path, {})
        names = () if before == after else before.keys() | after.keys()
        if changed := [name for name in names if before.get(name) != after.get(name)]:
            raise Differs(f"a load also sets {min(changed)} of {path or 'the model'}")
    if any(table[SIGNATURE] is not (None if dirty else ours) for table, ours in signatures):
        raise Differs("a load marks its slots in another way")
    for table, ours in signatures:
        table[SIGNATURE] = ours


def _effects_of(
    load: Callable[[], object], patcher: Any
) -> tuple[set[str], dict[str, dict[str, object]]]:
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
    owners = [("its patcher", patcher), *patcher.model.named_modules()]
    seen: _Seen = {}
    with garbage.paused():  # so many new objects would bring on a full collection
        return calls, {path: _attributes_of(owner, seen) for path, owner in owners}


def _attributes_of(owner: object, seen: _Seen) -> dict[str, object]:
    """Most are scalars or empty tables of hooks, and a model has tens of thousands."""
    return {
        name: value if type(value) in SCALARS else _shared_outline(value, seen)
        for name, value in vars(owner).items()
        if name != SIGNATURE and "_log_" not in name and not (type(value) in _TABLES and not value)
    }


def _shared_outline(value: object, seen: _Seen) -> object:
    """Every layer refers to one table, which lists every layer's pinned RAM."""
    if id(value) not in seen:
        seen[id(value)] = _outline(value, _DEPTH)
    return seen[id(value)]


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
