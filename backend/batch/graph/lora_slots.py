"""The slots of rgthree's Power Lora Loader, each of which is one input with several parts."""

from collections.abc import Mapping
from typing import Any

NODE = "Power Lora Loader (rgthree)"
NONE = "None"
PARTS = {"lora": "COMBO", "strength": "FLOAT", "strengthTwo": "FLOAT", "on": "BOOLEAN"}
_SPARE = 8  # slots that a job can add to those of the workflow
_EMPTY = {"on": False, "lora": NONE, "strength": 1}


def name(number: int) -> str:
    return f"lora_{number}"


def is_slot(value: Any) -> bool:
    return isinstance(value, dict) and "lora" in value


def as_sent(slot: dict[str, Any], properties: Mapping[str, Any]) -> dict[str, Any]:
    """The text encoder has a strength of its own only while the node shows two."""
    one = {part: value for part, value in slot.items() if part != "strengthTwo"}
    if properties.get("Show Strengths") != "Separate Model & Clip":
        return one
    return one | {"strengthTwo": 1 if slot.get("strengthTwo") is None else slot["strengthTwo"]}


def slots(inputs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Those that the node has, and then empty ones."""
    own = {slot: value for slot, value in inputs.items() if is_slot(value)}
    return own | {name(n): _EMPTY for n in range(1, len(own) + _SPARE + 1) if name(n) not in own}


def changed(slot: Mapping[str, Any] | None, parts: Mapping[str, Any]) -> dict[str, Any]:
    """Naming a LoRA switches its slot on, unless `parts` says otherwise."""
    new = {**(slot or _EMPTY), **({"on": True} if "lora" in parts else {}), **parts}
    return new | {"on": new.get("on", False) and new["lora"] != NONE}
