"""What `GET /object_info` says about a node's inputs, and how a prompt's nodes are wired."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Prompt = dict[str, dict[str, Any]]  # the API format
NodeTypes = Mapping[str, Any]
Address = tuple[str, str]  # a node's id, and the name of one of its inputs

_SELECTOR = "COMFY_DYNAMICCOMBO_V3"
_UPLOADS = ("image", "video", "audio", "file")


class Declared(NamedTuple):
    name: str
    kind: str
    settings: Mapping[str, Any]
    required: bool

    @property
    def is_selector(self) -> bool:
        """Its value decides which other inputs the node has."""
        return self.kind == _SELECTOR

    @property
    def grows(self) -> bool:
        """It stands for any number of inputs, whose names begin with its own."""
        return self.kind == "COMFY_AUTOGROW_V3"

    @property
    def choices(self) -> tuple[Any, ...]:
        options = self.settings.get("options") or ()
        return tuple(option["key"] for option in options) if self.is_selector else tuple(options)

    @property
    def upload(self) -> str | None:
        """The kind of file that it takes from ComfyUI's input folder."""
        return next((kind for kind in _UPLOADS if self.settings.get(f"{kind}_upload")), None)

    @property
    def default(self) -> Any:
        if self.settings.get("default") is not None:
            return self.settings["default"]
        empty = {"INT": 0, "FLOAT": 0, "STRING": "", "BOOLEAN": False}
        return next(iter(self.choices), empty.get(self.kind))

    def selected(self, value: Any) -> list["Declared"]:
        """The inputs that a selector adds for that value."""
        options = self.settings.get("options", ()) if self.is_selector else ()
        groups: Mapping[str, Any]
        groups = next((option["inputs"] for option in options if option["key"] == value), {})
        return list(_declared(groups, {}, f"{self.name}."))


def own_inputs(described: Mapping[str, Any]) -> list[Declared]:
    """In the order of their widgets, and without those that selectors add."""
    return list(_declared(described.get("input") or {}, described.get("input_order") or {}))


def all_inputs(described: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Declared]:
    def expand(inputs: Iterable[Declared]) -> Iterator[Declared]:
        for declared in inputs:
            yield declared
            yield from expand(declared.selected(values.get(declared.name)))

    return {declared.name: declared for declared in expand(own_inputs(described))}


def _declared(
    groups: Mapping[str, Any], order: Mapping[str, Any], prefix: str = ""
) -> Iterator[Declared]:
    for group in ("required", "optional"):
        specs = groups.get(group) or {}
        for name in dict.fromkeys([*order.get(group, ()), *specs]):
            if (spec := specs.get(name)) and isinstance(spec, list):
                kind, settings = spec[0], next((s for s in spec[1:] if isinstance(s, dict)), {})
                if isinstance(kind, list):
                    kind, settings = "COMBO", settings | {"options": kind}
                kind = str(settings.get("widgetType") or kind)
                yield Declared(prefix + name, kind, settings, group == "required")


def is_from_pack(described: Mapping[str, Any]) -> bool:
    return str(described.get("python_module")).startswith("custom_nodes")


def is_link(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, int]


def needed(nodes: Prompt, types: NodeTypes, cut: Iterable[Address] = ()) -> list[str]:
    """The nodes that an output depends on, if the inputs in `cut` get values instead of links."""
    waiting = [node for node in nodes if types[nodes[node]["class_type"]].get("output_node")]
    found, cut = set(waiting), set(cut)
    while waiting:
        for name, value in nodes[node := waiting.pop()]["inputs"].items():
            is_new = is_link(value) and value[0] in nodes and value[0] not in found
            if is_new and (node, name) not in cut:
                found.add(value[0])
                waiting.append(value[0])
    return [node for node in nodes if node in found]
