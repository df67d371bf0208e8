"""A node pack for the benchmark of whole jobs. It times every node, and loads tiny encoders."""

import time

import comfy.model_management as mm
import execution
import folder_paths
import torch
from aiohttp import web
from server import PromptServer

from support.seeded import text_encoders

_run_node, _ON_GPU = execution.get_output_data, mm.get_torch_device().type == "cuda"
_noted = []


async def _timed_node(job, number, node, *args, **kwargs):
    """ComfyUI waits for the GPU after each node anyway."""
    start = time.perf_counter()
    result = await _run_node(job, number, node, *args, **kwargs)
    if _ON_GPU:
        torch.cuda.synchronize()
    _noted.append({"node": type(node).__name__, "ms": (time.perf_counter() - start) * 1000})
    return result


execution.get_output_data = _timed_node


@PromptServer.instance.routes.get("/jobs/noted")
async def noted(_):
    """Since it was last asked."""
    answer, _noted[:] = list(_noted), []
    return web.json_response(answer)


class EmptyVram:
    """Unlike unloading, it leaves the weights in pinned RAM, which takes long to fill."""

    INPUT_TYPES = classmethod(lambda _: {"required": {}})
    IS_CHANGED = classmethod(lambda _: time.time())
    RETURN_TYPES, FUNCTION = ("*",), "run"

    def run(self):
        for patcher in filter(None, mm.loaded_models()):
            for pages in getattr(patcher.model, "dynamic_vbars", {}).values():
                pages.free_memory(pages.max_size)
        return (None,)


class UnloadAll(EmptyVram):
    """After unloading between jobs, ComfyUI cannot load a quantised encoder again on a CPU."""

    def run(self):
        mm.unload_all_models()
        return (None,)


class TinyEncoderLoader:
    INPUT_TYPES = classmethod(lambda _: {"required": {"clip_name": ("STRING", {})}})
    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    def run(self, clip_name):
        return (text_encoders.load(folder_paths.get_full_path("text_encoders", clip_name)),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (EmptyVram, UnloadAll, TinyEncoderLoader)}
