"""Writes a traced graph as JSON and runs it again, so that another process can compile it."""

import importlib
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import torch
from torch import fx

from ..base.errors import Unsupported
from ..ops import attention, callouts, feed_forward, fp8, fused, int8, two_steps
from ..weights import inputs as weight_inputs
from .passes import marks

#: Importing these defines our operators, in any process that compiles or loads a graph.
OPERATOR_MODULES = (
    attention, callouts, feed_forward, fp8, fused, int8, marks, two_steps, weight_inputs,
)  # fmt: skip
_OPERATORS = "torch:ops."
_SIZE_MODULES = ("_operator", "math", "builtins", "torch")
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def require_pure(graph: fx.Graph, device: torch.device) -> None:
    """Raises `Unsupported` unless the graph is a pure function that stays on `device`."""
    for node in graph.nodes:
        if node.op == "get_attr":
            raise Unsupported("it uses a tensor that is neither an input nor one of its weights")
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.device != device:
            raise Unsupported(f"part of it runs on {value.device}, not on {device}")
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise Unsupported(f"it draws random numbers ({node.target})")


def encode(graph: fx.Graph) -> list[dict[str, Any]]:
    positions = {node: index for index, node in enumerate(graph.nodes)}
    nodes = []
    for node in graph.nodes:
        target = _name(node.target) if node.op == "call_function" else node.op
        kwargs = {name: _encode(item, positions) for name, item in node.kwargs.items()}
        nodes.append({"target": target, "args": _encode(node.args, positions), "kwargs": kwargs})
    return nodes


def _name(target: Any) -> str:
    """As `resolve_name` takes it."""
    if isinstance(target, torch._ops.OpOverload):
        return f"{_OPERATORS}{target}"
    module = str(getattr(target, "__module__", ""))
    if module not in _SIZE_MODULES and not module.startswith("warmstart."):
        raise Unsupported(f"it calls {target}, which cannot be compiled")
    return f"{target.__module__}:{target.__name__}"


def _encode(value: Any, positions: dict[fx.Node, int]) -> Any:
    if isinstance(value, fx.Node):
        return {"node": positions[value]}
    if isinstance(value, list | tuple):
        return [_encode(item, positions) for item in value]
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise Unsupported(f"it passes a {type(value).__name__} to an operator")


def import_operators(nodes: list[dict[str, Any]]) -> None:
    """Call it before tracing `run`, or a tensor made by an import would join the graph."""
    for target in (node["target"] for node in nodes):
        if target.startswith(_OPERATORS):
            namespace, operator, _ = target.removeprefix(_OPERATORS).split(".")
            if not hasattr(getattr(torch.ops, namespace), operator):
                # By convention a package registers its operators under its own name.
                importlib.import_module(namespace)


def run(nodes: list[dict[str, Any]], inputs: Sequence[Any]) -> Any:
    values: list[Any] = []
    remaining = iter(inputs)
    for node in nodes:
        args = _decode(node["args"], values)
        if node["target"] == "output":
            return args[0]
        if node["target"] == "placeholder":
            values.append(next(remaining))
        else:
            kwargs = {name: _decode(item, values) for name, item in node["kwargs"].items()}
            values.append(resolve_name(node["target"])(*args, **kwargs))
    raise ValueError("the graph has no output")


def _decode(value: Any, values: list[Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, values) for item in value]
    if not isinstance(value, dict):
        return value
    if "node" in value:
        return values[value["node"]]
    return torch.device(value["device"]) if "device" in value else getattr(torch, value["torch"])
