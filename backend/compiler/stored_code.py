"""The form in which compiled code is stored, and how it loads without Inductor.

It is a line of JSON, a Python module, and one binary for each kernel. The module's `call` allocates
and launches as Inductor's wrapper did. Code that cannot be put so stays an `artifact`.
"""

import importlib.machinery
import importlib.util
import itertools
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checksum import digest
from ..base.environ import variables_set
from ..base.errors import Unsupported
from ..kernels.binaries import Binary
from ..kernels.driver import Function
from ..store import scratch, store
from ..torchutil import toolchain

#: The global from which a wrapper takes the index of its GPU.
DEVICE_INDEX = "device_index"
_ALIGNMENT = 16  # bytes


class Wrapper(NamedTuple):
    source: str
    device: str  # that it was built for; it runs on any equal one
    binaries: dict[str, bytes]  # by the global that launches each
    #: These list positions among the inputs.
    aligned: list[int]  # the kernels rely on their alignment
    mutated: list[int]
    returned: list[tuple[int, int]]  # a result's position, and the input that it is

    def to_bytes(self) -> bytes:
        """Nothing is compressed, so that a bundle's redaction finds the paths in it."""
        parts = [self.source.encode(), *self.binaries.values()]
        header = self._asdict() | {"source": None, "binaries": list(self.binaries)}
        return pack({"wrapper": header, "lengths": list(map(len, parts))}, b"".join(parts))


def pack(header: dict[str, Any], body: bytes) -> bytes:
    return json.dumps(header).encode() + b"\n" + body


def load(
    code: bytes, device: torch.device | None = None
) -> tuple[Callable[..., Sequence[Tensor]], list[dict[str, Any]]]:
    """The code, and the globals of the wrappers that launch its kernels.

    Without a `device` it runs where it was built.
    """
    line, _, body = code.partition(b"\n")
    header = json.loads(line)
    if "wrapper" not in header:
        if device is not None and header.get("device", str(device)) != str(device):
            raise Unsupported(f"it is in Inductor's own form, which is tied to {header['device']}")
        if device is not None and (lack := toolchain.missing_c_tools(device)):
            raise Unsupported(lack)
        from . import artifact

        return artifact.load(body, header["winners"])
    ends = itertools.pairwise(itertools.accumulate(header["lengths"], initial=0))
    source, *parts = (body[start:end] for start, end in ends)
    binaries = dict(zip(header["wrapper"]["binaries"], parts, strict=True))
    wrapper = Wrapper(**header["wrapper"] | {"source": source.decode(), "binaries": binaries})
    device = device or torch.device(wrapper.device)
    scope: dict[str, Any] = {name: _kernel(data, device) for name, data in binaries.items()}
    scope |= {"__name__": f"{__name__}.wrapper", DEVICE_INDEX: device.index}
    # An entry is code in any case.
    exec(compile(wrapper.source, "<compiled block>", "exec"), scope)  # noqa: S102
    return partial(_run, scope["call"], wrapper._replace(source="", binaries={})), [scope]


def _run(call: Callable[[list[Any]], Any], wrapper: Wrapper, *inputs: Any) -> list[Tensor]:
    given = list(inputs)
    copies = {i: inputs[i].clone() for i in wrapper.aligned if inputs[i].data_ptr() % _ALIGNMENT}
    for index, copy in copies.items():
        given[index] = copy
    results = list(call(given))
    for index in wrapper.mutated:
        if index in copies:
            inputs[index].copy_(copies[index])
        torch.autograd.graph.increment_version(inputs[index])  # a kernel's write goes unseen
    for position, index in wrapper.returned:
        results[position] = inputs[index]
    return results


def _kernel(data: bytes, device: torch.device) -> Callable[..., Any]:
    if device.type != "cpu":
        return Function(Binary.from_bytes(data), device).launch
    # For a CPU it is an extension module, which only loads from a file.
    name = f"warmstart_{digest(data)[:16]}"
    path = scratch.folder() / "modules" / (name + importlib.machinery.EXTENSION_SUFFIXES[-1])
    store.write(path, data)
    loader = importlib.machinery.ExtensionFileLoader(f"{name}.kernel", str(path))
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    reader = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    with variables_set({"_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR": str(reader)}):
        module = importlib.util.module_from_spec(spec)
    kernel: Callable[..., Any] = module.kernel
    return kernel
