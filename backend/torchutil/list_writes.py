"""Has the operators that write to a list of tensors take their copy-on-write marks off.

On a GPU, the `_foreach_` and `_fused_` kernels ask for every address as if they only read it. In
inference mode or through `.data`, no version counter shows their writes either.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

_KEY = torch._C.DispatchKey.BackendSelect  # every call passes it, also in inference mode
_PREFIXES = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")


@cache
def reveal() -> torch.library.Library:
    """From now on, for the whole process. No result changes."""
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if name.startswith(_PREFIXES) and name.endswith("_"):
            op = getattr(
                getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default"
            )
            written = [
                position
                for position, it in enumerate(op._schema.arguments)
                if it.is_write and isinstance(it.type, torch.ListType)
            ]
            library.impl(op, partial(_unmarking, op, written), _KEY.name, with_keyset=True)
    return library


def _unmarking(op: Any, written: Sequence[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
    for position in written:
        for tensor in filter(torch._C._has_storage, args[position]):
            tensor.data_ptr()  # which gives the right to write
    return op.redispatch(keys.remove(_KEY), *args, **kwargs)
