"""How ComfyUI's releases differ, and which of our capabilities work on this one.

A version's number only says whether it is too old. Each capability is confirmed by trying it beside
ComfyUI's own way, and one that fails goes off alone, with a message. So every use of a name of
ComfyUI's must fail softly, which tests/e2e/test_other_hosts.py checks.

Releases after 0.33.0, up to 0.45, were read but never run. `recording` knows their compiler.
"""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from types import SimpleNamespace
from typing import Any, TypeVar

from packaging.version import InvalidVersion, Version
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warmstart.base.errors import Unsupported, is_out_of_memory, summary
from warmstart.base.swaps import Swap
from warmstart.torchutil import toolchain

from .services import services

OLDEST = "0.30.0"
_Result = TypeVar("_Result")
# What a call raises if its function is gone, takes other arguments or returns something else.
CHANGES = (AttributeError, ImportError, LookupError, TypeError, ValueError, AssertionError)

#: What ComfyUI keeps on a module to say where its weights are, besides all that begins with `_v_`.
_BOOKKEEPING = frozenset(
    {"_v", "_prefetch", "_pins", "_pin_state", "_comfy_graph", "seed_key"}
    | {"weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function"}
    | {"comfy_cast_weights", "prev_comfy_cast_weights", "comfy_force_cast_weights"}
    | {"comfy_patched_weights", "comfy_need_lazy_init_bias"}
    # A patcher keeps these on its outermost module, which for a ControlNet is the one we run.
    | {"dynamic_vbars", "dynamic_pins", "dynamic_patchers", "current_weight_patches_uuid"}
    | {"model_loaded_weight_memory", "model_offload_buffer_memory", "model_lowvram"}
    | {"lowvram_patch_counter"}
)


class Capability(Enum):
    """Each value says what happens without it."""

    SAMPLING = "models run uncompiled"
    APPROXIMATING = "Approximate Model does nothing"
    CONTROLNET = "ControlNets run uncompiled"
    VAE = "VAEs run as they are"
    BORROWING = "all that needs ComfyUI's weights runs uncompiled"
    PINNING = "weights are borrowed block by block, without CUDA graphs"
    BLOCK_UPLOADS = "weights that do not stay in VRAM arrive layer by layer"
    STREAMING = "weights that do not stay in VRAM are uploaded and merged ComfyUI's way"
    FORMATS = "ComfyUI runs some quantised layers itself"
    SKIPPING = "each job loads its model in full"
    SWITCHING = "a change of LoRA takes as long as without Warmstart"
    LORA_FILES = "Switch LoRA reads its files as Load LoRA does"
    KEEPING = "nothing is kept in VRAM between runs"
    MAKING_ROOM = "idle models do not make room for CUDA graphs and copies"
    RECORDING = "ComfyUI's own compiler is off for compiled models"
    PROMPTS = "prompts are uploaded in every step"
    BACKGROUND = "blocks are traced inside a run, not between jobs"
    PROGRESS = "nodes and the panel do not follow the running job"
    CANCELLING = "Cancel waits for the end of a step"


class Differs(Exception):
    """Our way and ComfyUI's own did not give the same."""


class Capabilities:
    def __init__(self) -> None:
        self.off: dict[Capability, str] = {}  # with the reason
        self._confirmed: set[tuple[Capability, object]] = set()
        self._verdicts: dict[object, Any] = {}

    def is_on(self, capability: Capability) -> bool:
        return capability not in self.off

    def is_confirmed(self, capability: Capability, case: object = None) -> bool:
        return (capability, case) in self._confirmed and self.is_on(capability)

    def confirm(
        self, capability: Capability, trial: Callable[[], object], case: object = None
    ) -> bool:
        """Runs `trial` once for each `case`. It passes unless it raises."""
        if (capability, case) not in self._confirmed:
            self.attempt(capability, trial, None)
            self._confirmed.add((capability, case))
        return self.is_on(capability)

    def attempt(
        self, capability: Capability, work: Callable[[], _Result], otherwise: _Result
    ) -> _Result:
        """For work that runs no other node's code, so that any failure is ComfyUI's or ours."""
        if not self.is_on(capability):
            return otherwise
        try:
            return work()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.turn_off(capability, error)
            return otherwise

    def verdict(
        self, capability: Capability, case: object, trial: Callable[[], _Result], otherwise: _Result
    ) -> _Result:
        """The remembered result of `trial`. A failure is told, and costs only this `case`."""
        if case not in self._verdicts:
            try:
                self._verdicts[case] = trial()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.tell(capability, error)
                self._verdicts[case] = otherwise
        result: _Result = self._verdicts[case]
        return result

    def turn_off(self, capability: Capability, error: Exception) -> None:
        self.off = {**self.off, capability: explain(error)}
        self.tell(capability, error)

    def tell(self, capability: Capability, error: Exception) -> None:
        services.engine.status.say_once(f"{capability.value}: {explain(error)}.")

    def require(self, capability: Capability) -> None:
        if not self.is_on(capability):
            raise Unsupported(self.off[capability])


