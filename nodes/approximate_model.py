"""The Approximate Model node."""

from typing import Any

from comfy_api.latest import io

from warmstart.approximate import levels

from . import schemas
from .comfyui import compat


class ApproximateModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = (
            "light leaves about three quarters of the work, medium a half and strong a third. "
            "Compare, in the Warmstart panel, shows what each one does to your picture."
        )
        return schemas.node(
            "WarmstartApproximateModel",
            "Approximate Model",
            description=(
                "Makes sampling several times faster, and changes the picture. Some steps are "
                "forecast from earlier ones. It works with and without Compile Model."
            ),
            aliases=["step cache", "skip steps", "forecast", "sparse attention", "speed up"],
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. It is left unchanged."),
                io.Combo.Input(
                    "level", options=list(levels.LEVELS), default=levels.DEFAULT, tooltip=tooltip
                ),
            ],
            outputs=[io.Model.Output(tooltip="A MODEL that samples faster, and not exactly.")],
        )

    @classmethod
    def execute(cls, model: Any, level: str = levels.DEFAULT) -> io.NodeOutput:
        levels.checked(level)

        def attach() -> Any:
            from .attach.approximate import attach

            return attach(model, level, schemas.id_of(cls))

        return io.NodeOutput(compat.attached(compat.Capability.APPROXIMATING, attach, model))
