"""Copies a MODEL, a CONTROL_NET or a VAE in the ways that other packs do."""

import copy

import comfy.controlnet
import comfy.sd
from comfy.model_patcher import ModelPatcher

from . import node


class _OwnPatcher(ModelPatcher):
    pass


class _Wrapper:
    def __init__(self, inner):
        vars(self)["inner"] = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


@node("MODEL", model="MODEL", way="STRING")
def CopyModel(model, way):
    if way == "copy":
        return copy.copy(model)
    if way == "wrapper":
        return _Wrapper(model)
    made = _OwnPatcher(model.model, model.load_device, model.offload_device)
    made.parent = model  # or ComfyUI would take the model for leaked once this patcher is gone
    if way == "subclass":  # the fields that a patcher had before it had wrappers
        made.patches, made.object_patches = dict(model.patches), dict(model.object_patches)
        made.model_options = copy.deepcopy(model.model_options)
    return made


@node("CONTROL_NET", control_net="CONTROL_NET", way="STRING")
def CopyControlNet(control_net, way):
    if way == "deep":
        return control_net.deepclone_multigpu(control_net.load_device)
    made = comfy.controlnet.ControlNet(
        control_net.control_model, load_device=control_net.load_device,
        manual_cast_dtype=control_net.manual_cast_dtype,
    )  # fmt: skip
    control_net.copy_to(made)
    if way == "clone":
        made.control_model_wrapped = control_net.control_model_wrapped.clone()
    return made


@node("VAE", vae="VAE", way="STRING")
def CopyVae(vae, way):
    if way == "anew":
        vars(made := object.__new__(comfy.sd.VAE)).update(vars(vae))
        return made
    return {"copy": copy.copy, "deep": copy.deepcopy, "wrapper": _Wrapper}[way](vae)
