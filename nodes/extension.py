"""Lists the nodes and adds the routes when ComfyUI loads the plugin."""

from comfy_api.latest import ComfyExtension, io

from . import head_start, routes
from .compile_controlnet import CompileControlNet
from .compile_model import CompileModel
from .load_compiled_cache import LoadCompiledCache
from .switch_lora import SwitchLora
from .vae_speedup import VaeSpeedup


class WarmstartExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        routes.register()  # here, since an old ComfyUI never calls `on_load`
        head_start.register()
        return [CompileModel, LoadCompiledCache, SwitchLora, CompileControlNet, VaeSpeedup]
