"""What the nodes' schemas share.

Cosmetic settings are assigned afterwards. A ComfyUI that is too old refuses them as arguments, and
its users are to get nodes that say "too old", not missing ones.
"""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from warmstart.base.options import PRECISIONS, WHEN


def node(node_id: str, title: str, *, aliases: Sequence[str] = (), **fields: Any) -> io.Schema:
    """Each node is told its id, so that its status line can be found."""
    fields.setdefault("category", "Warmstart")
    schema = io.Schema(node_id=node_id, display_name=title, hidden=[io.Hidden.unique_id], **fields)
    schema.search_aliases = ["warmstart", *aliases] if aliases else []
    return schema


def id_of(node: type[io.ComfyNode]) -> str | None:
    """None if a script calls the node."""
    return getattr(node.hidden, "unique_id", None)


def advanced(widget: Any) -> Any:
    widget.advanced = True
    return widget


def when_input() -> Any:
    tooltip = (
        "background samples uncompiled until the code is ready. before_sampling waits, so "
        "that the first image has the same bits as later ones. auto is background, unless "
        "WARMSTART_WHEN says otherwise."
    )
    return advanced(choice("when", WHEN, tooltip))


def precision_input() -> Any:
    tooltip = (
        "default gives the picture that you would get without this node. fp8 and int8 are "
        "faster and need less VRAM, but change the picture. int8 needs an RTX 30 series card or "
        "later, and fp8 an RTX 40 series card, an H100 or later."
    )
    return choice("precision", PRECISIONS, tooltip)


def choice(name: str, options: Sequence[str], tooltip: str) -> Any:
    """An optional input whose default is its first option."""
    return io.Combo.Input(
        name, options=list(options), default=options[0], optional=True, tooltip=tooltip
    )
