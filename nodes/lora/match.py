"""Matches a LoRA's keys to a model with ComfyUI's own readers, and checks that the shapes fit.

ComfyUI notices a wrong shape only while it merges, and then samples on without that layer.
"""

from dataclasses import dataclass
from typing import Any

import comfy.lora
import comfy.utils
import torch
from torch import Tensor, nn

from ..comfyui import complaints


@dataclass
class Match:
    patches: dict[Any, Any]  # as `add_patches` takes them
    used: set[str]  # keys of the file
    misfits: list[str]  # layers that it names, but whose shapes it does not have


class MissingKey(KeyError):
    """The file has one half of a layer's patch."""


class _ReadTracker(dict[str, Any]):
    """Notes which keys were read. ComfyUI only logs those that were not."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        raise MissingKey(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def match_keys(content: dict[str, Any], model: nn.Module, key_map: dict[str, Any]) -> Match:
    # Most of a key map's names are other trainers' spellings, and each costs a search.
    stems = {key[:end] for key in content for end, char in enumerate(key) if char in "._"}
    result, known = Match({}, set(), []), set(model.state_dict())
    verdicts: dict[object, bool] = {}
    tracker = _ReadTracker(content)
    for stem in filter(stems.__contains__, key_map):
        tracker.read = set()
        found = comfy.lora.load_lora(tracker, {stem: key_map[stem]}, log_missing=False)
        for target, patch in found.items():
            key, offset = (target, None) if isinstance(target, str) else target[:2]
            if key not in known:
                continue
            shape = tuple(comfy.utils.get_attr(model, key).shape)
            question = (shape, repr(offset), _outline(patch))
            if question not in verdicts:
                verdicts[question] = _merges(target, patch, shape)
            if verdicts[question]:
                result.patches[target] = patch
                result.used |= tracker.read
            else:
                result.misfits.append(key)
    return result


def _outline(value: Any) -> object:
    """All about a patch that decides whether it fits."""
    if isinstance(value, Tensor):
        return tuple(value.shape)
    if isinstance(value, tuple | list):
        return tuple(map(_outline, value))
    if hasattr(value, "weights"):
        return type(value), _outline(value.weights)
    return value if isinstance(value, str | int) else type(value)


def _merges(target: Any, patch: Any, shape: tuple[int, ...]) -> bool:
    key, offset, function = (*((target,) if isinstance(target, str) else target), None, None)[:3]
    # Some adapters look at their values, and so cannot be tried on shapes alone.
    for device in ("meta", "cpu"):
        with complaints.collected() as logged:  # an adapter reports a failure only there
            try:
                weight = torch.zeros(shape, device=device)
                comfy.lora.calculate_weight([(1.0, patch, 1.0, offset, function)], weight, key)
            except Exception:
                continue
        if not logged:
            return True
    return False
