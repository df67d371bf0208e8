"""Builds the panel's own jobs, which run copies of a user's nodes and save nothing.

ComfyUI forgets the results of nodes that are not in the running prompt. So a side job holds the
user's whole prompt, unchanged and not asked for, and their next Run finds its results as they were.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..comfyui.jobs import SIDE_JOB, Outcome, Stage, outcome
from ..comfyui.prompts import (
    Link,
    Prompt,
    class_of,
    is_link,
    is_output,
    links,
    output_types,
    upstream,
)
from .waypoint import WAYPOINT

Inputs = dict[str, Any]
#: Is given the values at a waypoint. Unless it returns others, they go on.
Visit = Callable[[list[Any]], list[Any] | None]


class Impossible(Exception):
    """There can be no such job. Its message tells the user why."""


class SideJob:
    def __init__(self, kept: Prompt, workflow: str | None) -> None:
        self.id, self.workflow = str(uuid.uuid4()), workflow
        self.visits: dict[str, Visit] = {}  # by the waypoint's name
        self._prompt = {node: _spec(it["class_type"], it["inputs"]) for node, it in kept.items()}
        self._copies: defaultdict[str, list[str]] = defaultdict(list)
        self._marks: dict[str, dict[str, bool]] = {"brief": {}, "without": {}}
        self._outcome: Outcome | None = None

    def add(self, class_type: str, inputs: Inputs) -> Link:
        node = f"warmstart_{self.id[:8]}_{len(self._prompt)}"
        self._prompt[node] = _spec(class_type, inputs)
        return [node, 0]

    def waypoint(self, value: Link, after: Link | None, visit: Visit | None = None) -> Link:
        """Whatever takes the result runs after `after`, and is never answered from the cache."""
        name = f"{self.id} {len(self._prompt)}"
        if visit is not None:
            self.visits[name] = visit
        return self.add(
            WAYPOINT, {"value": value, "name": name} | ({"after": after} if after else {})
        )

    def bring(
        self, prompt: Prompt, wanted: Link, instead: Mapping[str, Callable[[Inputs], Link]] = {}
    ) -> Link:
        """Makes an output of `prompt` part of this job. A node is copied only if it is not there.

        The function that `instead` has for a node gets its inputs, and gives its only output.
        """
        nodes: dict[str, str] = {}
        replaced: dict[str, Link] = {}

        def here(link: Link) -> Link:
            return replaced.get(link[0]) or [nodes[link[0]], link[1]]

        for node in _in_order(prompt, wanted[0]):
            spec = prompt[node]
            inputs = {k: here(it) if is_link(it) else it for k, it in spec["inputs"].items()}
            if node in instead:
                replaced[node] = instead[node](inputs)
            elif is_output(spec) and not spec["class_type"].startswith("Preview"):
                replaced[node] = inputs[_passed_on(prompt, spec)]
            else:
                nodes[node] = self._copy(node, _spec(spec["class_type"], inputs))
        return here(wanted)

    def _copy(self, node: str, spec: dict[str, Any]) -> str:
        for known in (node, *self._copies[node]):
            if self._prompt.get(known) == spec:
                return known
        _require_free(spec)
        self._copies[node].append(self.add(spec["class_type"], spec["inputs"])[0])
        return self._copies[node][-1]

    def repeat(self, prompt: Prompt, node: str, after: Link | None, *, without: bool) -> Link:
        """A node runs again on the same inputs, for a few steps, and perhaps without Warmstart."""
        if node not in prompt:
            raise Impossible("the node that ran it was made by another node, and cannot run alone")
        if is_output(spec := prompt[node]):
            raise _writes(spec)
        _require_free(spec)
        inputs = dict(spec["inputs"])
        for name in (linked := [name for name, value in inputs.items() if is_link(value)]):
            inputs[name] = self.bring(prompt, inputs[name])
        for name in linked:
            inputs[name] = self.waypoint(inputs[name], after)
        copy = self.add(spec["class_type"], inputs)
        self._marks["brief"][copy[0]], self._marks["without"][copy[0]] = True, without
        return copy

    def body(self, last: Link) -> dict[str, Any]:
        """For ComfyUI's `POST /prompt`. The job ends at the waypoint `last`."""
        extra = {SIDE_JOB: self._marks, "preview_method": "none"}
        prompt, self._prompt = self._prompt, {}
        return {
            "prompt_id": self.id,
            "prompt": prompt,
            "partial_execution_targets": [last[0]],
            "extra_data": extra | {"extra_pnginfo": {"workflow": {"id": self.workflow}}},
        }

    @property
    def outcome(self) -> Outcome | None:
        """None until it is posted. It outlasts ComfyUI's history."""
        if self._outcome is None or self._outcome.stage in (Stage.QUEUED, Stage.RUNNING):
            gone = Outcome(Stage.CANCELLED) if self._outcome else None
            self._outcome = outcome(self.id) or gone
        return self._outcome

    @property
    def is_under_way(self) -> bool:
        return (now := self.outcome) is not None and now.stage in (Stage.QUEUED, Stage.RUNNING)


def _spec(class_type: str, inputs: Inputs) -> dict[str, Any]:
    """Without what ComfyUI has noted on a node, such as whether its file had changed back then."""
    return {"class_type": class_type, "inputs": inputs}


def _in_order(prompt: Prompt, node: str) -> list[str]:
    needs = {it: [link[0] for link in links(prompt[it])] for it in upstream(prompt, [node])}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise Impossible("the workflow's links go in a circle") from None
    if missing := [it for it in order if it not in prompt]:
        raise Impossible(f"a link comes from the node {missing[0]}, which is not in the workflow")
    return order


def _passed_on(prompt: Prompt, spec: Mapping[str, Any]) -> str:
    """The input that a node which saves, such as Save Image, also gives as its output."""
    names = [name for name, value in spec["inputs"].items() if is_link(value)]
    if len(names) == 1:
        source, slot = spec["inputs"][names[0]]
        if output_types(prompt[source])[slot : slot + 1] == output_types(spec):
            return str(names[0])
    raise _writes(spec)


def _writes(spec: Mapping[str, Any]) -> Impossible:
    return Impossible(f"it needs the node {spec['class_type']}, which may also save files")


def _require_free(spec: Mapping[str, Any]) -> None:
    if getattr(class_of(spec), "API_NODE", False):
        raise Impossible(f"it would run the node {spec['class_type']} again, which costs credits")
