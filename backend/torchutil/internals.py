"""Checks that this torch still has the private names that we use in the host's process.

Those of the tracer and of Inductor take seconds to import, so `compiler.selftest` sees to them.
"""

import functools
from collections.abc import Callable
from operator import attrgetter

import torch

from ..base.errors import summary

NEWEST_TRIED = "2.16"
_CHANGED = f"torch {torch.__version__} does not work as expected"
#: What a call raises if its function is gone, takes other arguments or returns something else.
CHANGES = (AttributeError, ImportError, LookupError, TypeError)

#: Below `torch`. A test finds any that the source uses and these lack.
NAMES = """
    _C.DispatchKey.BackendSelect _C._construct_storage_from_data_pointer _C._data_address
    _C._dispatch_get_all_op_names _C._get_fp32_precision_getter _C._has_storage _C._is_cow_tensor
    _C._set_fp32_precision_setter _C._storage_Use_Count _C._storage_address
    _C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    _addmm_activation _foreach_copy_ _foreach_max _foreach_norm _int_mm _lazy_clone _scaled_mm
    _ops.OpOverload _scaled_dot_product_attention_math _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    cuda._is_compiled cuda._sleep cuda._utils._check_cuda cuda._utils._get_gpu_runtime_library
    utils._python_dispatch.TorchDispatchMode utils._python_dispatch._get_current_dispatch_mode_stack
    utils._pytree.tree_leaves utils._pytree.tree_map_only
""".split()  # noqa: SIM905
NAMES_FOR_CUDA = ["_C._cuda_endAllocateToPool", "_C._cuda_getCurrentRawStream"]


@functools.cache
def problem() -> str | None:
    return failure_of(_try)


def failure_of(trial: Callable[[], object]) -> str | None:
    """For a trial that uses nothing but torch and our own code."""
    try:
        trial()
    except CHANGES as error:
        return f"{_CHANGED} ({summary(error)}). Update Warmstart, or install torch {NEWEST_TRIED}"
    return None


def is_blamed(failure: object) -> bool:
    """A worker's answer is only text."""
    return _CHANGED in str(failure)


def _try() -> None:
    attrgetter(*NAMES, *(NAMES_FOR_CUDA if torch.cuda._is_compiled() else ()))(torch)
    # What every step calls is also called here, which shows a change of its arguments.
    from . import modules, precision, writes

    precision.flags()
    modules.foreign_mode()
    modules.has_global_hooks()
    tensor = torch.zeros(1, device="cpu")
    writes.TensorWatch(writes=[tensor], moves=[tensor]).changed()
    writes.storage_users(tensor)
