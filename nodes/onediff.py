"""Deprecated nodes under OneDiff's ids, so that workflows made for it run without it.

Their inputs have OneDiff's names and order, since a saved workflow lists its values by position.
"""

import sys
from typing import Any

import folder_paths
from comfy_api.latest import io

from . import schemas
from .comfyui.file_changes import FileChanges
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .vae_speedup import VaeSpeedup

_checkpoints = FileChanges("checkpoints")


class OldModelSpeedup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model", tooltip="The model to speed up."), _booster(), _inplace()]
        output = io.Model.Output(tooltip="An ordinary MODEL that samples faster.")
        return _schema("ModelSpeedup", "Model Speedup", "Compile Model", inputs, [output])

    @classmethod
    def execute(cls, model: Any, **_: object) -> io.NodeOutput:
        return io.NodeOutput(_run(CompileModel, cls, model))


class OldVaeSpeedup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Vae.Input("vae", tooltip="The VAE to speed up."), _booster(), _inplace()]
        output = io.Vae.Output(tooltip="An ordinary VAE that runs faster.")
        return _schema("VaeSpeedup", "VAE Speedup", "VAE Speedup", inputs, [output])

    @classmethod
    def execute(cls, vae: Any, **_: object) -> io.NodeOutput:
        return io.NodeOutput(_run(VaeSpeedup, cls, vae))


class OldControlnetSpeedup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        net = io.ControlNet.Input("control_net", tooltip="The ControlNet to speed up.")
        output = io.ControlNet.Output(tooltip="An ordinary CONTROL_NET that runs faster.")
        names = "ControlnetSpeedup", "ControlNet Speedup", "Compile ControlNet"
        return _schema(*names, [net, _inplace(), _booster()], [output])

    @classmethod
    def execute(cls, control_net: Any, **_: object) -> io.NodeOutput:
        return io.NodeOutput(_run(CompileControlNet, cls, control_net))


class OldCheckpointLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folder_paths.get_filename_list("checkpoints")
        inputs = [
            io.Combo.Input("ckpt_name", options=files, tooltip="The checkpoint to load."),
            io.Combo.Input(
                "vae_speedup", options=["disable", "enable"], tooltip="Also speeds up the VAE."
            ),
            _booster(),
        ]
        outputs = [
            io.Model.Output(tooltip="An ordinary MODEL that samples faster."),
            io.Clip.Output(tooltip="The text encoder, as it is."),
            io.Vae.Output(tooltip="The VAE, sped up if that is enabled."),
        ]
        names = "OneDiffCheckpointLoaderSimple", "Load Checkpoint"
        return _schema(*names, "Load Checkpoint and Compile Model", inputs, outputs)

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: object = None, **_: object) -> object:
        return _checkpoints.fingerprint(ckpt_name)

    @classmethod
    def execute(cls, ckpt_name: str, vae_speedup: str, **_: object) -> io.NodeOutput:
        _checkpoints.note(ckpt_name)
        model, clip, vae = _registered()["CheckpointLoaderSimple"]().load_checkpoint(ckpt_name)[:3]
        if vae_speedup == "enable":
            vae = _run(VaeSpeedup, cls, vae)
        return io.NodeOutput(_run(CompileModel, cls, model), clip, vae)


_NODES = {
    "ModelSpeedup": OldModelSpeedup,
    "VaeSpeedup": OldVaeSpeedup,
    "ControlnetSpeedup": OldControlnetSpeedup,
    "OneDiffCheckpointLoaderSimple": OldCheckpointLoader,
}


def unclaimed_nodes() -> list[type[io.ComfyNode]]:
    """OneDiff keeps its ids if it was loaded first, and takes them over if it is loaded later."""
    return [node for node_id, node in _NODES.items() if node_id not in _registered()]


def _registered() -> dict[str, Any]:
    return getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {})


def _run(successor: Any, old: type[io.ComfyNode], given: Any) -> Any:
    """As the old node, so that the status line is shown on it."""
    return successor.execute.__func__(old, given).args[0]


def _schema(
    node_id: str, name: str, successor: str, inputs: list[Any], outputs: list[Any]
) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=f"{name} (was OneDiff)",
        category=f"{schemas.CATEGORY}/from OneDiff",
        description=f"Runs a workflow that was made for OneDiff. In new ones, use {successor}.",
        is_deprecated=True,
        inputs=inputs,
        outputs=outputs,
        hidden=[io.Hidden.unique_id],
    )


def _booster() -> Any:
    tooltip = "Ignored. Warmstart has no boosters."
    return io.Custom("CUSTOM_BOOSTER").Input("custom_booster", optional=True, tooltip=tooltip)


def _inplace() -> Any:
    tooltip = "Ignored. Warmstart never changes its input."
    return schemas.tolerant(
        io.Boolean.Input, "inplace", default=True, optional=True, advanced=True, tooltip=tooltip
    )
