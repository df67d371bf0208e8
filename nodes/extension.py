"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

from comfy_api.latest import ComfyExtension, io

from . import routes
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .switch_lora import SwitchLora


class WarmstartExtension(ComfyExtension):
    async def on_load(self) -> None:
        routes.register()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [CompileModel, SwitchLora, CompileControlNet]
