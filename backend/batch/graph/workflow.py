"""A workflow as one ComfyUI understands it, and each job's request to that ComfyUI."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import lora_slots, widgets, wildcards
from .conversion import Converted
from .files import WorkflowFile
from .inputs import Input, Inputs
from .layout import Layout
from .node_types import Address, NodeTypes, Prompt, all_inputs, is_from_pack, is_link, needed

Request = dict[str, Any]  # the body of `POST /prompt`


class Workflow:
    def __init__(self, file: WorkflowFile, types: NodeTypes, *, same_bits: bool = False) -> None:
        """With `same_bits`, all jobs wait for compiled code, whatever its nodes ask for."""
        self.file, self.types, self._same_bits = file, types, same_bits
        self._layout = _layout(file, types)
        converted = self._layout.converted if self._layout else Converted()
        self.nodes = {node: _bare(spec) for node, spec in (file.prompt or converted.nodes).items()}
        _refuse_unknown(self.nodes, types, converted.packs)
        used = [types[spec["class_type"]] for spec in self.nodes.values()]
        if not any(described.get("output_node") for described in used):
            raise ValueError("the workflow has no output. Add a node such as Save Image")
        ours = types.get("WarmstartCompileModel", {}).get("python_module")
        self.uses_warmstart = ours in {described.get("python_module", "") for described in used}
        wild = [] if file.prompt else [a for a, s in converted.sources.items() if s.has_wildcards]
        wild = list(filter(self._offers_choices, wild))
        self.inputs = Inputs(self.nodes, types, converted)
        #: The texts with `{a|b}` from which the browser would pick in each run.
        self.with_wildcards = [target for target in self.inputs.all if target.address in wild]
        #: Where a picture's layout is not what ran.
        self._unlike_layout = self._differences(converted) if file.prompt else {}
        self.needed = functools.cache(self._needed)

    def changes(self, values: Mapping[Input, Any]) -> dict[Address, Any]:
        """What the values make of the nodes' inputs."""
        found: dict[Address, Any] = {}
        slots: dict[Address, dict[str, Any]] = {}
        for target, value in values.items():
            if target.part:
                slots.setdefault(target.address, {})[target.part] = value
                continue
            found[target.address] = value
            if target.kind == "COMBO":
                found = self._following(target, value) | found
        for (node, name), parts in slots.items():
            found[node, name] = lora_slots.changed(self.nodes[node]["inputs"].get(name), parts)
        return found

    def request(self, values: Mapping[Input, Any], prefix: str) -> Request:
        """Its files are saved under `prefix`, so no text of a job is ever a path in ComfyUI."""
        prompt: Prompt = {
            node: spec | {"inputs": dict(spec["inputs"])} for node, spec in self.nodes.items()
        }
        for (node, name), value in (changes := self.changes(values)).items():
            prompt[node]["inputs"][name] = value
        for spec in prompt.values():
            inputs, described = spec["inputs"], self.types[spec["class_type"]]
            if described.get("output_node") and "filename_prefix" in inputs:
                inputs["filename_prefix"] = prefix
            # In the background, the first jobs would run uncompiled and give other bits.
            compiles = spec["class_type"].startswith("WarmstartCompile")
            if compiles and (self._same_bits or inputs.get("when", "auto") == "auto"):
                inputs["when"] = "before_sampling"
        if layout := self._layout and self._layout.showing(self._unlike_layout | changes):
            return {"prompt": prompt, "extra_data": {"extra_pnginfo": {"workflow": layout}}}
        return {"prompt": prompt}

    def is_from_pack(self, target: Input) -> bool:
        return is_from_pack(self.types[self.nodes[target.node]["class_type"]])

    def reads_lora_tags(self, target: Input) -> bool:
        """Its text reaches a pack's node that gives out a model or LoRAs."""
        reached = [target.node]
        for node in reached:
            described = self.types[self.nodes[node]["class_type"]]
            makes = list(map(str, described.get("output") or ()))
            if is_from_pack(described) and any("LORA" in it or it == "MODEL" for it in makes):
                return True
            texts = [[node, slot] for slot, it in enumerate(makes) if it != "CONDITIONING"]
            reached += [
                other
                for other, spec in self.nodes.items()
                if other not in reached and any(v in texts for v in spec["inputs"].values())
            ]
        return False

    def _needed(self, cut: frozenset[Address]) -> set[str]:
        """The nodes that run if those inputs get values in place of their links."""
        return set(needed(self.nodes, self.types, cut))

    def _following(self, target: Input, choice: Any) -> dict[Address, Any]:
        """What the browser sets along with a choice."""
        kind, saved = self.nodes[target.node]["class_type"], self.nodes[target.node]["inputs"]
        if kind == widgets.CUSTOM_COMBO:
            return {(target.node, "index"): widgets.option_index(saved, choice)}
        if not any(isinstance(option, dict) for option in target.settings.get("options", ())[:1]):
            return {}
        return {
            (target.node, name): declared.default
            for name, declared in all_inputs(
                self.types[kind], saved | {target.name: choice}
            ).items()
            if name.startswith(f"{target.name}.") and name not in saved
            if declared.default is not None
        }

    def _offers_choices(self, address: Address) -> bool:
        """If it does not, the text becomes what the browser always makes of it."""
        inputs, name = self.nodes[address[0]]["inputs"], address[1]
        picks = {wildcards.as_in_browser(inputs[name], choose) for choose in (min, max)}
        if len(picks) > 1:
            return True
        inputs[name] = picks.pop()
        return False

    def _differences(self, converted: Converted) -> dict[Address, Any]:
        return {
            (node, name): value
            for node, spec in self.nodes.items()
            for name, value in spec["inputs"].items()
            if name not in ("filename_prefix", "when")
            and (source := converted.sources.get((node, name)))
            and (source.has_wildcards or source.value != value)
        }


