"""The Compile ControlNet node."""

from typing import Any

from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat


class CompileControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.tolerant(
            io.Schema,
            node_id="WarmstartCompileControlNet",
            display_name="Compile ControlNet",
            category=schemas.CATEGORY,
            description=(
                "Makes a ControlNet faster. Put it between the loader and the node that applies "
                "it. New strengths, images and sizes compile nothing."
            ),
            search_aliases=["warmstart", "speed up controlnet", "accelerate controlnet"],
            inputs=[
                io.ControlNet.Input(
                    "control_net", tooltip="The ControlNet to speed up. It is left unchanged."
                ),
                schemas.when_input(),
            ],
            outputs=[io.ControlNet.Output(tooltip="An ordinary CONTROL_NET that runs faster.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, control_net: Any, when: str = "auto") -> io.NodeOutput:
        options = Options.resolve(when)

        def attach() -> Any:
            from .attach.controlnet import attach

            return attach(control_net, options, getattr(cls.hidden, "unique_id", None))

        return io.NodeOutput(compat.attached(compat.Capability.CONTROLNET, attach, control_net))
