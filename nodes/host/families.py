"""The families whose steps are replayed. Any other model has only its blocks compiled."""

from torch import nn

from warmstart.model.families import Family

from ..comfyui.compat import Absent, class_named
from . import unet_rewrites

BasicTransformerBlock = class_named("comfy.ldm.modules.attention.BasicTransformerBlock")
DoubleStreamBlock = class_named("comfy.ldm.flux.layers.DoubleStreamBlock")
SingleStreamBlock = class_named("comfy.ldm.flux.layers.SingleStreamBlock")

_UNET = Family("UNet", (BasicTransformerBlock,), unet_rewrites.ALL, replayable=True)
_FAMILIES = {
    "comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel": _UNET,
    "comfy.cldm.cldm.ControlNet": _UNET,
    "comfy.ldm.flux.model.Flux": Family(
        "Flux", (DoubleStreamBlock, SingleStreamBlock), replayable=True
    ),
    "comfy.ldm.qwen_image.model.QwenImageTransformer2DModel": Family("Qwen-Image", replayable=True),
}
_TUNED = {
    class_named(path): family
    for path, family in _FAMILIES.items()
    if not any(issubclass(block, Absent) for block in family.regions)
}


def family_of(model: nn.Module | None) -> Family:
    # The exact type: a subclass can do anything in its step.
    return _TUNED.get(type(model), Family())
