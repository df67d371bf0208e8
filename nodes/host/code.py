"""Tells the engine which Python is ComfyUI's, and reads the patches in `transformer_options`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

from warmstart.base.errors import Unsupported
from warmstart.host.allocations import Allocations
from warmstart.host.code import Code
from warmstart.ops.callouts import Exchange
from warmstart.torchutil.arguments import Arguments, Call, Deferred, Hidden
from warmstart.torchutil.environment import source_digest

from ..weights import gguf
from . import attention, trace_ops
from .attention import OVERRIDE
from .closures import Handed
from .families import BasicTransformerBlock, DoubleStreamBlock, SingleStreamBlock
from .segments import Segments
from .split_patches import POSITION, REFERENCES, Options, Splitter

_PLUGIN = __name__.removesuffix("host.code")  # ComfyUI names the package after its folder
# These packages decide what a trace of a block sees.
_SOURCES = sorted(
    file for name in ("host", "weights") for file in Path(__file__).parents[1].glob(f"{name}/*.py")
)
# They move weights and poll for cancels. Their globals are counters and streams.
_PLUMBING_MODULES = (
    "comfy.model_management",
    "comfy.memory_management",
    "comfy.model_prefetch",
    "comfy_kitchen",
    "comfy_aimdo",
)
# These hand addresses to native code. Only the operators in front of them can be traced.
_LAUNCHING_MODULES = ("comfy_kitchen.backends", "comfy_kitchen.registry")
_PLUMBING_FUNCTIONS = {
    "comfy.ops": ("cast_bias_weight", "uncast_bias_weight"),
    # A ControlNet gives it no options, so its layers use the default dictionary for their notes.
    "comfy.ldm.modules.diffusionmodules.openaimodel": ("forward_timestep_embed",),
}
# The model's outer loop runs these, between blocks.
_BETWEEN_BLOCKS = frozenset(
    {"input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch"}
    | {"output_block_patch", "emb_patch", "forward_timestep_embed_patch", "post_input"}
    | {"double_block", "noise_refiner"}
)
_ON_TOKENS = frozenset(
    {"attn1_patch", "attn2_patch", "attn1_output_patch", "attn2_output_patch", "middle_patch"}
)
# Present or absent, they are never the business of a block, so they must not make a variant.
_NOT_FOR_BLOCKS = frozenset(
    {"patches", "patches_replace", "wrappers", "callbacks", "prefetch_dynamic_vbars", "easycache"}
)


class ComfyCode(Code):
    packages = frozenset({"comfy", "comfy_extras"})
    version = source_digest(*_SOURCES)

    def __init__(self, patcher: Any, allocations: Allocations | None = None) -> None:
        self.packages |= gguf.packages(patcher)
        self._segments = Segments(allocations)

    def cannot_be_traced(self, module_name: str) -> bool:
        return module_name.startswith(_LAUNCHING_MODULES)

    def is_plumbing(self, module_name: str, function: str) -> bool:
        return (
            module_name.startswith(_PLUMBING_MODULES)
            or function in _PLUMBING_FUNCTIONS.get(module_name, ())
            or super().is_plumbing(module_name, function)
        )

    def is_adapter(self, module_name: str) -> bool:
        return module_name.startswith(_PLUGIN)

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return trace_ops.decompositions()

    def tracing(self) -> AbstractContextManager[None]:
        return trace_ops.tracing()

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        deferred: dict[int, Deferred] = {}  # a closure may hold the options that the block gets

        def prepare(options: Options) -> Deferred:
            if id(options) not in deferred:
                deferred[id(options)] = _deferred(block, options, exchange)
            return deferred[id(options)]

        def take(value: object) -> object:
            if type(value) is not FunctionType:
                return gguf.unwrapped(value)  # what a wrapped GGUF weight computes is wrapped too
            return Handed(block, self.packages, _is_options, prepare).taken(value, exchange)

        args = tuple(map(take, arguments[0]))
        kwargs = {name: take(value) for name, value in arguments[1].items()}
        if type(block) in (DoubleStreamBlock, SingleStreamBlock) and len(args) < 6:
            kwargs = {"transformer_options": {}, **kwargs}  # a ControlNet gives its blocks none
        prepared = _with_options(self._segments.joined(block, (args, kwargs)), prepare)
        if not deferred and _needs_a_callout(block):
            raise Unsupported("SageAttention is on, and the block cannot be split around it")
        return prepared

    def step_arguments(self, arguments: Arguments) -> Arguments:
        def prepare(options: Options) -> Options:
            options = attention.for_compiled_code(options)
            patched = any(
                any(options.get(kind, {}).values()) for kind in ("patches", "patches_replace")
            )
            if patched or OVERRIDE in options:
                raise Unsupported("another node's patch runs inside the step")
            if attention.is_approximate():
                raise Unsupported("SageAttention runs inside the step")
            if "multigpu_thread_device" in options:
                raise Unsupported("several GPUs are sampling at once")
            return {
                name: value if name == "rope_options" else _hide(name, value)
                for name, value in options.items()
                if name not in ("patches", "patches_replace")
            }

        return _with_options(arguments, prepare)

    def shows_activations(self, arguments: Arguments) -> bool:
        return any(
            patches and name not in _ON_TOKENS
            for options in options_among(arguments)
            for name, patches in options.get("patches", {}).items()
        )


def options_among(arguments: Arguments) -> Iterator[Options]:
    return filter(_is_options, (*arguments[0], *arguments[1].values()))


def _deferred(block: nn.Module, options: Options, exchange: Exchange) -> Deferred:
    splitter, options = Splitter(block, options, exchange), attention.for_compiled_code(options)
    split = _split(block, options, splitter)
    switches = tuple(v if v is None or type(v) is bool else ... for v in options.values())
    key = type(block) is BasicTransformerBlock, tuple(options), switches, Call(split).template
    return Deferred(key, lambda: _for_block(block, options) | split)


def _for_block(block: nn.Module, options: Options) -> Options:
    if type(block).__module__.startswith("comfy."):
        options = {REFERENCES: [], **options}
    # A UNet block only uses its position to look for a patch.
    positions = POSITION if type(block) is BasicTransformerBlock else {}
    return {
        name: _hide(name, options[name], positions.get(name))
        for name in sorted(options.keys() - _NOT_FOR_BLOCKS, key=str)
    }


def _needs_a_callout(block: nn.Module) -> bool:
    """It reaches the block as an override, which would outrank a choice of the model's file."""
    return attention.is_approximate() and not attention.is_chosen_by_file(block)


