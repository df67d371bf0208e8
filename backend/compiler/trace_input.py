"""All that a trace needs of a block's call, kept without its weights and activations."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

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
    """It serves one trace, which may come after the model is gone."""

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
        self.recorder = Recorder(host, structure.packages, fake=True)
        self.weight_shapes = [list(weight.shape) for weight in weights.tensors]
        self.call = call.with_tensors([torch.empty(x.shape, device="meta") for x in call.tensors])
        self.call.hidden = [hidden._replace(value=None) for hidden in call.hidden]

        self._weights = hollow(weights.traced)
        numbers = {id(weight): index for index, weight in enumerate(self._weights)}
        self._twin = structure.twin(self._weights, self.recorder.refusals)
        widths = {c.name: getattr(m, "out_features", None) for m, c in structure.callouts.items()}
        self._gaps: list[tuple[dict[str, Any], str, int]] = []
        for module in self._twin.modules():
            for table in (vars(module), *modules.tables(module)):
                self._gaps += [
                    (table, n, numbers[id(v)]) for n, v in table.items() if id(v) in numbers
                ]
            if isinstance(module, OpaqueLinear):  # its callout refers to the real layer
                name = module.callout.name
                module.callout = linear_callout(name, SimpleNamespace(out_features=widths[name]))

    def twin(self, tensors: Sequence[Tensor]) -> nn.Module:
        weights = rebuilt(self._weights, tensors)
        for table, name, index in self._gaps:
            table[name] = weights[index]
        return self._twin
