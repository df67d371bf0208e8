"""Keeps the forms of our kernels that are built for one GPU: loaded, in memory, or in the store."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch

from ..base.errors import Unsupported, summary
from ..store.store import find_kernel_file, save_kernel_file
from ..torchutil import devices, environment
from .binaries import Binary, Form, Target
from .driver import Function


def target_of(device: torch.device) -> Target:
    found = devices.properties(device)
    if torch.version.hip is not None:
        return Target("hip", found.gcnArchName.partition(":")[0], found.warp_size)
    return Target("cuda", found.major * 10 + found.minor, 32)


class Library:
    """Only `load` needs the GPU, so a worker without one can fill a library."""

    def __init__(self, target: Target, folder: Path | None) -> None:
        self.target, self.folder = target, folder
        self._binaries: dict[Form, Binary] = {}
        self._problems: dict[Form, str] = {}
        self._loaded: dict[tuple[Form, torch.device], Function] = {}

    def find(self, form: Form) -> Binary | None:
        """None if it is yet to be built. Raises `Unsupported` if it cannot be."""
        if form in self._problems:
            raise Unsupported(self._problems[form])
        if form not in self._binaries and self.folder is not None:
            with suppress(OSError):  # another process may be pruning
                if path := find_kernel_file(self.folder, self._name(form)):
                    self._binaries[form] = Binary.from_bytes(path.read_bytes())
        return self._binaries.get(form)

    def build(self, forms: Iterable[Form]) -> None:
        """Waits for Triton, after which `find` has an answer for each."""
        open_ones = (form for form in dict.fromkeys(forms) if form not in self._problems)
        if not (missing := [form for form in open_ones if self.find(form) is None]):
            return
        from .build import build

        for form, result in zip(missing, build(missing, self.target), strict=True):
            if (error := result.exception()) is None:
                self.add(form, result.result())
            else:
                self.refuse(form, f"Triton could not build a kernel ({summary(error)})")

    def binary(self, form: Form) -> Binary:
        """As `find`, but it builds the form if need be."""
        self.build([form])
        return cast(Binary, self.find(form))

    def add(self, form: Form, binary: Binary) -> None:
        self._binaries[form] = binary
        if self.folder is not None:
            with suppress(OSError):  # it then serves this process alone
                save_kernel_file(self.folder, self._name(form), binary.to_bytes())

    def refuse(self, form: Form, problem: str) -> None:
        self._problems[form] = problem

    def load(self, form: Form, device: torch.device) -> Function:
        if (form, device) not in self._loaded:
            self._loaded[form, device] = Function(self.binary(form), device)
        return self._loaded[form, device]

    def _name(self, form: Form) -> str:
        return f"{_version()} {tuple(self.target)} {tuple(form)}.bin"


@functools.cache
def _version() -> str:
    sources = environment.source_digest(*sorted(Path(__file__).parent.rglob("*.py")))
    return f"{sources} {environment.triton_version()}"
