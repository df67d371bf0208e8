"""The VAE Speedup node."""

from typing import Any

from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat


class VaeSpeedup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.tolerant(
            io.Schema,
            node_id="WarmstartVaeSpeedup",
            display_name="VAE Speedup",
            category=schemas.CATEGORY,
            description=(
                "Decodes and encodes faster and in less memory. An image that does not fit runs "
                "in strips, without seams. New sizes compile nothing."
            ),
            search_aliases=["warmstart", "speed up vae", "fast decode", "compile vae"],
            inputs=[
                io.Vae.Input("vae", tooltip="The VAE to speed up. It is left unchanged."),
                schemas.tolerant(
                    io.Boolean.Input,
                    "measure",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "Times both ways on first use, and keeps the faster. "
                        "Off, Warmstart's is used whenever it gives the right result."
                    ),
                ),
            ],
            outputs=[io.Vae.Output(tooltip="An ordinary VAE that runs faster.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, vae: Any, measure: bool = True) -> io.NodeOutput:
        options = Options.resolve()

        def attach() -> Any:
            from .attach.vae import attach

            return attach(vae, options, getattr(cls.hidden, "unique_id", None), measure=measure)

        return io.NodeOutput(compat.attached(compat.Capability.VAE, attach, vae))