capabilities = Capabilities()


def problem() -> str | None:
    """Why no node of ours can do anything here, if so."""
    if reason := toolchain.torch_problem():
        return reason
    try:
        old = Version(version()) < Version(OLDEST)
    except InvalidVersion:
        old = False
    return f"ComfyUI {version()} is too old. Update it to {OLDEST} or later" if old else None


def attached(capability: Capability, attach: Callable[[], _Result], given: _Result) -> _Result:
    """What a node returns: the result of `attach`, or what it was `given`."""
    if reason := problem():
        logging.warning("Warmstart: %s: %s.", capability.value, reason)
        return given
    return unless_changed(capability, attach, given)


def unless_changed(
    capability: Capability, work: Callable[[], _Result], otherwise: _Result
) -> _Result:
    """Nothing is turned off, since the cause may be this one model, from another pack's loader."""
    try:
        return work()
    except CHANGES as error:
        capabilities.tell(capability, error)
        return otherwise


@contextmanager
def relying_on_internals() -> Iterator[None]:
    """For work that also runs other nodes' patches, so that a failure turns nothing off."""
    try:
        yield
    except CHANGES as error:
        raise Unsupported(explain(error)) from error


@functools.cache
def version() -> str:
    return str(getattr(_module("comfyui_version"), "__version__", "of an unknown version"))


def class_named(path: str) -> type[Any]:
    """One of ComfyUI's, or if this release lacks it, a class of which there is no instance."""
    module, _, name = path.rpartition(".")
    return getattr(_module(module), name, None) or type(name, (Absent,), {})


class Absent:
    pass


def is_bookkeeping(attribute: str) -> bool:
    known = attribute in _BOOKKEEPING or attribute.startswith("_v_")
    return known or attribute.endswith("_comfy_model_dtype")


def end_prefetch(layers: Sequence[Any]) -> None:
    """Ends what `cast_modules_with_vbar` began."""
    clean_up = importlib.import_module("comfy.model_prefetch").cleanup_prefetched_modules
    clean_up(*[None] * _takes_a_block(clean_up), layers)


def try_ending_a_prefetch() -> None:
    """A layer that kept its prefetch would read a stale buffer, so this is tried on no real one."""
    end_prefetch([layer := SimpleNamespace(_prefetch={"signature": None, "resident": False})])
    if vars(layer):
        raise Differs("a prefetch does not end")


@functools.cache
def _takes_a_block(clean_up: Callable[..., None]) -> bool:
    """As it does from 0.33.0."""
    return next(iter(inspect.signature(clean_up).parameters)) == "module"


def attention_for_any_size() -> list[Swap]:
    """From 0.33.0 ComfyUI picks a kernel by size. The engine picks anyway, so one trace will do."""
    names, name = vars(importlib.import_module("comfy.ops")), "scaled_dot_product_attention"
    return [(names, name, functools.partial(_as_if_large, names[name]))] if name in names else []


class _Large(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return sys.maxsize if func is Tensor.numel else func(*args, **kwargs or {})


def _as_if_large(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _Large():
        return function(*args, **kwargs)


def _module(name: str) -> object:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def explain(error: Exception) -> str:
    cause = str(error) if isinstance(error, Differs) else summary(error)
    if isinstance(error, Unsupported):
        return cause
    return f"ComfyUI {version()} does not work as expected ({cause}). Update Warmstart"
