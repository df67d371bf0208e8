"""The private parts of `nn.Module`: its hooks and its tables of weights and children."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
#: The method that `to`, `cpu`, `half` and their like all go through.
MOVE = "_apply"
#: The method that runs a module's hooks around its `forward`.
CALL = "_call_impl"
#: The module and the function that a call of what `torch.compile` returned begins in.
COMPILED_CALL = "torch._dynamo.eval_frame", "compile_wrapper"
_INTERNAL = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def foreign_mode() -> str | None:
    """The class of a mode that gives torch's functions another meaning on this thread, if any."""
    modes = (*overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return next((type(m).__name__ for m in modes if type(m).__name__ != "DeviceContext"), None)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def attributes(module: nn.Module) -> list[tuple[str, Any]]:
    own = vars(module)
    return [(name, own[name]) for name in sorted(own.keys() - _INTERNAL)]


def weights(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    """By name, since the order in which a loader registers them can follow its file."""
    return sorted({**module._parameters, **module._buffers}.items())


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def tables(module: nn.Module) -> list[Any]:
    """Besides its attributes, all that a patch to this one module could change."""
    return [vars(module)[name] for name in TABLES]


def assemble(
    cls: type[nn.Module],
    attributes: dict[str, Any],
    weights: dict[str, Any],
    children: dict[str, nn.Module | None],
) -> nn.Module:
    """An instance made without its constructor, which would allocate weights."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    module._parameters.update(weights)
    module._modules.update(children)
    return module


def convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's convolution, padding mode included, with other weights."""
    return layer._conv_forward(x, weight, bias)


def copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each second tensor into the first, in few launches."""
    if pairs and pairs[0][0].dtype.itemsize == 1:  # fp8, which not every torch copies in groups
        for target, source in pairs:
            target.copy_(source)
    elif pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def counted_copy(tensor: Tensor) -> Tensor:
    """A copy that counts writes, as one that is made for inference does not. It stays expanded."""
    if 0 in tensor.stride():
        parts = tuple(slice(None if stride else 1) for stride in tensor.stride())
        return _counted_clone(tensor[parts]).expand(tensor.shape)
    return _counted_clone(tensor)


def _counted_clone(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return tensor.clone()


def count_of_writes(copy: Tensor) -> int:
    """Of what `counted_copy` gave."""
    return copy._version


def contents_stamp(tensors: Sequence[Tensor]) -> list[float]:
    """Numbers that change with any write that is larger than rounding. It waits for the device."""
    if not tensors:
        return []
    wide = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    parts = [*torch._foreach_norm(list(tensors), 2, wide), *torch._foreach_max(list(tensors))]
    stamp: list[float] = torch.stack(parts).nan_to_num().tolist()
    return stamp
