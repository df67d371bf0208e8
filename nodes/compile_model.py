"""The Compile Model node."""

from contextlib import suppress
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat
from .comfyui.services import services


class CompileModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.node(
            "WarmstartCompileModel",
            "Compile Model",
            description=(
                "Makes sampling faster. Each kind of model is compiled once and kept on disk; "
                "new prompts, sizes, LoRAs and checkpoints reuse it."
            ),
            aliases=["speed up", "accelerate", "torch compile"],
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. It is left unchanged."),
                schemas.when_input(),
                schemas.precision_input(),
            ],
            outputs=[io.Model.Output(tooltip="An ordinary MODEL that samples faster.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> None:
        """ComfyUI asks before it loads anything. With an empty store, workers start meanwhile."""
        if not compat.problem():
            with suppress(*compat.CHANGES):  # `execute` reports what has changed
                services.engine.expect(None, comfy.model_management.get_torch_device())

    @classmethod
    def execute(cls, model: Any, when: str = "auto", precision: str = "default") -> io.NodeOutput:
        options = Options.resolve(when, precision=precision)

        def attach() -> Any:
            from .attach.sampler import attach

            return attach(model, options, schemas.id_of(cls))

        return io.NodeOutput(compat.attached(compat.Capability.SAMPLING, attach, model))
