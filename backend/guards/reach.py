"""Follows every value that some code can get hold of, to guard it or to refuse the code.

Python does not show what an expression evaluates to. So an object that the code holds is taken to
be asked for each attribute name that the code uses anywhere.

Guarded, to any depth, are globals, built-ins, imports, containers, closures, defaults and the
attributes of modules, classes and objects written in Python. Library code must be in `allowed`.
Anything else is refused, such as a `ContextVar`, a cache, an iterator, a clock or a global tensor.
"""

import builtins
import functools
import inspect
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported
from ..base.packages import LIBRARIES, package_of
from ..host import Host
from ..torchutil import modules
from ..torchutil.values import Sealed, SealedFunction, is_bound_builtin, is_made_of_parts, is_plain
from . import allowed, paths
from .allowed import Use
from .paths import EVERY, MISSING, PARTS, PRESENT, join
from .undo import Undo

_MOST_VALUES = 20_000
# How torch comes to a module's own code.
_ALWAYS_IN_USE = ("forward", "_call_impl")
_LEAVES = Tensor, torch.SymInt, nn.Module, Sealed
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType


class Purpose(Enum):
    """What the recorded code is about to be replaced by."""

    #: Compiled code. It runs on a twin with fake tensors, where all that no key holds is sealed.
    TRACE = auto()
    #: A CUDA graph. It runs on the model itself, whose settings need guards too.
    CAPTURE = auto()
    #: A rewrite of known code. All that counts is that the code's functions are not replaced.
    REWRITE = auto()


class _Open(NamedTuple):
    """An object whose attributes the code can ask for."""

    owner: object
    reached: Callable[[str], None]  # with each attribute's name, once
    done: set[str]


class _Attributes:
    """Some of a module's attributes, without the module."""

    def __init__(self, table: Mapping[str, object]) -> None:
        vars(self).update(table)


