"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

from comfy_api.latest import ComfyExtension, io

from . import routes
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .switch_lora import SwitchLora
from .vae_speedup import VaeSpeedup


class WarmstartExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        routes.register()  # here, since an old ComfyUI never calls `on_load`
        return [CompileModel, SwitchLora, CompileControlNet, VaeSpeedup]
