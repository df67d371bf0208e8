"""Turns the attention patches that touch a block into callouts, around which it is split."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.ldm.modules.attention as attention
from torch import Tensor, nn

from warmstart.base.errors import Unsupported
from warmstart.ops.callouts import Callout, Exchange, Results
from warmstart.torchutil.arguments import Hidden
from warmstart.torchutil.values import Sealed

from ..comfyui.compat import class_named
from .attention import OVERRIDE, unchanged
from .families import BasicTransformerBlock, DoubleStreamBlock, SingleStreamBlock

QwenImageTransformerBlock = class_named("comfy.ldm.qwen_image.model.QwenImageTransformerBlock")
WanAttentionBlock = class_named("comfy.ldm.wan.model.WanAttentionBlock")
VaceWanAttentionBlock = class_named("comfy.ldm.wan.model.VaceWanAttentionBlock")
_Container = class_named("comfy.ldm.modules.attention.AttentionTensorContainer")

Options = dict[str, Any]

# A split block stands at this one place, whatever its real one, so that all share their code.
POSITION = {"block": ("", 0), "block_index": 0}
# It comes and goes with reference pictures. Only patches read it, so ComfyUI's blocks all get it.
REFERENCES = "reference_image_num_tokens"
_OURS = frozenset({"patches", "patches_replace", OVERRIDE, REFERENCES, *POSITION})
_READ_BY_WAN = frozenset({"patches", OVERRIDE})
_FLUX_FIELDS = ("q", "k", "v", "pe", "attn_mask")


class Splitter:
    """For one call of one block. Its stand-ins are called by the block, traced or not.

    They pass on only what the block added to the options. The patch gets that, together with the
    real options.
    """

    def __init__(self, block: nn.Module, options: Options, exchange: Exchange) -> None:
        self._kind, self._options, self._exchange = type(block), options, exchange
        self._extra: Options | None = None

    def __getstate__(self) -> dict[str, Any]:
        """For a trace in a worker, where all options but the switches are sealed."""
        switches = {n: v for n, v in self._options.items() if v is None or type(v) is bool}
        return {"_kind": self._kind, "_options": switches}

    def patch(self, name: str, patches: Sequence[Callable[..., Any]]) -> Hidden:
        """One stand-in for all patches of a list in `transformer_options["patches"]`."""
        form = _FORMS.get((self._kind, name))
        if form is None:
            raise Unsupported(f"another node patches them ({name})")
        stand_in = form(self, f"a patch ({name})", patches)
        return Hidden(name, stand_in, stand_in)

    def replacement(self, name: str, replace: Callable[..., Tensor]) -> Hidden:
        def run(q: Tensor, k: Tensor, v: Tensor, added: Options) -> Results:
            return (replace(q, k, v, self._extra_options(added)),)

        def like(q: Tensor, k: Tensor, v: Tensor, added: Options) -> Results:
            return (attention.attention_pytorch(q, k, v, added["n_heads"]),)

        callout = self._exchange.add(Callout(f"a patch that replaces {name}", run, like))
        table = {POSITION["block"]: lambda q, k, v, seen: callout(q, k, v, self._added(seen))[0]}
        return Hidden(f"{name} replaced", table, table)

    def override(self) -> Hidden:
        """Without an override of the user's, ComfyUI's attention function runs as it is."""
        override: Any = self._options.get(OVERRIDE, unchanged)
        options = self._options

        def run(name: str, args: Any, kwargs: Options) -> Results:
            if not name:
                args = (*map(_Container, args[:3]), *args[3:])
                return (override.container_function(*args, **kwargs, transformer_options=options),)
            function = getattr(attention, name).__wrapped__
            return (override(function, *args, **kwargs, transformer_options=options),)

        def like(name: str, args: Any, kwargs: Options) -> Results:
            return (attention.attention_pytorch(*args, **kwargs),)

        def call(name: str, args: Any, kwargs: Options, seen: Options) -> Any:
            if self._added(seen):  # the override could change that copy unnoticed
                raise Unsupported("it gives an attention override options of its own")
            return callout(name, args, kwargs)[0]

        def stand_in(function: Any, *args: Any, transformer_options: Options, **kwargs: Any) -> Any:
            name = function.__name__
            if getattr(getattr(attention, name, None), "__wrapped__", None) is not function:
                raise Unsupported(f"it has an attention function of its own ({name})")
            return call(name, args, kwargs, transformer_options)

        def with_containers(*args: Any, transformer_options: Options, **kwargs: Any) -> Any:
            args = (*(container.take() for container in args[:3]), *args[3:])
            return call("", args, kwargs, transformer_options)

        callout = self._exchange.add(Callout("an attention override", run, like))
        if not hasattr(override, "container_function"):
            return Hidden("attention overridden", stand_in, stand_in)
        vars(stand_in)["container_function"] = with_containers
        return Hidden("attention overridden, with containers", stand_in, stand_in)

    def _on_inputs(self, name: str, patches: Sequence[Any]) -> Callable[..., Any]:
        def run(q: Any, k: Any, v: Any, added: Options) -> Results:
            for patch in patches:
                q, k, v = patch(q, k, v, self._extra_options(added))
            return q, k, v

        callout = self._exchange.add(Callout(name, run, _same))
        return lambda q, k, v, seen: callout(q, k, v, self._added(seen))

    def _on_output(self, name: str, patches: Sequence[Any]) -> Callable[..., Any]:
        def run(x: Any, added: Options) -> Results:
            for patch in patches:
                x = patch(x, self._extra_options(added))
            return (x,)

        callout = self._exchange.add(Callout(name, run, _same))
        return lambda x, seen: callout(x, self._added(seen))[0]

    def _on_flux_inputs(self, name: str, patches: Sequence[Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Results:
            values, extra = args[:-1], self._extra_options(args[-1])
            for patch in patches:
                q, k, v, pe, mask = values
                out = patch(q, k, v, pe=pe, attn_mask=mask, extra_options=extra)
                values = tuple(map(out.get, _FLUX_FIELDS, values))
            return values

        def stand_in(*qkv: Any, pe: Any, attn_mask: Any, extra_options: Options) -> Any:
            results = callout(*qkv, pe, attn_mask, self._added(extra_options))
            return dict(zip(_FLUX_FIELDS, results, strict=True))

        callout = self._exchange.add(Callout(name, run, _same))
        return stand_in

    def _on_wan_tokens(self, name: str, patches: Sequence[Any]) -> Callable[..., Any]:
        """Wan adds nothing to the options, and its patches leave each other notes in them."""

        def run(given: Options) -> Results:
            x = given["x"]
            for patch in patches:
                x = patch(given | {"x": x, "transformer_options": self._options})
            return (x,)

        callout = self._exchange.add(
            Callout(name, run, lambda given: (given["x"],), options_read=_READ_BY_WAN)
        )
        return lambda seen: callout({k: v for k, v in seen.items() if k in ("x", "q", "k")})[0]

    def _added(self, seen: Options) -> Options:
        return {
            name: value
            for name, value in seen.items()
            if name not in _OURS
            and type(value) is not Sealed
            and not (name in self._options and value is self._options[name])
        }

    def _extra_options(self, added: Options) -> Options:
        """One dictionary for the whole block, since its patches leave each other notes there."""
        if self._extra is None:
            self._extra = {**self._options, **added}
            if self._kind is BasicTransformerBlock:
                self._extra.pop("patches", None)
                self._extra.pop("patches_replace", None)
        return self._extra


def _same(*args: Any) -> Results:
    return args[:-1]


_FORMS: dict[tuple[type, str], Callable[[Splitter, str, Sequence[Any]], Callable[..., Any]]] = {
    (BasicTransformerBlock, "attn1_patch"): Splitter._on_inputs,
    (BasicTransformerBlock, "attn2_patch"): Splitter._on_inputs,
    (BasicTransformerBlock, "attn1_output_patch"): Splitter._on_output,
    (BasicTransformerBlock, "attn2_output_patch"): Splitter._on_output,
    (BasicTransformerBlock, "middle_patch"): Splitter._on_output,
    (DoubleStreamBlock, "attn1_patch"): Splitter._on_flux_inputs,
    (SingleStreamBlock, "attn1_patch"): Splitter._on_flux_inputs,
    (DoubleStreamBlock, "attn1_output_patch"): Splitter._on_output,
    (SingleStreamBlock, "attn1_output_patch"): Splitter._on_output,
    (QwenImageTransformerBlock, "attn1_patch"): Splitter._on_flux_inputs,
    (WanAttentionBlock, "attn1_patch"): Splitter._on_wan_tokens,
    (WanAttentionBlock, "attn2_patch"): Splitter._on_wan_tokens,
    (VaceWanAttentionBlock, "attn1_patch"): Splitter._on_wan_tokens,
    (VaceWanAttentionBlock, "attn2_patch"): Splitter._on_wan_tokens,
}
