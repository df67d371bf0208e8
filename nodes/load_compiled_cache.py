"""The Load Compiled Cache node."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from warmstart.base.errors import CacheMiss
from warmstart.base.options import Options
from warmstart.torchutil import toolchain

from . import schemas
from .comfyui import compat
from .comfyui.jobs import server
from .comfyui.services import services

AUTO = "auto"
_ON_MISS = ("run uncompiled", "stop")


class LoadCompiledCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.tolerant(
            io.Schema,
            node_id="WarmstartLoadCompiledCache",
            display_name="Load Compiled Cache",
            category=schemas.CATEGORY,
            description=(
                "Makes sampling faster with code that was compiled before, on this machine or on "
                "another. It takes the place of Compile Model, and never compiles."
            ),
            search_aliases=["warmstart", "load compiled", "load engine", "load graph"],
            inputs=[
                io.Model.Input("model", tooltip="The model to speed up. It is left unchanged."),
                io.Combo.Input(
                    "cache",
                    options=[AUTO, *_names()],
                    default=AUTO,
                    tooltip="What to load ahead of sampling. auto finds what suits the model.",
                ),
                io.Combo.Input(
                    "on_miss",
                    options=list(_ON_MISS),
                    default=_ON_MISS[0],
                    optional=True,
                    tooltip="What to do if the stored code does not fit. Both say what differs.",
                ),
                schemas.precision_input(),
            ],
            outputs=[io.Model.Output(tooltip="An ordinary MODEL that samples faster.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, cache: object = AUTO) -> bool:
        """A workflow from another machine may name a cache that this one lacks."""
        return True

    @classmethod
    def execute(
        cls, model: Any, cache: str = AUTO, on_miss: str = _ON_MISS[0], precision: str = "default"
    ) -> io.NodeOutput:
        stop = on_miss == "stop"
        options = Options.resolve("background", precision=precision)
        options = replace(options, on_miss="stop" if stop else "eager")

        def attach() -> Any:
            from .attach.sampler import attach

            if options.uses("regions") and (miss := _load(model, str(cache))):
                if stop:
                    raise CacheMiss(miss)
                services.engine.status.say_once(f"{miss}. Any other stored code that fits is used.")
            return attach(model, options, getattr(cls.hidden, "unique_id", None))

        result = compat.attached(compat.Capability.SAMPLING, attach, model)
        if stop and result is model:
            raise CacheMiss(compat.problem() or "this ComfyUI cannot run compiled models")
        return io.NodeOutput(result)


def _load(patcher: Any, name: str) -> str | None:
    """For `auto`, only sampling shows what is missing: another family's code may fit too."""
    from warmstart.store import manifest
    from warmstart.torchutil import environment

    from .host import family_name
    from .host.code import ComfyCode

    device, caches = patcher.load_device, services.engine.caches
    if name != AUTO:
        return caches.load(name, device, ComfyCode.version)
    dtype = getattr(patcher.model, "get_dtype_inference", str)()
    name = manifest.cache_name(family_name(patcher), str(dtype), environment.machine(device))
    caches.load(name, device, ComfyCode.version)
    return None


def _names() -> list[str]:
    """ComfyUI also asks while it starts, when nobody sees the answer and the disk can wait."""
    if not hasattr(server(), "port") or toolchain.torch_problem():
        return []
    return services.engine.caches.names()
