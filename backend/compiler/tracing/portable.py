"""Pickles a block's twin and its call, so that a worker traces the very code that we would.

What has a name travels by it, with the description that a key would have of it. The worker refuses
one that differs there. Closures and local classes travel whole. Only libraries and the host's own
packages are imported, since importing anybody else's code can do anything.
"""

import importlib
import importlib.util
import io
import marshal
import pickle
import sys
import types
from collections.abc import Mapping
from enum import Enum
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn

from ...base.errors import Unsupported
from ...base.packages import LIBRARIES, package_of
from ...guards import paths
from ...host import Host
from ...model.classes import Classes
from ...ops.callouts import Callout
from ...torchutil.values import Sealed, describe, is_made_of_parts

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__")
_MADE_WITH_A_CLASS = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__")


class NotPortable(Unsupported):
    """Only this process has some of it."""


def dumps(value: object, host: Host) -> bytes:
    body = io.BytesIO()
    pickler = _Pickler(body, host)
    pickler.dump(value)
    folders = {name: list(getattr(sys.modules[name], "__path__", ())) for name in pickler.packages}
    bare = {name for name in folders if host.code.is_adapter(name)}
    settings = pickle.dumps(host.worker_settings())
    # Each of these can be read only once the one before it is in place.
    return pickle.dumps((sys.path, folders, bare, settings, body.getvalue()))


def loads(data: bytes) -> Any:
    """For a worker, whose parent is the only one to write to it."""
    sys.path[:], folders, bare, settings, body = pickle.loads(data)
    for name, places in sorted(folders.items()):
        # A plugin is on no path, and its `__init__` would register it with the host. Those of the
        # adapter's packages would import most of the host.
        if name not in sys.modules and places and (name in bare or not _is_on_path(name)):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = places
            sys.modules[name] = importlib.util.module_from_spec(spec)
    for owner, values in pickle.loads(settings).items():
        vars(resolve_name(owner)).update(values)
    return pickle.loads(body)


def _is_on_path(package: str) -> bool:
    return "." in package or importlib.util.find_spec(package) is not None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, host: Host) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._code = host.code
        self.packages: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Sealed):  # it refuses whatever else it is asked
            return kind, object.__getattribute__(value, "state")
        if isinstance(value, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (self._importable(value.__name__),)
        if isinstance(value, Tensor) and not value.is_meta:
            raise NotPortable("it holds a tensor")
        if isinstance(value, Host):  # the other parts refer to the model, and no trace asks them
            parts = {"code": value.code, "layers": value.layers}
            return Host, (value.device, value.compute_dtype), parts
        if isinstance(value, Callout):  # a trace never calls its function, which is anybody's
            return _whole(kind, vars(value) | {"function": value.like})
        if isinstance(value, nn.Module) or self._is_plain_object(value):
            return _whole(kind, vars(value))
        return _builtin(value)

    def _is_plain_object(self, value: object) -> bool:
        """Python's own way would leave a note on its class, which guards take for a change."""
        kind = type(value)
        if self._is_ours(kind.__module__) or paths.is_library(kind) or is_made_of_parts(value):
            return False
        simple = kind.__new__ is object.__new__ and "__slots__" not in dir(kind)
        return simple and paths.is_record(value)

    def _class(self, kind: type) -> Any:
        if paths.is_library(kind) and not issubclass(kind, nn.Module):
            return NotImplemented
        module = self._importable(kind.__module__)
        if paths.path_of(kind) is not None:
            if self._is_ours(module):
                return NotImplemented
            return _named, (module, kind.__qualname__, _description(kind))
        if issubclass(kind, Enum) or "__slots__" in vars(kind):
            raise NotPortable(f"{kind.__name__} cannot be made again")
        members = {n: m for n, m in vars(kind).items() if n not in _MADE_WITH_A_CLASS}
        names = {"__module__": module, "__qualname__": kind.__qualname__}
        return type(kind), (kind.__name__, kind.__bases__, names), members, None, None, _assign

    def _function(self, function: Any) -> Any:
        home = self._importable(function.__globals__.get("__name__"))
        if paths.path_of(function) is not None:
            module = self._importable(function.__module__)
            if self._is_ours(module):
                return NotImplemented
            return _named, (module, function.__qualname__, _description(function))
        if vars(sys.modules[home]) is not function.__globals__:
            raise NotPortable(f"{function.__name__} has globals of its own")
        parts = function.__code__, sys.modules[home], function.__name__, function.__closure__
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        return _new_function, parts, fields, None, None, _assign

    def _is_ours(self, module: str) -> bool:
        """The versions of the engine and of the host's adapter stand for its code."""
        return package_of(module) == "warmstart" or self._code.is_adapter(module)

    def _importable(self, module: Any) -> str:
        package = package_of(module)
        known = package in LIBRARIES or package in self._code.packages or self._is_ours(module)
        if module not in sys.modules or not (known or self._code.is_plumbing(module, "")):
            raise NotPortable(f"it has code from {Path(package).name}")
        self.packages.update((package, module.rpartition(".")[0] or package))
        return str(module)


def _builtin(value: Any) -> Any:
    """The parts of functions and classes that `pickle` has no form for."""
    kind = type(value)
    if kind is types.CodeType:
        return marshal.loads, (marshal.dumps(value),)
    if kind is types.CellType:
        return _new_cell, (), {"cell_contents": value.cell_contents}, None, None, _assign
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return kind, (value.fget, value.fset, value.fdel)
    if kind is types.MethodType:  # by name, it would become whatever the object has there now
        return _new_method, (value.__func__, value.__self__)
    return NotImplemented


def _whole(kind: type, attributes: Mapping[str, object]) -> tuple[Any, ...]:
    return object.__new__, (kind,), dict(attributes), None, None, _fill


def _fill(instance: object, attributes: Mapping[str, object]) -> None:
    vars(instance).update(attributes)


def _assign(owner: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _new_function(code: types.CodeType, module: types.ModuleType, name: str, cells: Any) -> Any:
    return types.FunctionType(code, vars(module), name, None, cells)


def _new_cell() -> types.CellType:
    return types.CellType()


def _new_method(function: Any, owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def _named(module: str, name: str, description: str) -> Any:
    value: Any = importlib.import_module(module)
    for step in name.split("."):
        value = paths.take(value, step)
    if _description(value) != description:
        raise NotPortable(f"other code changed {module}.{name}")
    return value


def _description(value: object) -> str:
    return Classes().read(value)[0] if isinstance(value, type) else describe(value)
