"""ComfyUI, as the engine sees it. Its layers and weights have a package of their own."""

import sys
from typing import TYPE_CHECKING, Any

import torch

from warmstart.host import Host
from warmstart.torchutil.values import is_plain

from ..weights.layers import ComfyLayers
from ..weights.source import ComfyWeights
from .allocations import ComfyAllocations
from .code import ComfyCode
from .jobs import ComfyJobs
from .memory import ComfyMemory

if TYPE_CHECKING:  # a worker imports this package too, and ComfyUI's server would take it seconds
    from ..comfyui.progress import Progress


class ComfyHost(Host):
    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: "Progress") -> None:
        super().__init__(patcher.load_device, dtype)
        self.family = family_name(patcher)
        self.allocations = ComfyAllocations(self.device)
        self.layers, self.code = ComfyLayers(), ComfyCode(patcher, self.allocations)
        self.weights = ComfyWeights(patcher, self)
        self.memory, self.jobs = ComfyMemory(self.device), ComfyJobs(progress)

    def worker_settings(self) -> dict[str, dict[str, object]]:
        """The command line, from which ComfyUI picks its functions while it is imported."""
        given = getattr(getattr(sys.modules.get("comfy.cli_args"), "args", None), "__dict__", {})
        return {"comfy.cli_args:args": {n: value for n, value in given.items() if is_plain(value)}}


def family_name(patcher: Any) -> str:
    """ComfyUI's own name for the architecture, such as SD15, SDXL, Flux or ControlNet."""
    return type(getattr(patcher.model, "model_config", patcher.model)).__name__
