"""Shows whether ComfyUI's load of a dynamic model does anything that our shorter way left out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from warmstart.base.override import Override
from warmstart.torchutil.values import SCALARS

from ..comfyui.compat import Differs

SIGNATURE = "_v_signature"
_DEPTH = 3
_READING = ("loaded_size",)  # calls on the pages that change nothing


class Effects:
    """What a load leaves behind, and which calls it makes on the model's pages."""

    def __init__(self, patcher: Any) -> None:
        self._patcher = patcher
        self._calls: set[str] = set()
        self._state: dict[tuple[str, str], object] = {}

    @contextmanager
    def recorded(self) -> Iterator[None]:
        with ExitStack() as stack:
            for vbar in self._patcher.model.dynamic_vbars.values():
                for name, member in vars(type(vbar)).items():
                    if callable(member) and not name.startswith("_") and name not in _READING:
                        stack.enter_context(Override(vbar, name, self._noting(name)))
            yield
        self._state = {
            (path, name): _outline(value, _DEPTH)
            for path, owner in [
                ("its patcher", self._patcher),
                *self._patcher.model.named_modules(),
            ]
            for name, value in vars(owner).items()
            if name != SIGNATURE and "_log_" not in name
        }

    def require_all_of(self, full: "Effects") -> None:
        if calls := full._calls - self._calls:
            raise Differs(f"a load also calls {min(calls)}")
        for place in sorted(self._state.keys() | full._state.keys()):
            if self._state.get(place) != full._state.get(place):
                raise Differs(f"a load also sets {place[1]} of {place[0] or 'the model'}")

    def _noting(self, name: str) -> Callable[..., Any]:
        def call(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            self._calls.add(name)
            return method(*args, **kwargs)

        return call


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
