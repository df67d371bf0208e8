"""The families whose steps are replayed. Any other model has only its blocks compiled."""

from comfy.cldm.cldm import ControlNet
from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
from comfy.ldm.flux.model import Flux
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from torch import nn

from warmstart.families import Family

from . import unet_rewrites

_TUNED = {
    UNetModel: Family("UNet", (BasicTransformerBlock,), unet_rewrites.ALL, replayable=True),
    ControlNet: Family("UNet", (BasicTransformerBlock,), unet_rewrites.ALL, replayable=True),
    Flux: Family("Flux", (DoubleStreamBlock, SingleStreamBlock), replayable=True),
    QwenImageTransformer2DModel: Family("Qwen-Image", replayable=True),
}


def family_of(model: nn.Module | None) -> Family:
    # The exact type: a subclass can do anything in its step.
    return _TUNED.get(type(model), Family())
