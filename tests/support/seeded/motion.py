"""A motion module in AnimateDiff's layout, and the smallest UNet that takes one."""

from unittest.mock import patch

import torch

from . import models

UNET, MODULE = "small_wide_deep", "small_motion"


def _block(width):
    inner = "transformer_blocks.0"
    square = ["proj_in", "proj_out"] + [f"{inner}.attention_blocks.{n}.to_out.0" for n in (0, 1)]
    norms = ["norm", *(f"{inner}.{name}" for name in ("norms.0", "norms.1", "ff_norm"))]
    weights = dict.fromkeys(square, (width, width)) | dict.fromkeys(norms, (width,))
    weights[f"{inner}.ff.net.0.proj"] = (8 * width, width)
    weights[f"{inner}.ff.net.2"] = (width, 4 * width)
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    for attention in (f"{inner}.attention_blocks.{n}" for n in (0, 1)):
        shapes |= {f"{attention}.to_{x}.weight": (width, width) for x in "qkv"}
        shapes[f"{attention}.pos_encoder.pe"] = (1, 32, width)
    return shapes


def _module():
    """Its widths are fixed, but it may do without the half for the way up."""
    return {
        f"down_blocks.{level}.motion_modules.{n}.temporal_transformer.{name}": shape
        for level, width in enumerate((320, 640, 1280, 1280))
        for n in (0, 1)
        for name, shape in _block(width).items()
    }


def write(root):
    files = {
        UNET: ("diffusion_models", lambda: models._unet([1, 2, 4, 4], 2, [1, 0, 0, 0], -1)),
        MODULE: ("animatediff_models", _module),
    }
    with patch.dict(models.FILES, {name: (*it, torch.float16) for name, it in files.items()}):
        for name in files:
            models.write(root, name)
