"""The inputs of a workflow that a job can set, and the names that people call them by."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import lora_slots, media, widgets
from .conversion import Converted
from .node_types import Address, Declared, NodeTypes, Prompt, all_inputs, is_link, needed
from .roles import Roles

_KINDS = {bool: "BOOLEAN", int: "INT", float: "FLOAT", str: "STRING"}
_SHORT_NAMES = {
    "noise_seed": "seed", "lora_name": "lora", "ckpt_name": "checkpoint", "unet_name": "checkpoint",
    "sampler_name": "sampler",
}  # fmt: skip
_SIDES = {
    "prompt": "positive", "positive": "positive", "positive prompt": "positive",
    "negative": "negative", "negative prompt": "negative",
}  # fmt: skip
# Of the ways to read a name, the most exact one counts.
_BY_ID, _BY_TITLE, _BY_CLASS, _ROLE, _SHOWN, _OWN, _TITLE, _UNUSED = range(8)


@dataclass(frozen=True, eq=False)
class Input:
    node: str
    name: str
    kind: str  # one of `_KINDS`, or COMBO
    saved: Any = None  # in the workflow: a value, a link, or None
    choices: tuple[Any, ...] = ()
    makes: frozenset[str] = frozenset()  # the types of its node's outputs
    at_source: bool = False  # its node is fed by no other
    settings: Mapping[str, Any] = field(default_factory=dict)  # such as its `min`
    upload: str | None = None  # the kind of file that it takes from ComfyUI's input folder
    part: str = ""  # of a slot of Power Lora Loader

    @functools.cached_property
    def address(self) -> Address:
        return self.node, self.name

    @functools.cached_property
    def id(self) -> str:
        return ".".join(filter(None, (self.node, self.name, self.part)))

    def __str__(self) -> str:
        return self.id


Group = tuple[Input, ...]  # what one name sets


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Without the differences that people do not mean: case, and spaces for underscores."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


class Inputs:
    def __init__(self, nodes: Prompt, types: NodeTypes, converted: Converted) -> None:
        self._nodes, self._types, self._shown = nodes, types, converted.shown
        self._shared = converted.shared()
        self._needed = set(needed(nodes, types))
        self._of = {node: list(self._inputs_of(node)) for node in nodes}
        self.all = [target for targets in self._of.values() for target in targets]
        self._at = {target.address: target for target in self.all if not target.part}
        labels = defaultdict(list)
        for (_, _, name), addresses in self._shown.items():
            for address in addresses:
                labels[address].append(name)
        self._roles = Roles(nodes, types, labels)
        #: All text that reaches a sampler.
        self.prose = {t for texts in self._roles.texts.values() for t in self._group(texts)}
        ranked: dict[tuple[int, str], dict[Group, None]] = defaultdict(dict)
        for rank, name, group in (*self._own_names(), *self._shown_names(), *self._role_names()):
            if group and not (rank > _ROLE and self._is_of_other_side(name, group)):
                is_used = rank == _BY_ID or any(t.node in self._needed for t in group)
                ranked[rank if is_used else _UNUSED, plain(name)][group] = None
        self._named = {name: list(ranked[rank, name]) for rank, name in sorted(ranked)[::-1]}

    def called(self, name: str) -> list[Group]:
        return self._named.get(plain(name), [])

    def find(self, name: str) -> Group:
        found = self.called(name)
        if len(found) > 1:
            targets = (target for group in found for target in group)
            options = ", ".join(f"{target} ({self._title(target.node)})" for target in targets)
            raise ValueError(f"{name!r:.60} fits several inputs. Write one of: {options}")
        if not found:
            near = self.nearest(name, 0.6)
            advice = f"The nearest is {near}" if near else "Write NODE.input"
            raise ValueError(f"the workflow has no input {name!r:.60}. {advice}")
        return found[0]

    def nearest(self, name: str, likeness: float) -> str | None:
        close = difflib.get_close_matches(plain(name)[:80], self._named, 1, likeness)
        return f"{close[0]!r} ({self._named[close[0]][0][0]})" if close else None

    def is_unused(self, group: Group) -> bool:
        return not any(target.node in self._needed for target in group)

    def _own_names(self) -> Iterator[tuple[int, str, Group]]:
        for node, targets in self._of.items():
            owners = node, self._title(node), self._nodes[node]["class_type"]
            for target in targets:
                names = [target.id.removeprefix(f"{node}.")]
                names += [target.name] * (target.part == "lora")
                for rank, owner in enumerate(owners):
                    yield from ((rank, f"{owner}.{name}", (target,)) for name in names)
                if not is_link(target.saved):
                    names.append(self._short_name(target))
                    yield from ((_OWN, name, (target,)) for name in names if name)
                    if len(targets) == 1:
                        yield _TITLE, self._title(node), (target,)

    def _short_name(self, target: Input) -> str:
        if not target.part:
            return _SHORT_NAMES.get(target.name, target.name.rpartition(".")[2])
        own = self._nodes[target.node]["inputs"]
        filled = [name for name, value in own.items() if lora_slots.is_slot(value)]
        return target.part if target.name in (filled or [lora_slots.name(1)]) else ""

    def _shown_names(self) -> Iterator[tuple[int, str, Group]]:
        """A subgraph's node is named like any other, with the inputs that it shows."""
        typed = defaultdict(set)
        for (host, title, name), addresses in self._shown.items():
            group = self._group(addresses)
            yield from ((_BY_ID, f"{host}.{name}", group), (_BY_TITLE, f"{title}.{name}", group))
            if group and not any(is_link(target.saved) for target in group):
                rank = _TITLE if ":" in host else _SHOWN
                yield from ((rank, it, group) for it in (name, _SHORT_NAMES.get(name)) if it)
                typed[host, title].add(group)
        for (_, title), groups in typed.items():
            if len(groups) == 1:
                yield _TITLE, title, groups.pop()

    def _role_names(self) -> Iterator[tuple[int, str, Group]]:
        found = {name: self._roles.prompts(side) for name, side in _SIDES.items()}
        found |= {side: self._roles.sizes(side) for side in ("width", "height")}
        for name, groups in (found | {"seed": [self._roles.seeds()]}).items():
            for group in groups:
                twins = (it for shared in self._shared if group & {*shared} for it in shared)
                yield _ROLE, name, self._group([*group, *twins])

    def _is_of_other_side(self, name: str, group: Group) -> bool:
        """Some encoders call their text `prompt`, also when it is the negative one."""
        other = {"positive": "negative", "negative": "positive"}.get(_SIDES.get(plain(name), ""))
        return other is not None and any(t.address in self._roles.texts[other] for t in group)

    def _group(self, addresses: Iterable[Address]) -> Group:
        return tuple(self._at[address] for address in sorted({*addresses} & self._at.keys()))

    def _title(self, node: str) -> str:
        spec = self._nodes[node]
        return str(spec["_meta"].get("title") or spec["class_type"])

    def _inputs_of(self, node: str) -> Iterator[Input]:
        kind_of_node, saved = self._nodes[node]["class_type"], self._nodes[node]["inputs"]
        described = self._types[kind_of_node]
        makes = frozenset(map(str, described.get("output") or ()))
        make = functools.partial(
            Input, node, makes=makes, at_source=not any(map(is_link, saved.values()))
        )
        if kind_of_node == widgets.CUSTOM_COMBO:  # whose other inputs follow from this one
            choices = tuple(filter(None, widgets.options(saved)))
            yield make("choice", "COMBO", saved.get("choice"), choices, settings={"closed": True})
            return
        if kind_of_node == lora_slots.NODE:
            loras = all_inputs(self._types.get("LoraLoader", {}), {}).get("lora_name")
            choices = (lora_slots.NONE, *(loras.choices if loras else ()))
            for name, slot in lora_slots.slots(saved).items():
                for part, kind in lora_slots.PARTS.items():
                    yield make(name, kind, slot.get(part), choices * (kind == "COMBO"), part=part)
        declared = all_inputs(described, saved)
        for name in saved | declared:
            it, value = declared.get(name) or Declared(name, "", {}, False), saved.get(name)
            if it.kind == "COMBO" or it.is_selector:
                upload = it.upload or media.kind_of(value)
                yield make(name, "COMBO", value, it.choices, settings=it.settings, upload=upload)
            elif it.kind in _KINDS.values():
                yield make(name, it.kind, value, settings=it.settings)
            elif found := _KINDS.get(type(value)) or self._kind_of_link(value):  # it takes any type
                yield make(name, found, value)

    def _kind_of_link(self, value: Any) -> str | None:
        if not is_link(value) or value[0] not in self._nodes:
            return None
        outputs = self._types[self._nodes[value[0]]["class_type"]].get("output") or ()
        return next((it for it in outputs[value[1] : value[1] + 1] if it in _KINDS.values()), None)
