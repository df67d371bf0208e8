"""The inputs of a workflow that a job can set, and the names that people call them by."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_KINDS = {bool: "BOOLEAN", int: "INT", float: "FLOAT", str: "STRING"}
_SHORT_NAMES = {
    "noise_seed": "seed", "lora_name": "lora", "ckpt_name": "checkpoint", "unet_name": "checkpoint",
    "sampler_name": "sampler",
}  # fmt: skip
_HOW_TO_NAME = "Write NODE.input, or begin the name with # if it is only a note"


@dataclass(frozen=True)
class Input:
    node: str
    name: str
    kind: str = field(compare=False)  # one of `_KINDS`, or COMBO
    saved: Any = field(compare=False)  # in the workflow: a value, a link, or None
    choices: tuple[Any, ...] = field(compare=False)
    makes: frozenset[str] = field(compare=False)  # the types of its node's outputs
    at_source: bool = field(compare=False)  # its node is fed by no other

    def __str__(self) -> str:
        return f"{self.node}.{self.name}"


@functools.lru_cache(maxsize=1024)  # each row of a job file repeats its columns
def plain(name: str) -> str:
    """Without the differences that people do not mean: case, and spaces for underscores."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def is_name_column(column: str) -> bool:
    """That column names a job's files, and sets no input."""
    return plain(column) == "name"


class Inputs:
    def __init__(self, nodes: Mapping[str, Any], types: Mapping[str, Any]) -> None:
        self._nodes, self._types = nodes, types
        self._of = {node: list(self._inputs_of(node)) for node in nodes}
        ranked: dict[tuple[int, str], dict[Input, None]] = defaultdict(dict)
        for rank, name, target in self._names():
            ranked[rank, plain(name)][target] = None
        # Of the ways to read a name, the most exact one counts.
        self._named = {name: list(ranked[rank, name]) for rank, name in sorted(ranked)[::-1]}

    def called(self, name: str) -> list[Input]:
        return self._named.get(plain(name), [])

    def find(self, name: str) -> Input:
        found = self.called(name)
        if len(found) > 1:
            options = ", ".join(f"{target} ({self._title(target.node)})" for target in found)
            raise ValueError(f"{name!r:.60} fits several inputs. Write one of: {options}")
        if not found:
            close = difflib.get_close_matches(plain(name)[:80], self._named, n=1)
            advice = f"The nearest is {self._named[close[0]][0]}" if close else _HOW_TO_NAME
            raise ValueError(f"the workflow has no input {name!r:.60}. {advice}")
        return found[0]

    def find_columns(self, columns: Iterable[str]) -> dict[Input, str]:
        found: dict[Input, str] = {}
        for column in columns:
            if not is_name_column(column):
                if (target := self.find(column)) in found:
                    raise ValueError(f"{found[target]!r} and {column!r} both set {target}")
                found[target] = column
        return found

    def _names(self) -> Iterator[tuple[int, str, Input]]:
        """Each name of each input, after its rank: the lower, the more exact."""
        for node, targets in self._of.items():
            owners = node, self._title(node), self._nodes[node]["class_type"]
            for target in targets:
                for rank, owner in enumerate(owners):
                    yield rank, f"{owner}.{target.name}", target
                if not _is_link(target.saved):
                    yield 3, target.name, target
                    yield 3, _SHORT_NAMES.get(target.name, target.name), target
                    if len(targets) == 1:
                        yield 4, self._title(node), target
        positive = [*self._texts("positive"), *self._texts("conditioning", only="BasicGuider")]
        for target in positive:
            yield from ((5, name, target) for name in ("prompt", "positive", "positive prompt"))
        for target in self._texts("negative"):
            if target not in positive:  # as when the negative is the prompt, zeroed out
                yield from ((5, name, target) for name in ("negative", "negative prompt"))

    def _texts(self, side: str, only: str | None = None) -> Iterator[Input]:
        """The texts that reach the inputs called `side`."""
        other = "positive" if side == "negative" else "negative"
        users = (spec for spec in self._nodes.values() if only in (None, spec["class_type"]))
        links, seen = [spec["inputs"].get(side) for spec in users], set()
        while links:
            if not _is_link(link := links.pop()) or link[0] in seen or link[0] not in self._nodes:
                continue
            seen.add(node := link[0])
            yield from (t for t in self._of[node] if t.kind == "STRING" and not _is_link(t.saved))
            for name, (kind, *_) in self._declared(node).items():
                if kind in ("CONDITIONING", "STRING") and name != other:
                    links.append(self._nodes[node]["inputs"].get(name))

    def _title(self, node: str) -> str:
        spec = self._nodes[node]
        title = spec["_meta"].get("title") if isinstance(spec.get("_meta"), dict) else None
        return str(title or spec["class_type"])

    def _declared(self, node: str) -> dict[str, Any]:
        groups = self._types[self._nodes[node]["class_type"]].get("input", {})
        declared = (groups.get("required") or {}) | (groups.get("optional") or {})
        return {name: spec for name, spec in declared.items() if spec and isinstance(spec, list)}

    def _inputs_of(self, node: str) -> Iterator[Input]:
        saved, declared = self._nodes[node]["inputs"], self._declared(node)
        outputs = self._types[self._nodes[node]["class_type"]].get("output") or ()
        makes, at_source = frozenset(map(str, outputs)), not any(map(_is_link, saved.values()))
        for name in saved | declared:
            kind, *rest = declared.get(name, [None])
            settings = rest[0] if rest and isinstance(rest[0], dict) else {}
            choices: Any = ()
            if isinstance(kind, list) or kind == "COMBO":
                kind, choices = "COMBO", settings.get("options", ()) if kind == "COMBO" else kind
            elif kind not in _KINDS.values():  # a pack's own widget, or no widget at all
                kind = _KINDS.get(type(saved.get(name)))
            if kind is not None:
                yield Input(node, name, kind, saved.get(name), tuple(choices), makes, at_source)


def _is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
