"""What the engine asks of the program that owns the model, in six small parts.

Each part's defaults suit plain PyTorch. A host replaces the parts that differ.
"""

import torch

from .allocations import Allocations
from .code import Code
from .jobs import Jobs
from .layers import Layers
from .memory import Memory
from .weights import WeightSource


class Host:
    """One model on one device, for one sampling run."""

    #: What users call this kind of model. It names entries in the store, and is no part of a key.
    family = ""

    def __init__(self, device: torch.device, compute_dtype: torch.dtype | None = None) -> None:
        """`compute_dtype` is what the model's layers cast fp8 weights to, if they do."""
        self.device, self.compute_dtype = device, compute_dtype
        self.layers, self.code, self.weights = Layers(), Code(), WeightSource()
        self.memory, self.allocations, self.jobs = Memory(device), Allocations(), Jobs()

    def worker_settings(self) -> dict[str, dict[str, object]]:
        """What a worker sets before it imports the model's code, by "module:object" and attribute.

        A setting that is missing here costs time, never a result: guards then refuse its trace.
        """
        return {}
