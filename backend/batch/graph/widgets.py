"""Gives names to the values of a saved node, which lists them in the order of its widgets."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import lora_slots
from .node_types import Declared, is_from_pack, own_inputs

_PLAIN = {"INT": (int, float), "FLOAT": (int, float), "BOOLEAN": (bool, int), "STRING": (str,)}
_DRAWN = {
    "COMBO", "MARKDOWN", "COLOR", "COLORS", "IMAGECOMPARE", "BOUNDING_BOX", "BOUNDING_BOXES",
    "CHART", "GALLERIA", "PAINTER", "COMPOSITOR", "TEXTAREA", "CURVE", "RANGE", "VIDEO_EDIT",
    "LOAD_3D", "LOAD_3D_ADVANCED", "PREVIEW_3D",
}  # fmt: skip
_FILLED_BY_BROWSER = {"Load3D", "Load3DAdvanced", "WebcamCapture", "RecordAudio"}
_WIRED_BY_BROWSER = ("Anything Everywhere", "Prompts Everywhere", "Seed Everywhere")
#: These hold the state of a viewer in the browser, and change no result.
VIEWERS = ("IMAGECOMPARE", "LOAD_3D", "PREVIEW_3D")
CUSTOM_COMBO = "CustomCombo"
COMBO_INDEX = CUSTOM_COMBO, "index"


class Unknown(ValueError):
    """It was saved by a ComfyUI or a pack that knows more."""


class Widget(NamedTuple):
    value: Any
    position: int | str | None = None  # in `widgets_values`, if a new value can be put there
    has_wildcards: bool = False  # the browser picks from each `{a|b}` in it


def read(node: Mapping[str, Any], described: Mapping[str, Any]) -> dict[str, Widget]:
    """Raises `ValueError` with the rest of a sentence about the node."""
    kind, values = node["type"], node.get("widgets_values") or []
    if kind in _FILLED_BY_BROWSER or kind.startswith(_WIRED_BY_BROWSER):
        raise ValueError("does its work in the browser")
    if kind == CUSTOM_COMBO:
        options = {f"option{n}": option for n, option in enumerate(values[2:] or [""], 1)}
        index = option_index(options, choice := values[0] if values else "")
        found = {name: Widget(value) for name, value in (options | {"index": index}).items()}
        return {"choice": Widget(choice, 0), **found}
    if kind == lora_slots.NODE:
        places = [at for at, value in enumerate(values) if lora_slots.is_slot(value)]
        return {
            lora_slots.name(n): Widget(
                lora_slots.as_sent(values[at], node.get("properties", {})), at
            )
            for n, at in enumerate(places, 1)
        }
    return _Reader(node, described).widgets


def options(inputs: Mapping[str, Any]) -> list[Any]:
    """Of a Custom Combo."""
    return [value for name, value in inputs.items() if name.startswith("option")]


def option_index(inputs: Mapping[str, Any], choice: Any) -> int:
    return options(inputs).index(choice) if choice in options(inputs) else -1


class _Reader:
    def __init__(self, node: Mapping[str, Any], described: Mapping[str, Any]) -> None:
        self.widgets: dict[str, Widget] = {}
        self._values, self._next = node.get("widgets_values") or [], 0
        self._sockets = {socket["name"]: socket for socket in node.get("inputs") or ()}
        # A pack's script may add widgets that ComfyUI does not know of, so positions are less sure.
        self._from_pack = is_from_pack(described)
        self._named = self._from_pack and node.get("widgets_values_named")
        inputs = own_inputs(described)
        # Older files have a value for each input that has since lost its widget.
        shown = [d for d in inputs if self._is_widget(d) or d.settings.get("forceInput")]
        controls = sum(bool(d.settings.get("control_after_generate")) for d in shown)
        self._has_forced = len(shown) + controls == len(self._values)
        self._read(inputs)
        rest = self._values[self._next :] if isinstance(self._values, list) else ()
        if self._from_pack and not self._named and any(v and isinstance(v, dict) for v in rest):
            raise ValueError("has settings that only its pack's script can read")

    def _is_widget(self, declared: Declared) -> bool:
        known = declared.kind in _PLAIN or declared.kind in _DRAWN or declared.is_selector
        of_pack = self._from_pack and "widget" in self._sockets.get(declared.name, ())
        return (known or of_pack) and not declared.settings.get("forceInput")

    def _read(self, inputs: Iterable[Declared]) -> None:
        for declared in inputs:
            if self._is_widget(declared):
                value, position = self._take(declared)
                wildcards = bool(declared.settings.get("dynamicPrompts")) and isinstance(value, str)
                if declared.is_selector and value not in declared.choices:
                    raise Unknown(f"has no {declared.name} {value!r:.60} in this ComfyUI")
                self.widgets[declared.name] = Widget(value, position, wildcards)
                self._read(declared.selected(value))
            elif self._has_forced and declared.settings.get("forceInput"):
                self._next += 1 + _controls(declared)

    def _take(self, declared: Declared) -> tuple[Any, int | str | None]:
        name, values, at = declared.name, self._values, self._next
        self._next += 1 + _controls(declared)
        if isinstance(values, dict):
            return (values[name], name) if name in values else (declared.default, None)
        if self._named and name in self._named:
            return self._named[name], at if values[at : at + 1] == [self._named[name]] else None
        if at >= len(values):
            return declared.default, None
        if values[at] is None and declared.choices:
            return declared.choices[0], at
        fits = isinstance(values[at], _PLAIN.get(declared.kind, object))
        is_wired = self._sockets.get(name, {}).get("link") is not None
        if self._from_pack and not fits and not is_wired:
            raise ValueError(f"has {values[at]!r:.40} as its {name}, as if from another version")
        return values[at], at


def _controls(declared: Declared) -> int:
    """How many widgets for "control after generate" follow it."""
    usual = declared.kind == "INT" and declared.name in ("seed", "noise_seed")
    wanted = declared.settings.get("control_after_generate")
    return (2 if declared.kind == "COMBO" else 1) * bool(usual if wanted is None else wanted)
