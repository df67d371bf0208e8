"""Decides whether this ComfyUI is one whose internals we know. If not, models run uncompiled."""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warmstart import toolchain
from warmstart.errors import Unsupported, summary

OLDEST = "0.30.0"
# What we call, with the parameters that we pass by position or by name.
_FUNCTIONS = {
    "comfy.ops:cast_bias_weight": "s input dtype device bias_dtype",
    "comfy.model_management:get_offload_stream": "device",
    "comfy.model_management:LoadedModel.model_unload": "self memory_to_free",
    "comfy.model_patcher:ModelPatcher.is_dynamic": "self",
    "comfy.patcher_extension:add_wrapper_with_key": "wrapper_type key wrapper",
}
_FOR_DYNAMIC_VRAM = {
    "comfy.ops:cast_modules_with_vbar": "comfy_modules dtype device bias_dtype non_blocking",
    "comfy.model_prefetch:cleanup_prefetched_modules": "comfy_modules",
}


def can_attach(what: str) -> bool:
    """Says in the log why not."""
    if reason := toolchain.torch_problem() or problem():
        logging.warning("Warmstart: %s: %s.", what, reason)
    return reason is None


@functools.cache
def problem() -> str | None:
    for name, parameters in _FUNCTIONS.items():
        if difference := _difference(name, parameters.split()):
            return _explain(difference)
    if getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False):
        for name, parameters in _FOR_DYNAMIC_VRAM.items():
            if difference := _difference(name, parameters.split()):
                return f"{_explain(difference)}, or start ComfyUI with --disable-dynamic-vram"
    try:
        for module in ("attachment", "control", "vae"):
            importlib.import_module(f"{__package__}.{module}")
    except (ImportError, AttributeError) as error:
        return _explain(summary(error))
    return None


def _difference(name: str, parameters: list[str]) -> str | None:
    module, _, path = name.partition(":")
    try:
        function: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return f"{module}.{path} is missing"
    if list(inspect.signature(function).parameters)[: len(parameters)] != parameters:
        return f"{module}.{path} takes other arguments"
    return None


def _explain(difference: str) -> str:
    try:
        version = importlib.import_module("comfyui_version").__version__
        old = _numbers(version) < _numbers(OLDEST)
    except (ImportError, AttributeError, ValueError):
        version, old = "of an unknown version", False
    if old:
        return f"ComfyUI {version} is too old ({difference}). Update it to {OLDEST} or later"
    return f"the internals of ComfyUI {version} have changed ({difference}). Update Warmstart"


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


@contextmanager
def relying_on_internals() -> Iterator[None]:
    """For the changes that no signature shows."""
    try:
        yield
    except (AttributeError, TypeError, KeyError, ValueError) as error:
        raise Unsupported(_explain(summary(error))) from error
