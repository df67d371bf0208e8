"""Gives a run our kernels, and says what happens to a call whose form is not built."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import kernels
from ..base.errors import NoCode, Unsupported, is_out_of_memory, summary
from ..base.options import Options
from ..base.status import IN_BACKGROUND, Status
from ..kernels import Kernels
from ..kernels.binaries import Form
from ..kernels.driver import Function
from ..kernels.launch import Launcher
from ..kernels.library import Library, target_of
from ..torchutil import toolchain
from .orders import Orders


class NotBuilt(NoCode):
    """A call needs a form that is on order. It has changed none of its inputs."""

    def __init__(self) -> None:
        super().__init__(IN_BACKGROUND, for_now=True)


class KernelLoader:
    """Keeps a library for each device. A CPU needs none, since it runs the references."""

    def __init__(self, folder: Path | None, status: Status) -> None:
        self._folder, self.status = folder, status
        #: The forms that a model needs, by whatever else they depend on.
        self.rehearsed = weakref.WeakKeyDictionary[object, dict[Hashable, list[Form]]]()
        self.cut_short = Counter[object]()  # rehearsals of each model, which a job had no time for
        self._libraries: dict[torch.device, Library | None] = {torch.device("cpu"): None}
        self._lacks: dict[torch.device, str] = {}

    def for_run(
        self, device: torch.device, options: Options, orders: Orders | None
    ) -> "RunKernels":
        """Without `orders` the run waits for builds. Raises `Unsupported` if none can work."""
        if not options.uses("kernels"):
            raise Unsupported("WARMSTART_DISABLE turns kernels off")
        if device not in self._libraries and device not in self._lacks:
            if lack := toolchain.missing_for_kernels(device):
                self._lacks[device] = lack
            else:
                self._libraries[device] = Library(target_of(device), self._folder)
        if device in self._lacks:
            raise Unsupported(self._lacks[device])
        return RunKernels(self, self._libraries[device], device, orders)


class RunKernels:
    def __init__(
        self, loader: KernelLoader, library: Library | None, device: torch.device,
        orders: Orders | None,
    ) -> None:  # fmt: skip
        self._loader, self._library, self._device, self._orders = loader, library, device, orders
        self._absent: set[Form] = set()  # they stay so, although another process may build them
        self._failed: set[str] = set()
        #: A call of one of these can raise `NotBuilt`.
        self.own = kernels.launched_by(Launcher(self._obtain)) if library else kernels.references()
        #: Here a kernel that is not built, or cannot be, costs its own gain and not the block's.
        self.or_references = Kernels(*(partial(self._call, name) for name in Kernels._fields))

    def require(self, model: object, kind: Hashable, use: Callable[[Kernels], object]) -> None:
        """Sees to all the forms that `use` needs at once. Raises `NotBuilt` if some are on order.

        `use` is called once for each model and `kind`, with kernels that compute nothing.
        """
        if self._library is None:
            return
        known = self._loader.rehearsed.setdefault(model, {})
        try:
            if kind not in known:
                known[kind] = kernels.forms_for(use)
            self._require(self._library, known[kind])
        except Unsupported:
            raise
        except Exception as error:  # such as a type that no kernel takes, or no folder to build in
            raise Unsupported(f"its kernels cannot be built ({summary(error)})") from error

    def _require(self, library: Library, forms: list[Form]) -> None:
        if (orders := self._orders) is None:
            library.build(forms)
            for form in forms:
                library.find(form)  # which raises if it failed
            return
        unasked = [form for form in forms if form not in self._absent]
        missing = [form for form in unasked if orders.is_late(form) or not library.find(form)]
        self._absent.update(missing)
        if missing:
            orders.build(library, missing)
        if not self._absent.isdisjoint(forms):
            raise NotBuilt

    def _obtain(self, form: Form) -> Function:
        assert self._library is not None
        self._require(self._library, [form])
        return self._library.load(form, self._device)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self._failed:
            try:
                return getattr(self.own, name)(*args, **kwargs)
            except NotBuilt:
                pass
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._failed.add(name)
                self._loader.status.say_once(f"the {name} kernel is not used: {summary(error)}.")
        return getattr(kernels.references(), name)(*args, **kwargs)
