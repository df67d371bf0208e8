"""All that a trace needs of a block's call, kept without its weights and activations."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..guards.reach import Purpose
from ..guards.recorder import Recorder
from ..host import Host
from ..model.structure import Structure
from ..ops.callouts import OpaqueLinear, linear_callout
from ..torchutil import modules
from ..torchutil.arguments import Call, Layout
from ..weights.formats import hollow, rebuilt
from ..weights.inputs import Weights
from .prebuild import unpacked_forms


class TraceInput:
    """It serves one trace, which may come after the model is gone, or in another process."""

    def __init__(
        self,
        structure: Structure,
        call: Call,
        weights: Weights,
        layouts: Sequence[Layout],
        host: Host,
        fusions: tuple[str, ...],
    ) -> None:
        """`layouts` are those of the call's tensors, and then of the weights."""
        self.host, self.layouts = host, layouts
        self.fusions, self.unpacked = fusions, unpacked_forms(weights.given)
        self._packages = structure.packages
        self.refusals: list[str] = []  # its seals and its recorder write to it
        self.weight_shapes = [list(weight.shape) for weight in weights.tensors]
        self.call = call.with_tensors([torch.empty(x.shape, device="meta") for x in call.tensors])
        self.call.hidden = [hidden._replace(value=None) for hidden in call.hidden]

        self._weights = hollow(weights.traced)
        self._twin = structure.twin(self._weights, self.refusals)
        widths = {c.name: getattr(m, "out_features", None) for m, c in structure.callouts.items()}
        for module in self._twin.modules():
            if isinstance(module, OpaqueLinear):  # its callout refers to the real layer
                name = module.callout.name
                module.callout = linear_callout(name, SimpleNamespace(out_features=widths[name]))

    @cached_property
    def recorder(self) -> Recorder:
        """It is made by the process that traces, since it holds the state that it finds there."""
        recorder = Recorder(self.host, self._packages, Purpose.TRACE)
        recorder.refusals = self.refusals
        return recorder

    def twin(self, tensors: Sequence[Tensor]) -> nn.Module:
        weights = rebuilt(self._weights, tensors)
        for table, name, index in self._gaps:
            table[name] = weights[index]
        return self._twin

    @cached_property
    def _gaps(self) -> list[tuple[dict[str, Any], str, int]]:
        """Where each weight goes."""
        numbers = {id(weight): index for index, weight in enumerate(self._weights)}
        return [
            (table, name, numbers[id(value)])
            for module in self._twin.modules()
            for table in (vars(module), *modules.tables(module))
            for name, value in table.items()
            if id(value) in numbers
        ]
