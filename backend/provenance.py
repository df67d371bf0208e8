"""Records which code a trace ran and which globals it read, and checks that they still stand."""

import dis
import functools
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import garbage, swaps
from .checksum import digest
from .compiler.modules import starts_compiling
from .errors import Unsupported
from .host import Host
from .values import (
    LIBRARIES,
    SCALARS,
    cell_value,
    describe,
    is_described_by_type,
    package_of,
    shows_attributes,
)
from .watch import Watch, containers_in

Chain = tuple[str, ...]
_MISSING = "<missing>"
_CONSTANT = (types.ModuleType, type, types.BuiltinFunctionType)
# Code that runs below these is not the model's doing.
_SIDE_PACKAGES = frozenset({"importlib", "_frozen_importlib", "logging", "warnings"})
_SIDE_FUNCTIONS = frozenset({"__torch_dispatch__", "__del__"})


class Provenance:
    """`sources` has a digest for each module, `reads` a value for each "module:name.attribute"."""

    def __init__(self, sources: dict[str, str], reads: dict[str, str]) -> None:
        self.sources, self.reads = sources, reads
        self._chains = [(name, *_parse(name)) for name in reads]
        self._confirmed: dict[str, list[object]] = {}
        # The usual global is a constant or a plain function, and one pass checks all of those.
        self._simple: list[tuple[Any, Any, object]] = []
        self._others = self._chains

    def changed_source(self) -> str | None:
        for name, expected in self.sources.items():
            try:
                module = importlib.import_module(name)
            except ImportError:
                return f"{name} is gone"
            if _file_digest(getattr(module, "__file__", None)) != expected:
                return f"the source of {name} changed"
        return None

    def changed_global(self) -> str | None:
        try:
            intact = all([get(module) is value for get, module, value in self._simple])  # noqa: C419
        except AttributeError:
            intact = False
        if self._simple and intact:
            return self._first_change(self._others)
        self._simple, self._others = [], []
        if (change := self._first_change(self._chains)) is None:
            for name, module, chain in self._chains:
                if len(makeup := self._confirmed[name]) == 1 and makeup[0] is not _MISSING:
                    getter = operator.attrgetter(".".join(chain))
                    self._simple.append((getter, sys.modules.get(module), makeup[0]))
                else:
                    self._others.append((name, module, chain))
        return change

    def _first_change(self, chains: list[tuple[str, str, Chain]]) -> str | None:
        for name, module, chain in chains:
            value = _resolve(module, chain)
            makeup, known = _makeup(value), self._confirmed.get(name)
            if (
                makeup
                and known
                and len(makeup) == len(known)
                and all(map(operator.is_, makeup, known))
            ):
                continue
            now = describe(value)
            if now != self.reads[name]:
                return f"{name} was {self.reads[name][:80]} and is {now[:80]}"
            self._confirmed[name] = makeup
        return None

    @classmethod
    def union(cls, parts: Collection["Provenance"]) -> "Provenance":
        sources = {name: value for part in parts for name, value in part.sources.items()}
        return cls(sources, {name: value for part in parts for name, value in part.reads.items()})


def _parse(name: str) -> tuple[str, Chain]:
    module, _, chain = name.rpartition(":")
    return module, tuple(chain.split("."))


def _resolve(module: str, chain: Chain) -> object:
    value: object = sys.modules.get(module)
    for name in chain:
        value = swaps.original(getattr(value, name, _MISSING))
    return value


def _makeup(value: object, depth: int = 0) -> list[object]:
    """Objects whose identities fix the description of `value`. Empty if there are none."""
    if type(value) in SCALARS or isinstance(value, _CONSTANT):
        return [value]
    if depth > 3:
        return []
    if isinstance(value, list | tuple):
        items = [_makeup(item, depth + 1) for item in value]
        return [value, len(items), *itertools.chain.from_iterable(items)] if all(items) else []
    if not isinstance(value, types.FunctionType):
        return [value] if is_described_by_type(value) else []
    if not value.__closure__ or package_of(value.__globals__.get("__name__")) in LIBRARIES:
        return [value]
    cells = [_makeup(cell_value(cell), depth + 1) for cell in value.__closure__]
    return [value, *(part for cell in cells for part in cell)] if all(cells) else []