def _split(block: nn.Module, options: Options, splitter: Splitter) -> Options:
    """The options through which the block reaches the patches that touch it."""
    split: Options = {}
    if name := attention.stock_choice(options.get(OVERRIDE)):
        split[OVERRIDE] = Hidden(name, options[OVERRIDE], options[OVERRIDE])
    elif OVERRIDE in options or _needs_a_callout(block):
        split[OVERRIDE] = splitter.override()
    for name, patches in sorted(options.get("patches", {}).items()):
        if patches and name not in _BETWEEN_BLOCKS:
            split.setdefault("patches", {})[name] = [splitter.patch(name, patches)]
    place = options.get("block")
    places = [(*place[:2], options.get("block_index", 0)), place] if type(place) is tuple else []
    for name, replacements in sorted(options.get("patches_replace", {}).items()):
        if name in ("attn1", "attn2") and places and type(block) is BasicTransformerBlock:
            if found := [replacements[p] for p in places if p in replacements]:
                split.setdefault("patches_replace", {})[name] = splitter.replacement(name, found[0])
                split |= POSITION
        elif replacements and name != "dit":  # "dit" patches wrap a block from outside
            raise Unsupported(f"another node replaced a part of them ({name})")
    return split


def _hide(name: str, value: object, stand_in: object = None) -> object:
    """Switches stay visible. Anything else may change on every step, so code must not use it."""
    if value is None or type(value) is bool:
        return value
    return Hidden(f"transformer_options[{name!r}]", value, stand_in)


def _is_options(value: object) -> bool:
    # Blocks take it by position as well as by name. `_apply_model` puts this key in each one.
    return type(value) is dict and "prefetch_dynamic_vbars" in value


def _with_options(arguments: Arguments, prepare: Callable[[Options], object]) -> Arguments:
    args, kwargs = arguments
    named = {
        name: prepare(value)
        if _is_options(value) or (name == "transformer_options" and type(value) is dict)
        else value
        for name, value in kwargs.items()
    }
    return tuple(prepare(value) if _is_options(value) else value for value in args), named
