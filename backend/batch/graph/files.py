"""Reads a workflow from a JSON file in either of ComfyUI's formats, or from one of its pictures."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from .. import text
from .node_types import Prompt

_PICTURES = (".png", ".webp")


class WorkflowFile(NamedTuple):
    """It has one of these, or both."""

    prompt: Prompt | None = None
    layout: dict[str, Any] | None = None  # the UI's format


def read(path: Path) -> WorkflowFile:
    """All that can be checked before there is a ComfyUI to ask."""
    if path.suffix.lower() in _PICTURES:
        found = _in_picture(path)
        advice = "holds no workflow. Take the picture as ComfyUI saved it, before any editing"
    else:
        found = text.parse_json(text.read(path, "Export it as JSON, in UTF-8"), path.name)
        advice = "is not a workflow. Save one with File → Export (API)"
    # A picture has them under these names, and so has the body of `POST /prompt`.
    parts = [found, found.get("prompt"), found.get("workflow")] if isinstance(found, dict) else []
    file = WorkflowFile(next(filter(_is_prompt, parts), None), next(filter(_is_ui, parts), None))
    if not any(file):
        raise ValueError(f"{path.name} {advice}")
    return file._replace(layout=_as_in_a_browser(file.layout))


def _in_picture(path: Path) -> dict[str, Any]:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise ValueError("a picture as the workflow needs `pip install pillow`") from None
    try:
        with Image.open(path) as picture:
            tags = (tag.partition(":") for tag in picture.getexif().values() if type(tag) is str)
            texts = {name.lower(): rest for name, _, rest in tags} | getattr(picture, "text", {})
    except (UnidentifiedImageError, Image.DecompressionBombError, SyntaxError, OSError) as error:
        if getattr(error, "filename", None):
            raise
        raise ValueError(f"{path.name} cannot be read as a picture ({error})") from None
    names = [name for name in ("prompt", "workflow") if texts.get(name, "").startswith("{")]
    return {name: text.parse_json(texts[name], f"the {name} in {path.name}") for name in names}


def _is_ui(found: Any) -> bool:
    return isinstance(found, dict) and isinstance(found.get("nodes"), list)


def _is_prompt(found: Any) -> bool:
    def is_node(node: Any) -> bool:
        return isinstance(node, dict) and isinstance(node.get("inputs"), dict)

    return isinstance(found, dict) and bool(found) and all(map(is_node, found.values()))


def _as_in_a_browser(layout: Any) -> Any:
    """There 4.0 is 4, so a link to either is one to node 4."""

    def number(written: str) -> float:
        return int(found) if (found := float(written)).is_integer() else found

    return json.loads(json.dumps(layout), parse_float=number)