def _layout(file: WorkflowFile, types: NodeTypes) -> Layout | None:
    """Beside a prompt, only one that has the same nodes and links."""
    if file.layout is None:
        return None
    if file.prompt is None:
        return Layout(file.layout, types)
    with suppress(ValueError):
        layout = Layout(file.layout, types)
        if _wiring(layout.converted.nodes) == _wiring(file.prompt):
            return layout
    return None


def _wiring(nodes: Prompt) -> dict[str, Any]:
    return {
        node: (spec.get("class_type"), {k: v for k, v in spec["inputs"].items() if is_link(v)})
        for node, spec in nodes.items()
    }


def _bare(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Without `is_changed`, which a picture's prompt has and ComfyUI would believe."""
    meta = spec["_meta"] if isinstance(spec.get("_meta"), dict) else {}
    return {"class_type": spec.get("class_type"), "inputs": dict(spec["inputs"]), "_meta": meta}


def _refuse_unknown(nodes: Prompt, types: NodeTypes, packs: Mapping[str, str]) -> None:
    unknown: dict[str, dict[str, str]] = defaultdict(dict)
    for node, spec in nodes.items():
        if not isinstance(kind := spec["class_type"], str) or kind not in types:
            name = kind or spec["_meta"].get("title")  # the UI exports a missing node without one
            pack = "Warmstart" if str(kind).startswith("Warmstart") else packs.get(node)
            remedy = f"Install its pack, {pack}" if pack else "Install its pack"
            remedy = "Update ComfyUI, which has it built in" if pack == "comfy-core" else remedy
            unknown[remedy].setdefault(f"{name!r:.80}", node)
    if unknown:
        sentences = (
            f"ComfyUI has no {', '.join(f'{k} (node {n})' for k, n in kinds.items())}. {remedy}"
            for remedy, kinds in unknown.items()
        )
        raise ValueError(". ".join(sentences))
