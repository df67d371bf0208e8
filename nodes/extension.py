"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

from comfy_api.latest import ComfyExtension, io

from . import onediff
from .approximate_model import ApproximateModel
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .load_compiled_cache import LoadCompiledCache
from .panel import routes
from .panel.waypoint import Waypoint
from .switch_lora import SwitchLora
from .vae_speedup import VaeSpeedup


class WarmstartExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        routes.register()  # here, since an old ComfyUI never calls `on_load`
        compilers: list[type[io.ComfyNode]] = [
            CompileModel, ApproximateModel, LoadCompiledCache, CompileControlNet, VaeSpeedup,
            *onediff.unclaimed_nodes(),
        ]  # fmt: skip
        for node in compilers:
            # Its result reports to the node that made it, so ComfyUI must not give it to another.
            node.NOT_IDEMPOTENT = True
        return [*compilers, SwitchLora, Waypoint]