class ReachableState:
    """A value's path is None where the block's key already stands for the value."""

    def __init__(self, host: Host, purpose: Purpose) -> None:
        self.reads: set[str] = set()  # the paths to guard
        self.names: set[str] = set(_ALWAYS_IN_USE)  # of the attributes that the code uses
        self.roots: dict[str, object] = {}  # the model's own objects, at which some paths begin
        self.undo = Undo()
        self._host, self._purpose, self._code_only = host, purpose, purpose is Purpose.REWRITE
        self._seen: dict[tuple[int, bool], object] = {}
        self._open: list[_Open] = []
        #: By a name that the code has not used yet, the open objects that have such an attribute.
        self._having: defaultdict[str, list[_Open]] = defaultdict(list)
        #: What a function holds matters only once it runs.
        self._waiting: defaultdict[types.CodeType, list[tuple[Any, str | None]]] = defaultdict(list)
        self._running: set[types.CodeType] = set()
        # A step makes twins that hold tensors, and those must go as soon as it drops them.
        self._opened_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._keyed: set[int] = set()  # ids of their classes
        for kind in (Tensor, nn.Module):
            self._open_path(kind, paths.path_of(kind) or "", follow=False)

    def read(self, module: types.ModuleType, chain: Iterable[str], *, trusted: bool) -> None:
        """A dotted name. For `trusted` code, only a function at its end counts."""
        path, owner, value = f"{module.__name__}:", None, module
        for name in chain:
            holder = paths.home_of_global(module, name) if owner is None else value
            if allowed.is_log_call(holder, name):
                return
            is_lazy = trusted and name not in getattr(holder, "__dict__", ())  # and slow to ask
            if is_lazy or not _leads_on(holder, name):
                break
            path, owner, value = join(path, name), holder, paths.take(holder, name)
        if not (trusted or self._code_only):
            self.reads.add(path)
            self._visit_member(owner, value, path)
        elif _may_compute(value, module, trusted=trusted):
            self.reads.add(path)
            if isinstance(value, type) and not trusted:
                self._visit(value, path)

    def use(self, names: Iterable[str]) -> None:
        """The code uses attributes of these names, of whatever object."""
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            if name == EVERY:
                for opened in self._open.copy():
                    self._ask_all(opened)
            for opened in self._having.pop(name, ()):
                if paths.is_in_use(opened.owner, name, self.names):
                    self._ask(opened, name)

    def run(self, code: types.CodeType) -> None:
        """A function with this code begins to run."""
        self.use([code.co_name])
        self._running.add(code)
        for function, path in self._waiting.pop(code, ()):
            self._look_into(function, path)

    def close(self) -> None:
        """These refer back to it, and that cycle would keep the model's weights in VRAM."""
        for table in (self._open, self._having, self._seen, self._waiting):
            table.clear()

    def hold(self, value: object) -> None:
        """The code is given it as an argument."""
        if not self._code_only:
            self._visit(value, None)

    def hold_module(self, root: nn.Module) -> None:
        if root in self._opened_modules or "_modules" not in vars(root):
            return
        for module in root.modules():
            if module not in self._opened_modules:
                self._opened_modules.add(module)
                self._keyed.update(map(id, type(module).__mro__))
                self._visit(type(module), None)
                if not self._is_trusted(type(module)):
                    self._open_module(module)

    def _open_module(self, module: nn.Module) -> None:
        def reached(name: str) -> None:
            value = own[name]
            if self._purpose is Purpose.TRACE or is_plain(value):
                self._visit(value, None)
            else:
                root = f"{kind}.{name}#{len(self.roots)}"
                self.roots[root] = value
                if is_made_of_parts(value):
                    self.reads.add(f"{root}:")
                self._visit(value, f"{root}:")

        kind = type(module).__name__
        own = {
            name: value
            for name, value in modules.attributes(module)
            if not self._host.layers.is_bookkeeping(name) and not issubclass(type(value), _LEAVES)
        }
        self._add(_Attributes(own), reached)

    def _visit_member(self, owner: object, value: Any, path: str) -> None:
        """A library's own tables, such as that of all modules, are no settings."""
        in_library = isinstance(owner, types.ModuleType) and package_of(owner.__name__) in LIBRARIES
        if in_library and isinstance(value, dict | list | set):
            raise _unguarded(path)
        self._visit(value, path)

    def _visit(self, value: Any, path: str | None) -> None:
        if type(value) is SealedFunction:
            value = SealedFunction.opened(value)
        if path is None and issubclass(type(value), _LEAVES):
            return
        if value is MISSING or allowed.is_constant(value) or isinstance(value, _SLOTS):
            return
        if (id(value), path is None) in self._seen:
            return
        self._seen[id(value), path is None] = value
        if len(self._seen) > _MOST_VALUES:
            raise Unsupported("the code can reach more state than can be guarded")
        if isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value, path)
        elif not self._code_only and not self._is_trusted(value):
            self._visit_object(value, path)

    def _visit_module(self, module: types.ModuleType) -> None:
        if (path := paths.path_of(module)) is None:
            raise Unsupported(f"the globals of {module.__name__} cannot be watched")
        self._open_path(module, path)

    def _visit_class(self, kind: type, path: str | None) -> None:
        if paths.is_library(kind):
            if id(kind) not in self._keyed and not self._code_only:
                self._judge(kind, path)
            return
        metaclass: type = type(kind)
        bases = [(base, f"__mro__.{n}") for n, base in enumerate(kind.__mro__)]
        for base, step in [*bases, (metaclass, "__class__")]:
            if paths.is_library(base) or self._is_trusted(base):
                continue
            if own_path := paths.path_of(base) or (path and join(path, step)):
                self._open_path(base, own_path)
            elif not self._code_only:
                self.undo.save_attributes(base, base.__name__)
                self._add(base, functools.partial(self._reach_local_member, base))

    def _reach_local_member(self, kind: type, name: str) -> None:
        """Of a class that was made in a function, and that no guarded path leads to."""
        member = paths.take(kind, name)
        if id(kind) in self._keyed and _is_shown_whole(member):
            self.undo.save_all(member, f"{kind.__name__}:{name}")
            self._visit(member, None)
        elif not (isinstance(member, kind) or allowed.is_special(name)):
            raise _unguarded(f"{kind.__name__}:{name}")

    def _visit_object(self, value: Any, path: str | None) -> None:
        def below(step: object) -> str | None:
            return path and join(path, step)

        if isinstance(value, types.FunctionType):
            self._visit_function(value, path)
        elif is_made_of_parts(value) or paths.is_record(value):
            if path is not None and isinstance(value, dict | list | set):
                self.undo.save_contents(value, path)
            for number, part in enumerate(paths.parts_of(value)):
                self._visit(part, below(number))
            if not paths.is_library(type(value)):
                self._visit(type(value), below("__class__"))
                if path:
                    self.reads.add(join(path, "__class__"))
            self._open_attributes(value, path)
        else:
            self._judge(value, path)

    def _visit_function(self, function: types.FunctionType, path: str | None) -> None:
        if paths.is_library(function):
            if not hasattr(function, "__wrapped__"):  # else that is judged, as an attribute
                self._judge(function, path)
                return
        elif function.__code__ in self._running:
            self._look_into(function, path)
        else:
            self._waiting[function.__code__].append((function, path))
        if vars(function):
            self._open_attributes(function, path)

    def _look_into(self, function: types.FunctionType, path: str | None) -> None:
        self.undo.save_cells(function, path or function.__name__)
        if path is None:
            self.undo.save_all(paths.parts_of(function), function.__name__)
        else:
            self.reads.add(join(path, PARTS))
        for number, part in enumerate(paths.parts_of(function)):
            self._visit(part, path and join(path, number))

    def _judge(self, value: object, path: str | None) -> None:
        use = allowed.use_of(value)
        if use is Use.REFUSED:
            raise _unguarded(path or ":".join(allowed.origin(value)))
        if use is Use.REFLECTS:
            self.use([EVERY])

    def _is_trusted(self, value: Any) -> bool:
        module, name = allowed.origin(value)
        if hasattr(value, "cache_info"):
            module, name = value.__module__, value.__name__
        ours = package_of(module) == "warmstart" or self._host.code.is_adapter(module)
        return ours or self._host.code.is_plumbing(module, name)

    def _open_attributes(self, owner: object, path: str | None) -> None:
        if path is None:
            self._add(owner, lambda name: self._visit(paths.take(owner, name), None))
        elif hasattr(owner, "__dict__") or paths.attribute_names(owner):
            self._open_path(owner, path)

    def _open_path(self, owner: object, path: str, *, follow: bool = True) -> None:
        def reached(name: str) -> None:
            value = paths.take(owner, name)
            if self._code_only and not hasattr(type(value), "__get__"):
                return
            self.reads.add(join(path, name))
            by_python = allowed.is_special(name) and name != "__wrapped__"
            if follow and not (by_python and paths.is_library(getattr(value, "__func__", value))):
                self._visit_member(owner, value, join(path, name))

        if join(path, PRESENT) not in self.reads:
            self.reads.add(join(path, PRESENT))
            self.undo.save_attributes(owner, path)
            self._add(owner, reached)

    def _add(self, owner: object, reached: Callable[[str], None]) -> None:
        opened = _Open(owner, reached, set())
        self._open.append(opened)
        for name in paths.attribute_names(owner) - self.names:
            self._having[name].append(opened)
        self._ask_all(opened)

    def _ask_all(self, opened: _Open) -> None:
        if EVERY in self.names and isinstance(opened.owner, types.ModuleType):
            raise Unsupported(f"the code may read any global of {opened.owner.__name__}")
        for name in paths.in_use(opened.owner, self.names):
            self._ask(opened, name)

    def _ask(self, opened: _Open, name: str) -> None:
        if name not in opened.done:
            opened.done.add(name)
            opened.reached(name)


