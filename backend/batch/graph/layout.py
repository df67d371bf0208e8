"""Puts a job's values into the workflow as the UI saves it, for the job's files to carry."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from . import conversion, wildcards
from .conversion import Path, Source
from .node_types import Address, NodeTypes

Changes = Mapping[Address, Any]


class Layout:
    """Raises `ValueError` if the workflow cannot be converted."""

    def __init__(self, saved: dict[str, Any], types: NodeTypes) -> None:
        self._saved, self._types = saved, types
        self.converted = conversion.convert(saved, types)
        self._fits: dict[frozenset[Address], bool] = {}

    def showing(self, changes: Changes) -> dict[str, Any] | None:
        """None if it cannot show exactly that. The UI then opens a file's prompt instead."""
        sources, edited = self.converted.sources, self._saved
        typed: dict[Address, Any] = {}
        placed: dict[Path, Any] = {}
        for address, value in changes.items():
            if (source := sources.get(address)) is None:
                return None
            if source.has_wildcards:
                wanted, value = value, wildcards.escaped(value)
                if wildcards.as_in_browser(value, min) != wanted:  # it has a comment's slashes
                    return None
            if value != source.value:
                typed[address] = value
                if source.place is not None:
                    if placed.setdefault(source.place, value) != value:
                        return None
                    edited = _with_value(edited, source, source.place, value)
        if (kind := frozenset(typed)) not in self._fits:
            self._fits[kind] = self._gives(edited, typed)
        return edited if self._fits[kind] else None

    def _gives(self, edited: dict[str, Any], typed: Changes) -> bool:
        """One widget may feed several inputs, and one subgraph may have several nodes."""
        expected = {address: source.value for address, source in self.converted.sources.items()}
        try:
            found = conversion.convert(edited, self._types).sources
        except ValueError:
            return False
        return {address: source.value for address, source in found.items()} == {**expected, **typed}


def _with_value(saved: Any, source: Source, place: Path, value: Any) -> Any:
    def put(node: Any) -> None:
        node["widgets_values"] = copy.copy(node["widgets_values"])
        node["widgets_values"][place[-1]] = value
        node.pop("widgets_values_named", None)

    saved = _edited(saved, place[:-2], put)
    return saved if source.socket is None else _without_link(saved, source.socket)


def _without_link(saved: Any, socket: Path) -> Any:
    def cut(graph: Any) -> None:
        graph["nodes"] = copy.deepcopy(graph["nodes"])
        end = graph["nodes"][socket[-3]]["inputs"][socket[-1]]
        link, end["link"] = end["link"], None
        graph["links"] = [it for it in graph["links"] if it and conversion.as_list(it)[0] != link]
        for output in (it for node in graph["nodes"] for it in node.get("outputs") or ()):
            output["links"] = [other for other in output.get("links") or () if other != link]

    return _edited(saved, socket[:-4], cut)


def _edited(whole: Any, path: Path, edit: Callable[[Any], None]) -> Any:
    """Only what lies on the path is copied."""
    whole = copy.copy(whole)
    if path:
        whole[path[0]] = _edited(whole[path[0]], path[1:], edit)
    else:
        edit(whole)
    return whole
