"""The Switch LoRA node."""

import logging
import math
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat
from .comfyui.compat import Capability
from .comfyui.file_changes import FileChanges
from .comfyui.listener import LineState
from .comfyui.progress import Progress
from .comfyui.services import services

NONE = "None"
_files = FileChanges("loras")


class SwitchLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.tolerant(
            io.Schema,
            node_id="WarmstartSwitchLora",
            display_name="Switch LoRA",
            category=schemas.CATEGORY,
            description=(
                "Applies a LoRA like Load LoRA does, but changes between recent ones in a moment "
                "and refuses one that does not fit the model. Chain it for several."
            ),
            search_aliases=["warmstart", "load lora", "lora loader", "swap lora"],
            inputs=[
                io.Model.Input("model", tooltip="The model to patch. It is left unchanged."),
                io.Clip.Input("clip", optional=True, tooltip="The text encoder to patch, if any."),
                io.Combo.Input(
                    "lora_name",
                    options=[NONE, *folder_paths.get_filename_list("loras")],
                    tooltip="The LoRA. None passes the model and the text encoder through.",
                ),
                _strength("strength_model", "model"),
                _strength("strength_clip", "text encoder"),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the LoRA."),
                io.Clip.Output(tooltip="The text encoder with the LoRA, if one is connected."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, lora_name: object = None) -> bool | str:
        try:
            _find(lora_name)
        except FileNotFoundError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, lora_name: object = None, **_: object) -> object:
        """The node runs again when its file is overwritten."""
        if lora_name == NONE:
            return NONE
        return _files.fingerprint(None if lora_name is None else _listed(lora_name) or "")

    @classmethod
    def execute(
        cls,
        model: Any,
        lora_name: object,
        strength_model: float = 1.0,
        strength_clip: float = 1.0,
        clip: Any = None,
    ) -> io.NodeOutput:
        if not math.isfinite(strength_model + strength_clip):
            raise ValueError("Warmstart: a LoRA's strength must be a finite number.")
        options, path = Options.resolve(), _find(lora_name)
        patched, warning, line = model, None, "No LoRA"
        if path is not None and (strength_model != 0 or (clip is not None and strength_clip != 0)):
            _files.note(str(_listed(lora_name)))
            strengths = strength_model, strength_clip
            patched, clip, warning = _apply(path, str(lora_name), model, clip, *strengths)
            line = f"Applied {path.name}"
        if warning:
            logging.warning("Warmstart: %s", warning)

        def attach() -> Any:
            from .attach.sampler import attach_switching

            switching = attach_switching(patched, options)
            progress = Progress(getattr(cls.hidden, "unique_id", None))
            progress.show(warning or line, LineState.PARTIAL if warning else LineState.READY)
            if warning:
                services.engine.status.note(warning)
            return switching

        return io.NodeOutput(compat.attached(Capability.SWITCHING, attach, patched), clip)


def _apply(
    path: Path, name: str, model: Any, clip: Any, *strengths: float
) -> tuple[Any, Any, str | None]:
    from .lora.apply import apply, apply_as_stock, try_reading
    from .lora.cache import LoraCache
    from .lora.files import BadLora

    if compat.capabilities.is_on(Capability.LORA_FILES):
        try:
            return apply(services.ram_cache(LoraCache).get(path, name), model, clip, *strengths)
        except BadLora:  # unless a good file fails too
            if compat.capabilities.confirm(Capability.LORA_FILES, try_reading):
                raise
        except compat.CHANGES as error:
            compat.capabilities.tell(Capability.LORA_FILES, error)
    return *apply_as_stock(_listed(name), model, clip, *strengths), None


def _strength(name: str, target: str) -> Any:
    tooltip = f"How strongly the LoRA changes the {target}. It may be negative."
    return io.Float.Input(
        name, default=1.0, min=-100.0, max=100.0, step=0.01, optional=True, tooltip=tooltip
    )


def _listed(name: object) -> object:
    """As ComfyUI's list spells it, if it is there. Windows' separators do on any system."""
    listed, spelt = folder_paths.get_filename_list("loras"), str(name).replace("\\", "/")
    if name in listed:
        return name
    return next((known for known in listed if known.replace("\\", "/") == spelt), None)


def _find(name: object) -> Path | None:
    """Only a name from ComfyUI's list leads to a file."""
    if name is None or name == NONE:
        return None
    listed = _listed(name)
    if (path := listed and folder_paths.get_full_path("loras", listed)) is None:
        raise FileNotFoundError(f"Warmstart: there is no LoRA {name!r:.300} in the loras folder.")
    return Path(str(path))
