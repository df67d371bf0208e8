"""The Compile Model node."""

from typing import Any

from comfy_api.latest import io

from warmstart.options import Options

from . import compatibility, schemas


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
        if not compatibility.can_attach("the model runs uncompiled"):
            return io.NodeOutput(model)
        from .attachment import attach

        return io.NodeOutput(attach(model, options, getattr(cls.hidden, "unique_id", None)))
