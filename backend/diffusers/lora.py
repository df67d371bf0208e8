"""Keeps, for each of a model's LoRA layers, a weight with the LoRAs merged in.

The engine reads such a layer as the plain one inside it, and is lent that weight. So a LoRA
compiles nothing and costs nothing a step, and the model is never changed.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..base.errors import Unsupported, summary
from ..base.override import Override, is_replaced, together
from ..base.watch import AttributeWatch, Watch
from ..host import Host
from ..host.weights import Slot
from ..model.classes import Classes
from ..torchutil import modules
from ..torchutil.writes import TensorWatch, can_watch
from . import formats, hooks, lora_layers
from .lora_layers import Recipe

_Watching = Watch | AttributeWatch | TensorWatch


def without_scale(model: nn.Module, kwargs: dict[str, Any]) -> tuple[float | None, dict[str, Any]]:
    """The factor that this call puts on all LoRAs, and its arguments without that.

    The factor is None if the model is given one, and nothing says what it does with that.
    """
    name = _scale_argument(type(model).forward)
    if name is None:
        given = any(isinstance(value, dict) and "scale" in value for value in kwargs.values())
        return None if given else 1.0, kwargs
    if not isinstance(kwargs.get(name), dict):
        return 1.0, kwargs
    rest = dict(kwargs[name])
    scale = rest.pop("scale", None)
    return 1.0 if scale is None else float(scale), {**kwargs, name: rest or None}


@functools.cache
def _scale_argument(forward: Any) -> Any:
    """Diffusers' decorator `apply_lora_scale` knows its name."""
    return inspect.getclosurevars(forward).nonlocals.get("kwargs_name")


class _Merged(NamedTuple):
    weight: Tensor
    recipe: Recipe | None  # None if it must be merged again
    watch: TensorWatch

    def follows(self, recipe: Recipe) -> bool:
        same = self.recipe is not None and self.recipe.is_same(recipe)
        return same and not self.watch.changed()


