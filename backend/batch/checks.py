"""Finds what is wrong with a job before ComfyUI is asked to run it."""

import difflib
import functools
from typing import Any

from . import values
from .graph.inputs import Input
from .graph.node_types import Address, all_inputs, is_link
from .graph.workflow import Workflow
from .jobs import Job
from .used_files import UsedFiles


class Checks:
    """Ranges and lists count only if it is `thorough`, since a node may have its own rules."""

    def __init__(self, workflow: Workflow, files: UsedFiles, *, thorough: bool) -> None:
        self._workflow, self._files, self._thorough = workflow, files, thorough
        self._watched = functools.cache(self._inputs_to_watch)
        self._choice_problem = functools.cache(self._not_a_choice)

    def problem(self, job: Job) -> str | None:
        own, common = self._watched(tuple(job.values))
        for target in own:
            if not self._is_off(target, job) and (found := self._value(target, job.value(target))):
                return found
        return common

    def _inputs_to_watch(self, given: tuple[Input, ...]) -> tuple[list[Input], str | None]:
        """Those to check for each job that sets these, and what is wrong with all the others."""
        changed = frozenset(target.address for target in given)
        running = self._workflow.needed(changed)
        used = [target for target in self._workflow.inputs.all if target.node in running]
        if not self._thorough:  # ComfyUI would not refuse these, or not say why
            used = [it for it in used if it.upload or it.part == "lora" or "closed" in it.settings]
        rest = [target for target in used if target.address not in changed]
        saved = (self._value(it, it.saved) for it in rest if not self._is_off(it, Job(0, 0, {})))
        common = next(filter(None, saved), None) or self._missing(running, changed)
        return [target for target in used if target.address in changed], common

    def _is_off(self, target: Input, job: Job) -> bool:
        if not target.part:
            return False
        saved = self._workflow.nodes[target.node]["inputs"].get(target.name) or {}
        return not self._workflow.changes(job.values).get(target.address, saved).get("on")

    def _value(self, target: Input, value: Any) -> str | None:
        if value is None or is_link(value):
            return None
        if target.upload and isinstance(value, str):
            if not self._files.is_missing(value) or value in target.choices:
                return None
            return f"{target} is {value!r:.80}, which is neither here nor among ComfyUI's inputs"
        if target.kind == "COMBO" and not isinstance(value, list | dict):
            return self._choice_problem(target, value)
        if target.kind in ("INT", "FLOAT") and isinstance(value, int | float):
            if value < (least := target.settings.get("min", value)):
                return f"{target} is {value}, which is below its minimum of {least}"
            if value > (most := target.settings.get("max", value)):
                return f"{target} is {value}, which is above its maximum of {most}"
        return None

    def _not_a_choice(self, target: Input, value: Any) -> str | None:
        if value in target.choices or "remote" in target.settings:
            return None
        if target.part and values.choice(str(value), target) in target.choices:
            return None
        close = difflib.get_close_matches(str(value), list(map(str, target.choices)), 1)
        advice = f". The nearest is {close[0]!r}" if close else ""
        return f"{target} is {value!r:.80}, which is not in ComfyUI's list{advice}"

    def _missing(self, running: set[str], changed: frozenset[Address]) -> str | None:
        nodes = self._workflow.nodes
        for node in sorted(running) if self._thorough else ():
            kind, saved = nodes[node]["class_type"], nodes[node]["inputs"]
            for name, value in saved.items():
                if is_link(value) and value[0] not in nodes and (node, name) not in changed:
                    return f"{node}.{name} is linked to node {value[0]}, which is not there"
            for name, declared in all_inputs(self._workflow.types[kind], saved).items():
                is_given = name in saved or (node, name) in changed or declared.grows
                if declared.required and not is_given:
                    return f"node {node} ({kind}) has nothing at its input {name}"
        return None
