"""All that a trace needs of a block's call, kept without its weights and activations."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .callouts import OpaqueLinear, linear_callout
from .compiler import modules
from .provenance import Recorder
from .request import Request


class _Gap(NamedTuple):
    """Stands where a weight belongs."""

    weight: int


class Blueprint:
    """It serves one trace, which may come after the model is gone."""

    def __init__(self, request: Request) -> None:
        structure = request.structure
        self.host, self.layouts = request.host, request.layouts
        self.slots, self.fusions = len(structure.slots), request.fusions
        self.recorder = Recorder(request.host, structure.packages)
        self.weight_shapes = [list(weight.shape) for weight in request.weights]
        shapes = [torch.empty(tensor.shape, device="meta") for tensor in request.call.tensors]
        self.call = request.call.with_tensors(shapes)
        self.call.hidden = [hidden._replace(value=None) for hidden in request.call.hidden]

        gaps: list[Any] = [_Gap(index) for index in range(self.slots)]
        self._twin = structure.twin(gaps, self.recorder.refusals)
        widths = {c.name: getattr(m, "out_features", None) for m, c in structure.callouts.items()}
        self._gaps: list[tuple[dict[str, Any], str, int]] = []
        for module in self._twin.modules():
            for table in (vars(module), *modules.tables(module)):
                self._gaps += [(table, n, v.weight) for n, v in table.items() if type(v) is _Gap]
            if isinstance(module, OpaqueLinear):  # its callout refers to the real layer
                name = module.callout.name
                module.callout = linear_callout(name, SimpleNamespace(out_features=widths[name]))

    def twin(self, weights: Sequence[Tensor]) -> nn.Module:
        for table, name, index in self._gaps:
            table[name] = weights[index]
        return self._twin
