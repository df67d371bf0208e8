"""Makes this ComfyUI look to Warmstart like one that it has never seen. ComfyUI itself runs on."""

import functools
import json
import logging
import pkgutil
import sys
from contextlib import ExitStack
from types import ModuleType

import comfy.cli_args
import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models_base
import torch
from comfy.patcher_extension import WrappersMP

from . import node

_changes = ExitStack()
_loaded_with_the_plugin = set()


def _plugin():
    (name,) = (name for name in sys.modules if name.endswith(".nodes.comfyui.compat"))
    return name.removesuffix(".comfyui.compat")


def _start_afresh():
    """As in a new process, but for the compiled code."""
    package = _plugin()
    modules = {name for name in sys.modules if name.startswith(f"{package}.")}
    _loaded_with_the_plugin.update(() if _loaded_with_the_plugin else modules)
    for name in modules - _loaded_with_the_plugin:
        parent, _, last = name.rpartition(".")
        vars(sys.modules[parent]).pop(last, None)
        del sys.modules[name]
    services = sys.modules[f"{package}.comfyui.services"].services
    services.clear_ram_caches()  # which unpins the LoRAs
    services._ram_caches.clear()
    services.engine.status._messages.clear()
    sys.modules[f"{package}.comfyui.compat"].capabilities.__init__()


def _as_changed(name, how, value, asker):
    if not asker.f_globals.get("__name__", "").startswith(f"{_plugin()}."):
        return value
    if how == "removed":
        raise AttributeError(f"{name} is gone")
    return lambda *, something_new: value


def _change(path, how):
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    if isinstance(owner, ModuleType):

        def get(module):
            if name not in vars(module):
                raise AttributeError(name)
            return _as_changed(path, how, vars(module)[name], sys._getframe(1))

        changed = property(get, lambda module, value: vars(module).update({name: value}))
        _changes.callback(setattr, owner, "__class__", type(owner))
        owner.__class__ = type("Changed", (ModuleType,), {name: changed})
        return
    own = vars(owner)[name]

    class Method:
        def __get__(self, instance, kind):
            return _as_changed(path, how, own.__get__(instance, kind), sys._getframe(1))

    setattr(owner, name, Method())
    _changes.callback(setattr, owner, name, own)


@node("INT", path="STRING", how="STRING", number="INT")
def ChangeHost(path, how, number):
    """`how` is `removed`, or `changed` for other arguments. An earlier change is undone."""
    _changes.close()
    _start_afresh()
    if path:
        _change(path, how)
    return number


@node("*", value="*", number="INT")
def Fresh(value, number):
    """What follows it runs again for each number."""
    return value


@functools.cache
def _compiler():
    from comfy.ldm.minimax import model as h3

    from support.simulated import comfy_compiler

    has_gpu = comfy.model_management.get_torch_device().type == "cuda"
    compiler = comfy_compiler.on_gpu() if has_gpu else comfy_compiler.on_cpu(setattr)
    compiler.install(setattr)
    compiler.around_steps(setattr, h3.MiniMaxH3Model, h3.FinalLayer)
    compiler.around_block_loops(setattr)
    return compiler


@node("INT", on="BOOLEAN", number="INT")
def ComfyCompiler(on, number):
    """From now on ComfyUI has the compiler of later releases. It logs what that has counted."""
    counted = _compiler().counted
    logging.info("The compiler counted %s", json.dumps(counted))
    counted.clear()
    comfy.cli_args.args.disable_comfy_compiler = not on
    return number


@node("MODEL", width="INT", depth="INT", cached="BOOLEAN")
def CachedPrefixModel(width, depth, cached):
    """Loaded as ComfyUI loads a file. It takes the latents and prompts of Flux."""
    from support.seeded import cached_prefix

    device = comfy.model_management.get_torch_device()
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    config = comfy.supported_models_base.BASE({})
    config.unet_config = {"width": width, "depth": depth, "dtype": dtype}
    config.latent_format = comfy.latent_formats.Flux()
    base = comfy.model_base.BaseModel(
        config, comfy.model_base.ModelType.FLUX, unet_model=cached_prefix.Model
    )
    patcher = comfy.model_patcher.CoreModelPatcher(base, device, torch.device("cpu"))
    weights = cached_prefix.weights(**config.unet_config)
    base.load_model_weights(weights, assign=patcher.is_dynamic())

    def with_new_caches(executor, *args, **kwargs):
        base.diffusion_model.caches = [] if cached else None
        try:
            return executor(*args, **kwargs)
        finally:
            base.diffusion_model.caches = None

    patcher.add_wrapper(WrappersMP.OUTER_SAMPLE, with_new_caches)
    return patcher


@node("MODEL", model="MODEL")
def KeepAcrossBlocks(model):
    """Lets go of each block's result of attention in the next, which no recording survives."""

    def attend(function, *args, **kwargs):
        kept[:] = [function(*args, **kwargs) * 0.5]
        return kept[0]

    clone, kept = model.clone(), []
    clone.model_options["transformer_options"]["optimized_attention_override"] = attend
    return clone
