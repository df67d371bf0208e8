"""The Compile Model node."""

from typing import Any

from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat


class CompileModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.tolerant(
            io.Schema,
            node_id="WarmstartCompileModel",
            display_name="Compile Model",
            category=schemas.CATEGORY,
            description=(
                "Makes sampling faster. Each kind of model is compiled once and kept on disk; "
                "new prompts, sizes, LoRAs and checkpoints reuse it."
            ),
            search_aliases=["warmstart", "speed up", "accelerate", "torch compile"],
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. It is left unchanged."),
                schemas.when_input(),
                schemas.precision_input(),
            ],
            outputs=[io.Model.Output(tooltip="An ordinary MODEL that samples faster.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, when: str = "auto", precision: str = "default") -> io.NodeOutput:
        options = Options.resolve(when, precision=precision)

        def attach() -> Any:
            from .attach.sampler import attach

            return attach(model, options, getattr(cls.hidden, "unique_id", None))

        return io.NodeOutput(compat.attached(compat.Capability.SAMPLING, attach, model))
