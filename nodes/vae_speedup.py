"""The VAE Speedup node."""

from typing import Any

from comfy_api.latest import io

from warmstart.base.options import Options

from . import schemas
from .comfyui import compat

_MEASURE = (
    "Times both ways on first use, and keeps the faster. "
    "Off, Warmstart's is used whenever it gives the right result."
)


class VaeSpeedup(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.node(
            "WarmstartVaeSpeedup",
            "VAE Speedup",
            description=(
                "Decodes and encodes faster and in less memory. An image that does not fit runs "
                "in strips, without seams. New sizes compile nothing."
            ),
            aliases=["speed up vae", "fast decode", "compile vae"],
            inputs=[
                io.Vae.Input("vae", tooltip="The VAE to speed up. It is left unchanged."),
                schemas.advanced(
                    io.Boolean.Input("measure", default=True, optional=True, tooltip=_MEASURE)
                ),
            ],
            outputs=[io.Vae.Output(tooltip="An ordinary VAE that runs faster.")],
        )

    @classmethod
    def execute(cls, vae: Any, measure: bool = True) -> io.NodeOutput:
        options = Options.resolve()

        def attach() -> Any:
            from .attach.vae import attach

            return attach(vae, options, schemas.id_of(cls), measure=measure)

        return io.NodeOutput(compat.attached(compat.Capability.VAE, attach, vae))
