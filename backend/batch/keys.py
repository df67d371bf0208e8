"""Sums up what a job would really run. Output folders resume by it, so it must never change."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from ..base.checksum import digest
from .graph import lora_slots, widgets
from .graph.inputs import Input
from .graph.node_types import Address, all_inputs, is_from_pack, is_link
from .graph.workflow import Workflow
from .used_files import UsedFiles

_BITS = 128


class Runs:
    """A run is the sum of a hash for each input that counts, so a job only costs its own values."""

    def __init__(self, workflow: Workflow, files: UsedFiles) -> None:
        self._workflow, self._files = workflow, files
        self._uploads = {target.address for target in workflow.inputs.all if target.upload}
        self._declared = {
            node: all_inputs(workflow.types[spec["class_type"]], spec["inputs"])
            for node, spec in workflow.nodes.items()
        }
        self._rest = functools.cache(self._sum_without)
        self._starts = functools.cache(self._start)

    def of(self, values: Mapping[Input, Any]) -> int:
        changes = self._workflow.changes(values)
        total, running = self._rest(tuple(changes))
        for address, value in changes.items():
            if address[0] in running:
                total += self._term(address, value)
        return total % 2**_BITS

    def _sum_without(self, changed: tuple[Address, ...]) -> tuple[int, set[str]]:
        running, total = self._workflow.needed(frozenset(changed)), 0
        for node in running:
            spec = self._workflow.nodes[node]
            own = [((node, name), value) for name, value in spec["inputs"].items()]
            total += _hash(f"{node} {spec['class_type']}")
            total += sum(self._term(at, value) for at, value in own if at not in changed)
        return total, running

    def _term(self, address: Address, value: Any) -> int:
        start, default = self._starts(address)
        if value == default or not (start or is_link(value)):
            return 0
        if isinstance(value, str):
            if address in self._uploads:  # whatever it is called, wherever it is
                value = self._files.of_input(value) or value
            return _hash(f"{start} '{value}' {self._files.of_models(value)}")
        if isinstance(value, int | float):
            return _hash(f"{start} {_whole_numbers(value)}")
        if lora_slots.is_slot(value) and not value.get("on"):
            return 0
        written = json.dumps(_whole_numbers(value), sort_keys=True)
        return _hash(f"{' '.join(address)} {written} {self._files.of_models(value)}")

    def _start(self, address: Address) -> tuple[str, Any]:
        """How an input's text begins, if its value counts, and the value that does not count.

        That is the default of an optional input, which an update of ComfyUI may have added.
        """
        declared = self._declared[address[0]].get(address[1])
        default = declared.default if declared and not declared.required else None
        return " ".join(address) * self._has_effect(address), default

    def _has_effect(self, address: Address) -> bool:
        (node, name), kind = address, self._workflow.nodes[address[0]]["class_type"]
        described, declared = self._workflow.types[kind], self._declared[node].get(name)
        if name == "filename_prefix" and described.get("output_node"):
            return False
        if name == "when" and kind.startswith("WarmstartCompile"):
            return False
        if kind == lora_slots.NODE:
            return name.lower().startswith("lora_")
        if declared is None:  # a widget that only the browser knows, unless the node takes any
            return "." in name or is_from_pack(described) or (kind, name) == widgets.COMBO_INDEX
        return declared.kind not in widgets.VIEWERS


def key(run: int, label: str, occurrence: int) -> str:
    return digest(f"{run:x} {occurrence} {label}")[:16]


def _hash(text: str) -> int:
    return int(digest(text)[: _BITS // 4], 16)


def _whole_numbers(value: Any) -> Any:
    """The browser writes 1 where Python writes 1.0."""
    if isinstance(value, dict):
        return {name: _whole_numbers(part) for name, part in value.items() if part is not None}
    return int(value) if isinstance(value, float) and value.is_integer() else value