def _leads_on(owner: object, name: str) -> bool:
    """Whether a dotted name goes on past `owner`. If not, the code holds all of `owner`."""
    if isinstance(owner, types.ModuleType):
        return True
    if owner is MISSING or allowed.is_constant(owner) or is_made_of_parts(owner):
        return False
    value = paths.take(owner, name)
    if paths.is_asked_directly(owner, name):
        return not isinstance(value, types.MethodType) and not is_bound_builtin(value)
    if isinstance(owner, type) and paths.is_library(owner):
        return isinstance(value, types.FunctionType | types.MethodDescriptorType) or (
            allowed.is_constant(value)
        )
    computed = inspect.isfunction(type(owner).__getattribute__)
    return not (computed or value is MISSING or hasattr(type(value), "__get__"))


def _may_compute(value: Any, module: types.ModuleType, *, trusted: bool) -> bool:
    """Whether replacing it could change a layer's result. Each guard costs time in every step."""
    if not callable(value):
        return value is MISSING
    home, name = allowed.origin(value)
    if home == "builtins" and getattr(builtins, name, None) is value:
        return False
    is_helper = home == "torch.overrides" or name.startswith(("_has_torch_", "_verify_"))
    is_ours = package_of(home) == package_of(module.__name__) == "warmstart"
    return not (trusted and (isinstance(value, type) or is_helper or is_ours))


def _is_shown_whole(member: Any) -> bool:
    """Whether a class's part of the key, and its watch, cover all of this member."""
    member = getattr(member, "__func__", getattr(member, "fget", member))
    is_object = paths.is_record(member) and hasattr(member, "__dict__")
    return is_plain(member) or (is_object and is_plain(vars(member)))


def _unguarded(path: str) -> Unsupported:
    return Unsupported(f"the code reads {paths.in_words(path)}, which can change unnoticed")