@functools.cache
def _file_digest(path: str | None) -> str:
    try:
        return digest(Path(path or "").read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return "no source"


class Recorder:
    """Follows the Python that runs on this thread, and stops it before it can do harm.

    Code from outside `packages` and assignments to globals raise `Unsupported` before they run.
    """

    def __init__(self, host: Host, packages: Collection[str], *, fake: bool = False) -> None:
        """With `fake`, the tensors have no memory, so no kernel may be launched on them."""
        self.refusals: list[str] = []
        self._host, self._fake = host, fake
        self._packages = {*packages, *host.packages}
        self._sources: dict[str, str] = {}
        self._reads: dict[str, _Checkpoint] = {}
        self._base: types.FrameType | None = None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._base = sys._getframe()
        try:
            with _tracing(self._on_call):
                result = function(*args, **kwargs)
        finally:
            self._base = None
            for name, checkpoint in self._reads.items():
                if checkpoint.roll_back():
                    self.refusals.append(f"the code changes the global {name}")
        if self.refusals:
            raise Unsupported(self.refusals[0])
        return result

    def provenance(self) -> Provenance:
        """Call it after the trace, during which torch swaps some functions for its own."""
        reads = {name: describe(_resolve(*_parse(name))) for name in sorted(self._reads)}
        return Provenance(dict(sorted(self._sources.items())), reads)

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        module = frame.f_globals.get("__name__") or "builtins"
        package = module.partition(".")[0]
        if self._fake and starts_compiling(frame):  # its kernels would run on no memory
            self._refuse("it calls a function that went through torch.compile")
        if package in LIBRARIES or package.startswith("namedtuple_"):  # a generated constructor
            return None
        if self._host.is_adapter(module) or self._is_aside(frame):
            return None
        function = frame.f_code.co_name
        if self._fake and self._host.cannot_be_traced(module):
            self._refuse(f"it launches a kernel that no trace can see ({module}.{function})")
        plumbing = self._host.is_plumbing(module, function)
        if not plumbing and package not in self._packages:
            file = Path(frame.f_code.co_filename).name
            self._refuse(f"other code was patched in ({function} in {file})")
        if module not in self._sources:
            self._sources[module] = _file_digest(frame.f_globals.get("__file__"))
        return None if plumbing else self._on_line

    def _is_aside(self, start: types.FrameType) -> bool:
        frame: types.FrameType | None = start
        while frame is not None and frame is not self._base:
            package = package_of(frame.f_globals.get("__name__"))
            if package in _SIDE_PACKAGES or frame.f_code.co_name in _SIDE_FUNCTIONS:
                return True
            frame = frame.f_back
        return False

    def _on_line(self, frame: types.FrameType, event: str, arg: object) -> Any:
        if event == "line":
            for writes, chain in _globals_by_line(frame.f_code).get(frame.f_lineno, ()):
                module = frame.f_globals["__name__"]
                if writes:
                    self._refuse(f"the code changes the global {module}:{chain[0]}")
                if chain[0] in frame.f_globals:
                    self._note_read(module, frame.f_globals, chain)
        return self._on_line

    def _note_read(self, module: str, scope: dict[str, Any], chain: Chain) -> None:
        if getattr(sys.modules.get(module), "__dict__", None) is not scope:
            self._refuse(f"the globals of {module} cannot be watched")
        value, length = scope[chain[0]], 1
        while length < len(chain) and hasattr(value, "__dict__") and hasattr(value, chain[length]):
            value, length = getattr(value, chain[length]), length + 1
        name = f"{module}:{'.'.join(chain[:length])}"
        if name not in self._reads:
            self._reads[name] = _Checkpoint(value)

    def _refuse(self, reason: str) -> None:
        self.refusals.append(reason)
        raise Unsupported(reason)


class _Checkpoint:
    """What a global held when it was first read. A cache must not keep a trace's fake tensors."""

    def __init__(self, value: Any) -> None:
        self._memo = value if hasattr(value, "cache_info") else None
        self._misses = value.cache_info().misses if self._memo else 0
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        if not isinstance(owner, _CONSTANT) and shows_attributes(owner):
            owner = getattr(owner, "__dict__", owner)
        self._saved = [(container, container.copy()) for container in containers_in(owner)]
        self._watch = Watch(container for container, _ in self._saved)

    def roll_back(self) -> bool:
        """Undo what the trace stored. True if the code relies on having stored it."""
        if self._memo and self._memo.cache_info().misses != self._misses:
            self._memo.cache_clear()
        if not self._watch.changed():
            return False
        for container, content in self._saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        return True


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


@functools.lru_cache(maxsize=1024)
def _globals_by_line(code: types.CodeType) -> dict[int | None, list[tuple[bool, Chain]]]:
    """For each line, the dotted global names that it reads (False) or assigns (True)."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    found: dict[int | None, list[tuple[bool, Chain]]] = {}
    chain: list[str] = []
    line = None
    for instruction in dis.get_instructions(code):
        op = instruction.opname
        if op == "EXTENDED_ARG":
            continue
        if chain and op in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
            continue
        if chain:
            writes = op in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL")
            found.setdefault(line, []).append((writes, tuple(chain)))
        line = lines.get(instruction.offset)
        chain = [instruction.argval] if op == "LOAD_GLOBAL" else []
        if op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.setdefault(line, []).append((True, (instruction.argval,)))
    return found
