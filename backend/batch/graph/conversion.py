"""Makes the API format of a saved workflow, as the frontend does when Run is pressed."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import widgets
from .node_types import Address, NodeTypes, Prompt

Path = tuple[str | int, ...]  # the way to something in the saved file
_MUTED, _BYPASSED = 2, 4
_OWN_INPUTS, _OWN_OUTPUTS = "-10", "-20"  # the ids at the ends of a subgraph's links
_PASSING = {"Reroute", "Reroute (rgthree)", "SetNode"}
# Like those, these exist only in the browser.
_VIRTUAL = _PASSING | {
    "PrimitiveNode", "GetNode", "Fast Muter (rgthree)", "Fast Bypasser (rgthree)",
    "Fast Actions Button (rgthree)", "Mute / Bypass Repeater (rgthree)",
    "Mute / Bypass Relay (rgthree)", "Node Collector (rgthree)",
}  # fmt: skip
_MAX_NODES = 100_000
_REMEDY = "Open it in ComfyUI, and use File → Export (API)"


class Source(NamedTuple):
    """Where an input gets its value from."""

    value: Any  # or a link
    place: Path | None = None  # of the widget that holds it, or would without the link
    socket: Path | None = None  # at which that link ends
    has_wildcards: bool = False
    primitive: str | None = None  # the id of the Primitive node that holds it


@dataclass
class Converted:
    nodes: Prompt = field(default_factory=dict)
    sources: dict[Address, Source] = field(default_factory=dict)
    #: By a subgraph node's id, its title and the name of an input that it shows.
    shown: dict[tuple[str, str, str], list[Address]] = field(default_factory=dict)
    #: The pack of each node that ComfyUI lacks, if the file says.
    packs: dict[str, str] = field(default_factory=dict)

    def shared(self) -> list[list[Address]]:
        """The inputs that get their value from one widget."""
        by_place = defaultdict(list)
        for address, source in self.sources.items():
            by_place[source.place or address].append(address)
        return [group for group in (*by_place.values(), *self.shown.values()) if len(group) > 1]


def convert(saved: Mapping[str, Any], types: NodeTypes) -> Converted:
    """Wildcards are not picked yet. A node that ComfyUI lacks has its links only."""
    try:
        return _Conversion(saved, types).result
    except RecursionError:
        raise ValueError("the workflow's links or subgraphs go in a circle") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the workflow cannot be converted ({error!r:.80}). {_REMEDY}") from None


class _Graph:
    """The workflow itself, or one use of a subgraph."""

    def __init__(self, saved: Mapping[str, Any], path: Path, host: "_Node | None") -> None:
        self.saved, self.host = saved, host
        self.nodes = {
            str(node["id"]): _Node(node, (*path, "nodes", at), self)
            for at, node in enumerate(saved["nodes"])
        }
        self.links = {link[0]: link for link in map(as_list, filter(None, saved["links"]))}


def as_list(link: Any) -> list[Any]:
    keys = "id", "origin_id", "origin_slot", "target_id", "target_slot"
    return [link[key] for key in keys] if isinstance(link, dict) else list(link)


class _Node:
    def __init__(self, saved: Mapping[str, Any], path: Path, graph: _Graph) -> None:
        self.saved, self.path, self.graph = saved, path, graph
        self.id: str = f"{graph.host.id}:{saved['id']}" if graph.host else str(saved["id"])
        self.kind, self.mode = str(saved["type"]), saved.get("mode")
        self.sockets: list[Mapping[str, Any]] = saved.get("inputs") or []
        self.values = saved.get("widgets_values") or []
        self.inner: _Graph | None = None
        self.overrides: dict[str, Source] = {}  # by the subgraph node that shows those widgets

    def at(self, position: int) -> Source:
        return Source(self.values[position], (*self.path, "widgets_values", position))

    def socket(self, name: str) -> int | None:
        return next((at for at, socket in enumerate(self.sockets) if socket["name"] == name), None)

    def link(self, name: str) -> list[Any] | None:
        at = self.socket(name)
        return None if at is None else self.graph.links.get(self.sockets[at].get("link"))


class _Conversion:
    def __init__(self, saved: Mapping[str, Any], types: NodeTypes) -> None:
        self._types, self.result = types, Converted()
        self._definitions, self._count = dict(_definitions(saved, ())), 0
        self._widgets = functools.cache(self._read_widgets)
        nodes = list(self._active(_Graph(saved, (), None)))
        for node in nodes:
            if node.inner is None and node.kind not in _VIRTUAL:
                self._add(node)
        self._drop_decoration()
        for node in nodes:
            self._note_shown(node)

    def _active(self, graph: _Graph) -> Iterator[_Node]:
        self._count += len(graph.nodes)
        if self._count > _MAX_NODES:
            raise ValueError(f"the workflow has more than {_MAX_NODES:,} nodes")
        for node in graph.nodes.values():
            inside: list[_Node] = []
            if node.kind in self._definitions:
                node.inner = _Graph(*self._definitions[node.kind], node)
                self._take_proxied(node, node.inner)
                inside = list(self._active(node.inner))
            if node.mode not in (_MUTED, _BYPASSED):
                yield from (node, *inside)
            elif graph.host:  # the frontend keeps these, though no link leads out of them
                yield from inside

    def _add(self, node: _Node) -> None:
        if node.kind.startswith(("workflow>", "workflow/")):
            raise ValueError(f"node {node.id} is one of the old group nodes. {_REMEDY}")
        inputs = {}
        for name in dict.fromkeys([*self._widgets(node), *(str(s["name"]) for s in node.sockets)]):
            if source := self._input(node, name):
                self.result.sources[node.id, name] = source
                inputs[name] = source.value
        described = self._types.get(node.kind, {})
        title = node.saved.get("title") or described.get("display_name") or node.kind
        spec = {"inputs": inputs, "class_type": node.kind, "_meta": {"title": title}}
        self.result.nodes[node.id] = spec
        properties = node.saved.get("properties") or {}
        if not described and (pack := properties.get("cnr_id") or properties.get("aux_id")):
            self.result.packs[node.id] = str(pack)

    def _drop_decoration(self) -> None:
        """Notes and labels are unknown to ComfyUI, and wired to nothing."""
        nodes, sources = self.result.nodes, self.result.sources.values()
        used = {source.value[0] for source in sources if isinstance(source.value, list)}
        for node, spec in list(nodes.items()):
            if spec["class_type"] not in self._types and not spec["inputs"] and node not in used:
                del nodes[node]

    def _read_widgets(self, node: _Node) -> dict[str, Source]:
        if node.inner is not None:
            return self._shown_widgets(node, node.inner) | node.overrides
        if node.kind not in self._types:
            return {}
        try:
            found = widgets.read(node.saved, self._types[node.kind])
        except ValueError as error:
            if node.mode in (_MUTED, _BYPASSED):
                return {}
            remedy = "Update it" if isinstance(error, widgets.Unknown) else _REMEDY
            raise ValueError(f"node {node.id} ({node.kind}) {error}. {remedy}") from None
        own = {
            name: Source(value, None if at is None else (*node.path, "widgets_values", at), None, w)
            for name, (value, at, w) in found.items()
        }
        return own | {name: source for name, source in node.overrides.items() if name in own}

    def _shown_widgets(self, host: _Node, inner: _Graph) -> dict[str, Source]:
        """A subgraph node has a widget, with its own value, for each input that leads to one."""
        found = {}
        for slot, declared in enumerate(inner.saved.get("inputs") or ()):
            behind = (self._widgets(node).get(name) for node, name in _fed_by(inner, slot))
            if source := next(filter(None, behind), None):
                found[declared["name"]] = source._replace(has_wildcards=False)
        found |= {name: host.at(at) for at, name in enumerate(list(found)[: len(host.values)])}
        for at, (node, name, *_) in enumerate(_proxies(host)[: len(host.values)]):
            link = inner.nodes[node].link(name) if node in inner.nodes else None
            if link and str(link[1]) == _OWN_INPUTS:
                node, name = "-1", inner.saved["inputs"][link[2]]["name"]
            if node == "-1" and name in found and host.values[at] is not None:
                found[name] = host.at(at)
        return found

    def _take_proxied(self, host: _Node, inner: _Graph) -> None:
        """Older files list the widgets that a subgraph node shows, with or without a link."""
        for at, (node, name, *_) in enumerate(_proxies(host)[: len(host.values)]):
            if node in inner.nodes and host.values[at] is not None:
                inner.nodes[node].overrides[name] = host.at(at)

    def _input(self, node: _Node, name: str, kind: Any = None) -> Source | None:
        """`kind` is the type that a link has to have if it is led around a bypassed node."""
        own, at = self._widgets(node).get(name), node.socket(name)
        if own and isinstance(own.value, list):  # ComfyUI would take it for a link
            own = own._replace(value={"__value__": own.value})
        if at is None or not (link := node.link(name)):
            return own
        kind = kind or node.sockets[at].get("type")
        if str(link[1]) == _OWN_INPUTS and (host := node.graph.host):
            return self._input(host, node.graph.saved["inputs"][link[2]]["name"]) or own
        found = self._output(node.graph, link, kind)
        if found is None or own is None:
            return found or own
        at_edge = node.inner is not None and found.value != own.value
        if found.primitive and (at_edge or (node.graph.host and "." in name)):
            doubt = f"whose value the browser may not hand to node {node.id}"
            raise ValueError(f"node {found.primitive} is a Primitive, {doubt}. {_REMEDY}")
        if isinstance(found.value, list):
            return Source(found.value, own.place, (*node.path, "inputs", at))
        return found._replace(has_wildcards=found.has_wildcards and own.has_wildcards)

    def _output(self, graph: _Graph, link: list[Any], kind: Any) -> Source | None:
        node, slot = graph.nodes.get(str(link[1])), int(link[2])
        if str(link[1]) == _OWN_INPUTS and graph.host:
            return self._input(graph.host, graph.saved["inputs"][slot]["name"])
        if node is None or node.mode == _MUTED:
            return None
        if node.kind == "PrimitiveNode":
            own = node.overrides.get("value") or (node.at(0) if node.values else None)
            return own and own._replace(has_wildcards=isinstance(own.value, str), primitive=node.id)
        if node.mode == _BYPASSED:
            return self._through(node, _bypass(node, slot, kind), kind)
        if node.inner is not None:
            ends = (_OWN_OUTPUTS, slot)
            inside = (it for it in node.inner.links.values() if (str(it[3]), it[4]) == ends)
            return self._output(node.inner, last, kind) if (last := next(inside, None)) else None
        if node.kind == "GetNode":
            node = _setter(node)
        if node.kind in _PASSING:
            return self._through(node, next((s["name"] for s in node.sockets), None), kind)
        return None if node.kind in _VIRTUAL else Source([node.id, slot])

    def _through(self, node: _Node, name: str | None, kind: Any) -> Source | None:
        link = None if name is None else node.link(name)
        return self._output(node.graph, link, kind) if link else None

    def _note_shown(self, host: _Node) -> None:
        if (inner := host.inner) is None:
            return
        title = str(host.saved.get("title") or inner.saved.get("name"))
        shown: dict[str, list[Address]] = defaultdict(list)
        for slot, declared in enumerate(inner.saved.get("inputs") or ()):
            labels = [s.get("label") for s in host.sockets if s["name"] == declared["name"]]
            for name in filter(None, {declared["name"], declared.get("label"), *labels}):
                shown[name] += [a for end in _fed_by(inner, slot) for a in _addresses(*end)]
        for node, name, *_ in _proxies(host):
            if node in inner.nodes and not inner.nodes[node].link(name):
                at = (target := inner.nodes[node]).socket(name)
                label = None if at is None else target.sockets[at].get("label")
                if (label or name) not in shown:
                    shown[label or name] += _addresses(target, name)
        self.result.shown |= {(host.id, title, str(name)): it for name, it in shown.items()}


def _definitions(
    graph: Mapping[str, Any], path: Path
) -> Iterator[tuple[str, tuple[Mapping[str, Any], Path]]]:
    for at, subgraph in enumerate((graph.get("definitions") or {}).get("subgraphs") or ()):
        yield subgraph["id"], (subgraph, inner := (*path, "definitions", "subgraphs", at))
        yield from _definitions(subgraph, inner)


def _proxies(host: _Node) -> list[list[str]]:
    listed = (host.saved.get("properties") or {}).get("proxyWidgets") or ()
    return [list(map(str, entry)) for entry in listed]


def _fed_by(inner: _Graph, slot: int) -> list[tuple[_Node, str]]:
    """The inputs that one of a subgraph's own inputs is wired to, in the order of wiring."""
    ends = {
        socket.get("link"): (node, socket["name"])
        for node in inner.nodes.values()
        for socket in node.sockets
    }
    own = [k for k, link in inner.links.items() if (str(link[1]), link[2]) == (_OWN_INPUTS, slot)]
    order = [link for link in inner.saved["inputs"][slot].get("linkIds") or () if link in own]
    return [ends[link] for link in dict.fromkeys(order + own) if link in ends]


