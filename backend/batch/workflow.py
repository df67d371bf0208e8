"""Reads a workflow in either of ComfyUI's formats, and makes each job's prompt from it."""

import json
import logging
import random
from collections.abc import Mapping
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from ..base.checksum import digest
from . import text
from .inputs import Input, Inputs

Prompt = dict[str, dict[str, Any]]  # the API format
NodeTypes = Mapping[str, Any]  # what `GET /object_info` returns


def read(path: Path) -> dict[str, Any]:
    """All that can be checked before there is a ComfyUI to ask."""
    saved = text.parse_json(text.read(path, "Export it as JSON, in UTF-8"), path.name)
    if isinstance(saved, dict) and _is_prompt(saved.get("prompt")):  # the body of `POST /prompt`
        saved = saved["prompt"]
    if isinstance(saved, dict) and _is_ui(saved):
        _converter()
    elif not _is_prompt(saved):
        raise ValueError(f"{path.name} is not a workflow. Save one with File → Export (API)")
    return dict(saved)


def _is_ui(saved: dict[str, Any]) -> bool:
    return isinstance(saved.get("nodes"), list)


def _is_prompt(saved: Any) -> bool:
    def is_node(node: Any) -> bool:
        return isinstance(node, dict) and isinstance(node.get("inputs"), dict)

    return isinstance(saved, dict) and bool(saved) and all(map(is_node, saved.values()))


class Workflow:
    def __init__(self, saved: dict[str, Any], types: NodeTypes, *, same_bits: bool = False) -> None:
        """With `same_bits`, all jobs wait for compiled code, whatever its nodes ask for."""
        self.nodes: Prompt = _convert(saved, types) if _is_ui(saved) else saved
        self._types, self._same_bits = types, same_bits
        for node, spec in self.nodes.items():
            if not isinstance(kind := spec.get("class_type"), str) or kind not in types:
                remedy = "Install Warmstart" if "Warmstart" in str(kind) else "Install its pack"
                raise ValueError(f"ComfyUI has no {kind!r:.80}, which node {node} is. {remedy}")
        used = [types[spec["class_type"]] for spec in self.nodes.values()]
        if not any(described.get("output_node") for described in used):
            raise ValueError("the workflow has no output. Add a node such as Save Image")
        ours = types.get("WarmstartCompileModel", {}).get("python_module")
        self.uses_warmstart = ours in {described.get("python_module", "") for described in used}
        self.inputs = Inputs(self.nodes, types)
        essence = {node: (spec["class_type"], spec["inputs"]) for node, spec in self.nodes.items()}
        self.digest = digest(json.dumps(essence, sort_keys=True))

    def prompt(self, values: Mapping[Input, Any], prefix: str) -> Prompt:
        """Its files are saved under `prefix`, so no text of a job is ever a path in ComfyUI."""
        prompt: Prompt = {
            node: spec | {"inputs": dict(spec["inputs"])} for node, spec in self.nodes.items()
        }
        for target, value in values.items():
            prompt[target.node]["inputs"][target.name] = value
        for spec in prompt.values():
            inputs, described = spec["inputs"], self._types[spec["class_type"]]
            if described.get("output_node") and "filename_prefix" in inputs:
                inputs["filename_prefix"] = prefix
            # In the background, the first jobs would run uncompiled and give other bits.
            compiles = spec["class_type"].startswith("WarmstartCompile")
            if compiles and (self._same_bits or inputs.get("when", "auto") == "auto"):
                inputs["when"] = "before_sampling"
        return prompt


def _converter() -> Any:
    try:
        from comfy_cli.workflow_to_api import convert_ui_to_api
    except ImportError:
        raise ValueError(
            "the workflow is in the UI's format, which needs comfy-cli 1.23 or later. Run "
            "`pip install --upgrade comfy-cli`, or save it with File → Export (API)"
        ) from None
    return convert_ui_to_api


def _convert(saved: dict[str, Any], types: NodeTypes) -> Prompt:
    convert, random_state = _converter(), random.getstate()
    log, warnings = logging.getLogger("comfy_cli"), BufferingHandler(2**20)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    random.seed(0)  # converting picks from each `{a|b}`, and a resumed run has to pick the same
    try:
        prompt: Prompt = convert(_as_in_a_browser(saved), types)
        complaints = [record.getMessage() for record in warnings.buffer]
    except Exception as error:
        complaints = [str(error)]
    finally:
        log.removeHandler(warnings)
        random.setstate(random_state)
    if complaints:  # it would go on without the node that it could not read
        cause = complaints[0].rstrip(".")
        raise ValueError(f"the workflow cannot be converted ({cause}). Use File → Export (API)")
    return prompt


def _as_in_a_browser(saved: dict[str, Any]) -> Any:
    """There 4.0 is 4, so a link to either is one to node 4."""

    def number(written: str) -> float:
        return int(found) if (found := float(written)).is_integer() else found

    return json.loads(json.dumps(saved), parse_float=number)
