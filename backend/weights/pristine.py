"""Optional copies of weights as they are without any LoRA, from which a switch starts afresh."""

import weakref
from collections.abc import Sequence

from torch import Tensor


class PristineWeights:
    """A copy is valid for as long as the layer still has the `sources` that it was loaded from."""

    def __init__(self) -> None:
        self._layers: dict[str, tuple[list[weakref.ref[Tensor]], list[Tensor]]] = {}
        self.bytes = 0

    def find(self, layer: str, sources: Sequence[Tensor]) -> list[Tensor] | None:
        known, copies = self._layers.get(layer, ([], None))
        same = [id(source()) for source in known] == list(map(id, sources))
        return copies if same else None

    def keep(self, layer: str, sources: Sequence[Tensor], loaded: Sequence[Tensor]) -> None:
        copies = [tensor.clone() for tensor in loaded]
        _, replaced = self._layers.get(layer, ([], []))
        self._layers[layer] = [weakref.ref(source) for source in sources], copies
        self.bytes += sum(t.nbytes for t in copies) - sum(t.nbytes for t in replaced)

    def release(self) -> None:
        self._layers, self.bytes = {}, 0