def _addresses(node: _Node, name: str) -> list[Address]:
    if node.inner is None:
        return [(node.id, name)]
    slots = (at for at, it in enumerate(node.inner.saved.get("inputs") or ()) if it["name"] == name)
    return [a for slot in slots for end in _fed_by(node.inner, slot) for a in _addresses(*end)]


def _setter(getter: _Node) -> _Node:
    """The Set node of that name, in the same graph or one around it."""
    graph: _Graph | None = getter.graph
    while graph is not None:
        for node in graph.nodes.values():
            if node.kind == "SetNode" and node.values[:1] == getter.values[:1]:
                return node
        graph = graph.host.graph if graph.host else None
    return getter


def _bypass(node: _Node, slot: int, kind: Any) -> str | None:
    """The input that a bypassed node hands on in place of that output."""
    sockets = node.inner.saved.get("inputs") or [] if node.inner else node.sockets
    outputs = node.inner.saved["outputs"] if node.inner else node.saved["outputs"]
    made, opposite = outputs[slot]["type"], sockets[slot : slot + 1]

    def fits(socket: Mapping[str, Any]) -> bool:
        return _connects(socket["type"], made) and _connects(socket["type"], kind)

    exact = [socket for socket in sockets if socket["type"] == kind]
    found = [*filter(fits, opposite), *exact, *filter(fits, sockets)]
    return next((s["name"] for s in ([*opposite, *sockets] if kind in ("*", "") else found)), None)


def _connects(one: Any, other: Any) -> bool:
    first, second = (set(str(kind or "*").lower().split(",")) for kind in (one, other))
    return "*" in first | second or bool(first & second)
