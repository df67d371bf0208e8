"""ComfyUI, as the engine sees it. Its layers and weights have a package of their own."""

from typing import Any

import torch

from warmstart.host import Host

from ..comfyui.progress import Progress
from ..weights.layers import ComfyLayers
from ..weights.source import ComfyWeights
from .code import ComfyCode
from .jobs import ComfyJobs
from .memory import ComfyMemory


class ComfyHost(Host):
    def __init__(self, patcher: Any, dtype: torch.dtype | None, progress: Progress) -> None:
        super().__init__(patcher.load_device, dtype)
        self.family = family_name(patcher)
        self.layers, self.code = ComfyLayers(), ComfyCode(patcher)
        self.weights = ComfyWeights(patcher, self)
        self.memory, self.jobs = ComfyMemory(self.device), ComfyJobs(progress)


def family_name(patcher: Any) -> str:
    """ComfyUI's own name for the architecture, such as SD15, SDXL, Flux or ControlNet."""
    return type(getattr(patcher.model, "model_config", patcher.model)).__name__
