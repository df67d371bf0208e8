"""Follows the Python that runs on this thread line by line, and stops it before it can do harm.

Dynamo has such guards, but it would trace again after each restart. Watching only the globals of
the modules that ran is not enough: it misses closures, class attributes, clocks and counters.
"""

import importlib
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..base.errors import Unsupported
from ..base.packages import LIBRARIES, package_of
from ..host import Host
from ..threads import garbage
from ..torchutil.environment import source_digest
from ..torchutil.modules import COMPILED_CALL
from ..torchutil.values import Sealed
from . import allowed, paths
from .allowed import Use
from .asked import Asked
from .bytecode import Line, lines_of
from .provenance import Provenance
from .reach import Purpose, ReachableState

# Code that runs below these is not the model's doing.
_SIDE_PACKAGES = frozenset({"importlib", "_frozen_importlib", "logging", "warnings"})
_SIDE_FUNCTIONS = frozenset({"__torch_dispatch__", "__del__"})
# Their settings are in every key, but the functions that they call can be replaced.
_LAYERS = ("torch.nn.modules.", "torch.nn.functional", "torch.functional")
_OWN_LAYERS = ("warmstart.ops.channels_last", "warmstart.vae.")
_MODULE_CALLS = "torch.nn.modules.module"


class Recorder:
    """Notes the state that some code reaches.

    It raises `Unsupported` before a line that can reach state which has no guard, and before any
    code from outside `packages` and the host's.
    """

    def __init__(
        self, host: Host, packages: Collection[str] = (), purpose: Purpose = Purpose.CAPTURE
    ) -> None:
        self.refusals: list[str] = []
        self._host, self._packages = host, {*packages, *host.code.packages}
        self._fake, self._code_only = purpose is Purpose.TRACE, purpose is Purpose.REWRITE
        self._reach = ReachableState(host, purpose)
        self._sources: dict[str, str] = {}
        self._named: set[str] = set()  # packages that the code asks for by name
        self._unfollowed: set[str] = set()  # modules that have run, and need no look
        self._assigned: set[str] = set()
        self._asked = Asked()
        self._followed: set[tuple[int, types.CodeType, int | None]] = set()
        self._base: types.FrameType | None = None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._base = sys._getframe()
        try:
            with self._noting_refusals():
                self._reach.hold((args, kwargs))
            with _tracing(self._on_call):
                result = function(*args, **kwargs)
        except Exception:
            if not self.refusals:
                raise
        finally:
            self._base = None
            for path in self._reach.undo.roll_back(self._assigned):
                self.refusals.append(_changes(path))
            if not self._code_only:  # which alone may be called again, and holds no model
                self._reach.close()
        if self.refusals:
            raise Unsupported(self.refusals[0])
        return result

    def provenance(self) -> Provenance:
        reach, sources = self._reach, dict(sorted(self._sources.items()))
        starts = {path.rpartition(":")[0] for path in reach.reads}
        roots = {name: root for name, root in reach.roots.items() if name in starts}
        asked = self._asked.names | (reach.names & {paths.EVERY})
        return Provenance.as_of_now(sources, reach.reads, reach.names, roots, asked)

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        """The code may swallow the exception."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else None
            self.refusals.append(reason or f"its state could not be read ({type(error).__name__})")
            raise Unsupported(self.refusals[-1]) from error

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        # A trace makes most of a million calls inside torch, so those must leave here at once.
        if (module := frame.f_globals.get("__name__") or "builtins") in self._unfollowed:
            return None
        package, code = package_of(module), frame.f_code
        if self._fake and (module, code.co_name) == COMPILED_CALL:  # no memory for its kernels
            with self._noting_refusals():
                raise Unsupported("it calls a function that went through torch.compile")
        is_layer = module.startswith((*_LAYERS, *_OWN_LAYERS)) and module != _MODULE_CALLS
        if not is_layer and (package in LIBRARIES or package.startswith("namedtuple_")):
            if module != COMPILED_CALL[0]:
                self._unfollowed.add(module)
            return None
        if (is_adapter := self._host.code.is_adapter(module)) and not self._fake:
            self._unfollowed.add(module)
            return None
        if self._is_aside(frame):
            return None
        with self._noting_refusals():
            is_followed = not (is_adapter or is_layer) and self._admit(frame, module)
            if self._fake and not is_followed:
                self._asked.by_function(frame, is_hosts=not is_layer)
            if is_adapter or not (is_followed or is_layer):
                return None
            has_self = code.co_argcount and not self._code_only
            owner: Any = frame.f_locals.get(code.co_varnames[0]) if has_self else None
            if issubclass(type(owner), nn.Module):
                self._reach.hold_module(owner)
            if not is_layer:
                self._reach.run(code)
            if is_layer or self._code_only:  # every branch, since other sizes may take another
                for number in lines_of(code):
                    self._follow(frame, number, trusted=is_layer)
                return None
        return self._on_line

    def _admit(self, frame: types.FrameType, module: str) -> bool:
        """Whether the function is one to follow."""
        function = frame.f_code.co_name
        if self._fake and self._host.code.cannot_be_traced(module):
            raise Unsupported(f"it launches a kernel that no trace can see ({module}.{function})")
        plumbing = self._host.code.is_plumbing(module, function)
        if not plumbing and package_of(module) not in self._packages:
            if package_of(module) in self._named:
                return False
            file = Path(frame.f_code.co_filename).name
            raise Unsupported(f"other code was patched in ({function} in {file})")
        if module not in self._sources:
            self._sources[module] = source_digest(frame.f_globals.get("__file__"))
        return not plumbing

    def _is_aside(self, start: types.FrameType) -> bool:
        """Whether it runs for an import, a log, a finaliser or the like, and not for the model."""
        frame: types.FrameType | None = start
        while frame is not None and frame is not self._base:
            module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
            if package_of(module) in _SIDE_PACKAGES or function in _SIDE_FUNCTIONS:
                return True
            below = self._code_only and frame is not start
            if below and (
                package_of(module) in self._named or self._host.code.is_plumbing(module, function)
            ):
                return True
            frame = frame.f_back
        return False

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        with self._noting_refusals():
            if event == "line" and (line := lines_of(frame.f_code).get(frame.f_lineno)):
                self._follow(frame, frame.f_lineno, trusted=False)
                self._look_at_locals(frame, line)
                if self._fake:
                    self._asked.by_line(frame, line)
            elif event == "return" and issubclass(type(arg), Sealed) and (caller := frame.f_back):
                line = lines_of(caller.f_code).get(caller.f_lineno)
                if caller.f_trace is not None and line is not None and line.compared is not None:
                    Sealed.refuse(arg)
        return self._on_line

    def _follow(self, frame: types.FrameType, number: int | None, *, trusted: bool) -> None:
        """Notes what one line can reach. Of `trusted` code, only the functions that it calls."""
        if (place := (id(frame.f_globals), frame.f_code, number)) in self._followed:
            return
        self._followed.add(place)
        line, name = lines_of(frame.f_code)[number], frame.f_globals.get("__name__")
        if getattr(module := sys.modules.get(name or ""), "__dict__", 0) is not frame.f_globals:
            raise Unsupported(f"the globals of {name} cannot be watched")
        reads: list[tuple[Any, tuple[str, ...]]] = [(module, chain) for chain in line.globals]
        if self._code_only:
            self._note_packages(frame, line)
        if trusted or self._code_only:
            self._reach.use(line.attributes)
        else:
            if line.assigned:
                raise Unsupported(_changes(f"{name}:{'.'.join(line.assigned[0])}"))
            self._assigned |= line.stored
            self._use(line.attributes, reflects=line.reflects)
            reads += [(_imported(source, frame), chain) for source, chain in line.imports]
        for start, chain in reads:
            self._reach.read(start, chain, trusted=trusted)

    def _note_packages(self, frame: types.FrameType, line: Line) -> None:
        """The host's own choice of a library, such as one for attention, is no patch."""
        for chain in line.globals:
            if isinstance(root := frame.f_globals.get(chain[0]), types.ModuleType):
                self._named |= {package_of(root.__name__)} - self._packages - LIBRARIES

    def _use(self, attributes: Collection[str], *, reflects: bool = False) -> None:
        uses = {allowed.use_of_attribute(name): name for name in attributes}
        if Use.REFUSED in uses:
            raise Unsupported(f"the code reads {uses[Use.REFUSED]}, which leads to any state")
        reflects = reflects or Use.REFLECTS in uses
        self._reach.use([*attributes, paths.EVERY] if reflects else attributes)

    def _look_at_locals(self, frame: types.FrameType, line: Line) -> None:
        if line.name_holders:
            names = [frame.f_locals.get(holder) for holder in line.name_holders]
            known = [name for name in names if type(name) is str]
            self._use(known, reflects=len(known) < len(names))
        if line.compared is not None:  # no stand-in can answer that as the value would
            for name in line.compared & frame.f_locals.keys():
                for seal in _seals_in(frame.f_locals[name], line.compared):
                    Sealed.refuse(seal)

    def has_written(self) -> bool:
        """Whether anything that the code has reached so far has been written to, by anybody."""
        return self._reach.undo.is_needed(self._assigned)

    def forget_writes(self) -> None:
        """They were other code's, and so must not be taken back."""
        self._reach.undo.forget()


def _seals_in(value: Any, names: Collection[str], depth: int = 4) -> Iterator[Sealed]:
    if issubclass(type(value), Sealed):
        yield value
    elif depth and not isinstance(value, type | types.ModuleType):
        own = getattr(value, "__dict__", {})
        named = [own[name] for name in names if name in own]
        if isinstance(value, nn.Module):
            named += [child for name, child in value.named_children() if name in names]
        inside = value.values() if isinstance(value, dict) else ()
        for part in (*named, *inside, *(value if isinstance(value, tuple | list) else ())):
            yield from _seals_in(part, names, depth - 1)


def _imported(name: str, frame: types.FrameType) -> types.ModuleType:
    try:
        return importlib.import_module(name, frame.f_globals.get("__package__"))
    except ImportError:
        raise Unsupported(f"the code looks for the module {name}, which may yet appear") from None


def _changes(path: str) -> str:
    return f"the code changes the global {paths.in_words(path)}"


@contextmanager
def _tracing(tracer: Callable[..., Any]) -> Iterator[None]:
    # A collection could run any finaliser, which would look like part of the model.
    with garbage.paused():
        previous = sys.gettrace()
        sys.settrace(tracer)
        try:
            yield
        finally:
            sys.settrace(previous)