class MergedLoras:
    """It refers to the model's layers, but not to the model."""

    def __init__(self) -> None:
        #: It changes whenever a weight may have.
        self.epoch = 0
        self.release()

    def release(self) -> None:
        #: Why none is merged. It is all or none, since a call's scale must reach each of them once.
        self.problem: str | None = None
        #: The model's weights are meant to be narrow or out of VRAM, which no merged copy would be.
        self.stay_apart = False
        self._recipes: dict[nn.Module, Recipe] = {}
        self._scale: float | None = 1.0
        self._classes = Classes()  # without a host, so that a patch by diffusers counts too
        self._watches: list[_Watching] = []
        self.drop_copies()

    def drop_copies(self) -> None:
        self._merged: dict[nn.Module, _Merged] = {}
        #: For the layers of each block that `is_current` has read, what would notice a change.
        self._confirmed: dict[tuple[nn.Module, ...], tuple[_Watching, ...]] = {}
        if self._recipes:  # the next step must find room for them again
            self._watches, self.epoch = [], self.epoch + 1

    def invalidate(self) -> None:
        """All copies are to be filled again. The buffers stay, and so do the CUDA graphs."""
        self._merged = {layer: m._replace(recipe=None) for layer, m in self._merged.items()}
        self.epoch += 1

    def update(self, model: nn.Module, scale: float | None, host: Host) -> bool:
        """Call it before each step. True if other layers are now read as plain ones."""
        if self._watches and scale == self._scale and not _any_changed(self._watches):
            return False
        before, self._scale = (set(self._recipes), self.stay_apart), scale
        try:
            self._recipes, self.problem = self._read(model, host), None
        except Exception as error:  # another thread may be changing the layers just now
            self._recipes, self.problem = {}, summary(error)
        self._merged = {layer: m for layer, m in self._merged.items() if self._has_loras(layer)}
        self._confirmed = {}
        self.epoch += 1
        return before != (set(self._recipes), self.stay_apart)

    def sources(self) -> list[Tensor]:
        """The weights that merging reads."""
        return [tensor for recipe in self._recipes.values() for tensor in recipe.tensors]

    def with_scale(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The model's `forward`, in which layers that run as they are get the call's scale."""
        layers, scale = list(self._recipes), cast(float, self._scale)

        def override(layer: nn.Module) -> Override:
            handler = functools.partial(lora_layers.call_scaled, layer, scale)
            return Override(layer, "forward", handler, innermost=True)

        def scaled(*args: Any, **kwargs: Any) -> Any:
            with together(map(override, layers)):
                return forward(*args, **kwargs)

        return scaled if layers and scale != 1 else forward

    def plain_layer(self, module: Any) -> nn.Module:
        plain: nn.Module = module.base_layer if module in self._recipes else module
        return plain

    def has_copy(self, slot: Slot) -> bool:
        return slot.name == "weight" and slot.module in self._merged

    def is_current(self, slots: Sequence[Slot]) -> bool:
        """Reading a block's layers takes a millisecond, so it is done only after a change."""
        layers = tuple(s.module for s in slots if s.name == "weight" and s.module in self._recipes)
        if not layers:
            return True
        if self._classes.changed():
            self._classes, self._confirmed = Classes(), {}
        if any(is_replaced(layer, "forward") for layer in layers):  # ours may have been there
            return False
        if layers in self._confirmed and not _any_changed(self._confirmed[layers]):
            return True
        self._confirmed.pop(layers, None)
        settings = *lora_layers.watch(layers), lora_layers.watch_scales(layers)
        try:
            recipes = [self._recipe(Slot(layer, "weight")) for layer in layers]
        except Unsupported:
            return False
        watches = *settings, _watch_weights(recipes)
        if all(map(self._is_merged_from, layers, recipes)):
            self._confirmed[layers] = watches
        return layers in self._confirmed

    def kept_weight(self, slot: Slot) -> Tensor | None:
        """None if no copy could be kept up to date."""
        try:
            recipe = self._recipe(slot)
        except Unsupported:
            return None
        if slot.name != "weight":
            return slot.stored()
        earlier = self._merged.pop(slot.module, None)
        if recipe is None:
            return slot.stored()
        if earlier is None or not earlier.follows(recipe):
            if not all(map(can_watch, recipe.tensors)):
                return None
            watch = _watch_weights([recipe])
            earlier = _Merged(recipe.merged(_buffer(recipe.base, earlier)), recipe, watch)
        self._merged[slot.module] = earlier
        return earlier.weight

    def weight(self, slot: Slot) -> Tensor:
        """For one call. Raises `Unsupported`."""
        if (kept := self.kept_weight(slot)) is not None:
            return kept
        recipe = self._recipe(slot)
        return slot.stored() if recipe is None else recipe.merged(torch.empty_like(recipe.base))

    def _is_merged_from(self, layer: nn.Module, recipe: Recipe | None) -> bool:
        if (merged := self._merged.get(layer)) is None:
            return recipe is None
        return recipe is not None and merged.follows(recipe)

    def _recipe(self, slot: Slot) -> Recipe | None:
        """As the layer is now. None if no LoRA acts on this weight."""
        if slot.name != "weight" or slot.module not in self._recipes:
            return None
        recipe = self._read_layer(slot.module)
        return recipe if recipe.scales else None

    def _read_layer(self, layer: nn.Module) -> Recipe:
        if self._scale is None:
            raise Unsupported("the model applies the call's scale in a way of its own")
        return lora_layers.read(layer, self._scale, self._classes)

    def _has_loras(self, layer: nn.Module) -> bool:
        return layer in self._recipes and bool(self._recipes[layer].scales)

    def _read(self, model: nn.Module, host: Host) -> dict[nn.Module, Recipe]:
        """Each watch begins before the reading, so that no change can slip in between."""
        if self._classes.changed():
            self._classes = Classes()
        self._watches = []
        tables = Watch(map(modules.child_table, model.modules()))
        layers = list(filter(lora_layers.is_adapter, model.modules()))
        self._watches = [tables, self._classes, *lora_layers.watch(layers)]
        self.stay_apart = bool(layers) and _saves_vram(model, layers)
        if self.stay_apart:
            raise Unsupported("the model's weights are quantised, cast or offloaded")
        scales = lora_layers.watch_scales(layers)
        recipes = {layer: self._read_layer(layer) for layer in layers}
        if any(recipe.base.device != host.device for recipe in recipes.values()):
            self._watches.append(TensorWatch(moves=[recipe.base for recipe in recipes.values()]))
            raise Unsupported("its weights are offloaded")
        active = {layer: recipe for layer, recipe in recipes.items() if recipe.scales}
        missing = sum(r.base.nbytes for layer, r in active.items() if layer not in self._merged)
        if missing and not host.memory.find_room(missing):
            raise Unsupported("there is no room for the merged weights")
        # Not before, since diffusers scales layers that are not merged in each step.
        self._watches += [scales, _watch_weights(active.values())]
        return recipes


def _saves_vram(model: nn.Module, layers: Sequence[nn.Module]) -> bool:
    bases = map(lora_layers.base_of, layers)
    is_narrow = any(formats.is_quantised(base) or hooks.moves_weights(base) for base in bases)
    return is_narrow or hooks.is_offloaded(model)


def _watch_weights(recipes: Iterable[Recipe | None]) -> TensorWatch:
    tensors = [t for recipe in recipes if recipe and recipe.scales for t in recipe.tensors]
    return TensorWatch(writes=tensors, moves=tensors)


def _any_changed(watches: Iterable[_Watching]) -> bool:
    return any(watch.changed() for watch in watches)


def _buffer(like: Tensor, earlier: _Merged | None) -> Tensor:
    """The earlier one if that fits, so that CUDA graphs stay valid."""
    if earlier is not None:
        have = earlier.weight
        if (have.shape, have.dtype, have.device) == (like.shape, like.dtype, like.device):
            return have
    with torch.inference_mode(False):  # the next run may be outside inference mode
        return torch.empty_like(like)
