"""Applies a LoRA to clones of a MODEL and a CLIP, or says why it does not belong to them."""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import comfy.lora
import torch
from safetensors.torch import save_file

from ..comfyui.compat import Differs
from .cache import Lora
from .files import BadLora
from .match import Fit, fit

# An inpainting or video variant of a model differs in a layer or two, and still takes its LoRAs.
_MOST_MISFITS = 0.05
_TEXT_KEY = re.compile(r"lora_(prior_)?te|text_encoder")
_NOTHING = Fit({}, set(), [])


def apply(
    lora: Lora, model: Any, clip: Any, strength_model: float, strength_clip: float
) -> tuple[Any, Any, str | None]:
    """The MODEL, the CLIP and a warning. What the LoRA does not change is returned as it is."""
    for_model = lora.fit(model.model, comfy.lora.model_lora_keys_unet)
    for_clip = _NOTHING
    if clip is not None:
        for_clip = lora.fit(clip.cond_stage_model, comfy.lora.model_lora_keys_clip)
    warning = _judge(lora, for_model, for_clip, type(model.model.model_config).__name__, clip)

    if for_model.patches and strength_model != 0:
        model = model.clone()
        model.add_patches(for_model.patches, strength_model)
        if lora.metadata:
            model.set_attachments("lora_metadata", lora.metadata)
    # A patched clone would be loaded again, and every prompt encoded again.
    if for_clip.patches and strength_clip != 0:
        clip = clip.clone()
        clip.add_patches(for_clip.patches, strength_clip)
        if lora.metadata:
            clip.patcher.set_attachments("lora_metadata", lora.metadata)
    return model, clip, warning


def apply_as_stock(name: object, model: Any, clip: Any, *strengths: float) -> tuple[Any, Any]:
    """By ComfyUI's own Load LoRA."""
    node = sys.modules["nodes"].NODE_CLASS_MAPPINGS["LoraLoader"]
    model, clip = getattr(node(), node.FUNCTION)(model, clip, name, *strengths)
    return model, clip


def try_reading() -> None:
    """A file that is known to be good must be found to fit its layer."""
    halves = {"up": torch.ones(2, 1, device="cpu"), "down": torch.ones(1, 2, device="cpu")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.safetensors")
        save_file({f"layer.lora_{name}.weight": half for name, half in halves.items()}, path)
        lora = Lora(path, path.name)
    layer = torch.nn.Linear(2, 2, device="meta")
    if not fit(lora.content, layer, {"layer": "weight"}).patches:
        raise Differs("it reads no LoRA")


def _judge(lora: Lora, model: Fit, clip: Fit, architecture: str, given_clip: Any) -> str | None:
    unused = sorted(lora.content.keys() - model.used - clip.used)
    others = [key for key in unused if not _TEXT_KEY.match(key)]
    wrong = f"Warmstart: the LoRA {lora.name!r} is for another architecture than {architecture}"
    remedy = "Pick a LoRA that was made for this model."
    for part, what in ((model, "model"), (clip, "text encoder")):
        named = len(part.misfits) + len(part.patches)
        if len(part.misfits) > _MOST_MISFITS * named:
            raise BadLora(
                f"{wrong}: {len(part.misfits)} of the {named} layers that it names have other "
                f"shapes in the {what}, such as {part.misfits[0]}. {remedy}"
            )
    if not lora.content:
        raise BadLora(f"Warmstart: the LoRA {lora.name!r} holds no weights.")
    if not model.patches and (others or (given_clip is not None and not clip.patches)):
        raise BadLora(
            f"{wrong}, or is no LoRA: none of its {len(lora.content)} keys matches the model. "
            f"One of them is {(others or unused)[0]}. {remedy}"
        )
    if not unused:
        return None
    counted = f"{len(unused)} of {len(lora.content)} keys of the LoRA {lora.name!r} were unused"
    if given_clip is None and not others:
        return f"{counted}: they are for a text encoder, and no CLIP is connected."
    if misfits := model.misfits + clip.misfits:
        return f"{counted}: {misfits[0]} has another shape in this model."
    return f"{counted}: the model has no layer for them. One is {(others or unused)[0]}."
