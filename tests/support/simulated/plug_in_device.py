"""Importing this gives torch a real `npu` device for good. Its tensors keep their data in RAM."""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")


def upload(tensor):
    uploaded = torch._C._acc.create_empty_tensor(tuple(tensor.shape), tensor.dtype)
    uploaded.in_ram = tensor
    return uploaded


def move(model):
    for module in model.modules():
        module._parameters.update({n: upload(w.detach()) for n, w in module._parameters.items()})
    return model


def _compute(operator, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda t: getattr(t, "in_ram", t), (args, kwargs))
    return tree_map_only(torch.Tensor, upload, operator(*args, **kwargs))


_library = torch.library.Library("aten", "IMPL")
for _name in ("linear", "silu", "mul.Tensor", "add.Tensor"):
    _packet, _, _overload = _name.partition(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, _op=_operator, **k: _compute(_op, *a, **k), "PrivateUse1")
