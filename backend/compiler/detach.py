"""Takes the wrapper and the binaries out of what Inductor has compiled, in a worker."""

import ast
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from torch._inductor.select_algorithm import extern_kernels

from ..base.errors import Unsupported
from .artifact import settings_of
from .stored_code import DEVICE_INDEX, Wrapper

_LAUNCH = """
def {name}({given}, stream):
    {prefix}
    launch_{name}({grid.x_grid}, {grid.y_grid}, {grid.z_grid}, stream, {passed})
"""
#: A wrapper's functions whose only argument is a GPU's index.
_TAKE_AN_INDEX = ("_DeviceGuard", "set_device", "get_raw_stream")


def detach(
    compiled: Any, aliasing: Any, inputs: Sequence[Any], device: torch.device,
    winners: dict[str, str],
) -> Wrapper:  # fmt: skip
    """From Inductor's graph, and what AOTAutograd has found out about its inputs and results.

    Raises `Unsupported` if the code needs more of either than `stored_code` provides.
    """
    if device.type not in ("cpu", "cuda") or compiled.constants or compiled.torchbind_constants:
        raise Unsupported("it has kernels or constants that only Inductor can load")
    mutated, returned = _aliases(aliasing, len(inputs))
    module = _module_of(compiled)
    tree = _WithoutInductor(vars(module)).visit(ast.parse(compiled.source_code))
    tree = _OnAnyIndex(device).visit(tree) if device.type == "cuda" else tree
    kernels = {name for name, value in vars(module).items() if isinstance(value, CachingAutotuner)}
    binaries: dict[str, bytes] = {}
    statements = []
    for name, statement in _needed_by("call", tree.body, kernels):
        value = vars(module).get(name)
        if name in kernels:
            text, binaries[f"launch_{name}"] = _triton_kernel(name, value, winners)
            statements.append(text)
        elif "async_compile" in _names_in(statement):
            binaries[name] = _extension_module(value)
        else:
            statements.append(ast.unparse(statement))
    # A binary names its source file. From this line a bundle's redaction learns that folder.
    source = "\n".join([f"# kernel path: {module.__file__}", *statements])
    return Wrapper(source, str(device), binaries, list(compiled.inputs_to_check), mutated, returned)


def _module_of(compiled: Any) -> Any:
    """From torch 2.16, to load its source again would make new kernels, which are not built."""
    loaded = (it for it in reversed(PyCodeCache.modules) if it.key == compiled.cache_key)
    return next(loaded, None) or PyCodeCache.load(compiled.source_code)


def _aliases(aliasing: Any, count: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The inputs that the code writes to, and the results that are inputs."""
    mutated = [index for index, it in enumerate(aliasing.input_info) if it.mutates_data]
    kinds = [(it.output_type.name, it.base_idx) for it in aliasing.output_info]
    has_epilogue = aliasing.num_mutated_inp_runtime_indices or aliasing.num_intermediate_bases
    views_a_write = any(kind == "alias_of_input" and base in mutated for kind, base in kinds)
    if has_epilogue or views_a_write or aliasing.tokens or len(aliasing.input_info) != count:
        raise Unsupported("AOTAutograd has work to do around it")
    return mutated, [(at, base) for at, (kind, base) in enumerate(kinds) if kind == "is_input"]


class _WithoutInductor(ast.NodeTransformer):
    """Calls kernels directly, and torch's functions by their own names."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self._scope.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(owner, CachingAutotuner) and node.attr == "run":
            return node.value
        if owner is extern_kernels:
            return ast.parse(_torch_name(getattr(owner, node.attr)), mode="eval").body
        return self.generic_visit(node)


class _OnAnyIndex(ast.NodeTransformer):
    """Leaves the GPU's index to whoever loads the code, so that equal cards can share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def visit_Call(self, node: ast.Call) -> ast.AST:
        index, function = ast.Name(DEVICE_INDEX), ast.unparse(node.func)
        if function.rpartition(".")[2] in _TAKE_AN_INDEX:
            return ast.Call(node.func, [index], [])
        if function == "device" and ast.unparse(node) == repr(self._device):
            return ast.Call(node.func, [ast.Constant(self._device.type), index], [])
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value != str(self._device):
            return node
        return ast.parse(f"torch.device({self._device.type!r}, {DEVICE_INDEX})", mode="eval").body


def _torch_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return f"torch.ops.{function}"
    if getattr(torch, name := getattr(function, "__name__", ""), None) is not function:
        raise Unsupported(f"it calls {function}, which is Inductor's own")
    return f"torch.{name}"


def _needed_by(
    root: str, body: list[ast.stmt], kernels: Container[str]
) -> list[tuple[str, ast.stmt]]:
    """The module's statements that define `root` and whatever that uses, each with its name.

    What the source of a kernel uses is not needed, since its binary takes its place.
    """
    wanted, needed = {root}, list[tuple[str, ast.stmt]]()
    while True:
        found = [(n, s) for s in body for n in _defined_by(s) if n in wanted]
        if len(found) == len(needed):
            return needed
        needed = found
        uses = (_names_in(statement) for name, statement in found if name not in kernels)
        wanted |= set().union(*uses) - {"async_compile"}


def _defined_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from ((it.asname or it.name).partition(".")[0] for it in statement.names)
    elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Assign):
        yield from (name for target in statement.targets for name in _names_in(target))


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _triton_kernel(name: str, kernel: Any, winners: dict[str, str]) -> tuple[str, bytes]:
    """The source of a function that takes what the kernel's `run` took, and the binary."""
    from triton.runtime.cache import get_cache_manager

    from ..kernels.build import read

    winner = winners.get(kernel.kernel_hash)
    fitting = [it.config for it in kernel.launchers] or [it.config for it in kernel.compile_results]
    config = next((it for it in fitting if settings_of(it) == winner), fitting[0])
    result = next(it for it in kernel.compile_results if it.config is config)
    types, constants = result.compile_meta["signature"], result.compile_meta["constants"]
    given = [parameter.name for parameter in kernel.fn.params if not parameter.is_constexpr]
    passed = [it for it in given if it not in constants and types[it] != "constexpr"]
    files = get_cache_manager(result.kernel.hash).get_group(f"{kernel.fn.__name__}.json")
    binary = read(files, map(types.get, passed))
    if binary.maps:
        raise Unsupported("one of its kernels takes a tensor descriptor")
    grid = GridExpr.from_meta(kernel.inductor_meta, config)
    text = _LAUNCH.format(
        name=name,
        given=", ".join([*given, *kernel.inductor_meta.get("extra_launcher_args", ())]),
        prefix="; ".join(grid.prefix),
        grid=grid,
        passed=", ".join(f"{it}.data_ptr()" if types[it][0] == "*" else it for it in passed),
    )
    return text, binary.to_bytes()


def _extension_module(function: Any) -> bytes:
    """The file behind a kernel for the CPU."""
    if getattr(function, "__name__", None) != "kernel":
        raise Unsupported("one of its kernels is of an unknown kind")
    return Path(function.__self__.__file__).read_bytes()
