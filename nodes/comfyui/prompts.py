"""Reads a prompt, which is ComfyUI's name for a job's nodes by their ids."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

Prompt = Mapping[str, Any]
Link = list[Any]  # a node's id, and the number of its output

_MODEL_FILE = re.compile(r"[^\\/]+\.(safetensors|sft|ckpt|pt|pth|gguf|bin)$")


def is_link(value: object) -> bool:
    return type(value) is list and len(value) == 2 and type(value[0]) is str


def links(spec: Mapping[str, Any]) -> list[Link]:
    return list(filter(is_link, spec["inputs"].values()))


def upstream(prompt: Prompt, nodes: Iterable[str]) -> set[str]:
    """These nodes, and all that they need."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) in prompt and node not in found:
            found.add(node)
            waiting += [source for source, _ in links(prompt[node])]
    return found


def class_of(spec: Mapping[str, Any]) -> Any:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS.get(spec["class_type"])  # ComfyUI's `nodes`


def is_output(spec: Mapping[str, Any]) -> bool:
    return bool(getattr(class_of(spec), "OUTPUT_NODE", False))


def output_types(spec: Mapping[str, Any]) -> list[str]:
    return [f"{name}" for name in getattr(class_of(spec), "RETURN_TYPES", ())]


def file_behind(prompt: Prompt, node: str | None) -> str:
    """The file that the loader names from which one of our nodes has its only link."""
    inputs = prompt[node]["inputs"] if node is not None and node in prompt else {}
    name = next((name for name, value in inputs.items() if is_link(value)), None)
    for _ in prompt:  # at most, even in a circle
        link: Any = inputs.get(name)
        if not is_link(link) or link[0] not in prompt:
            break
        inputs = prompt[link[0]]["inputs"]
    files = (_MODEL_FILE.search(value[-300:]) for value in inputs.values() if type(value) is str)
    return next((file[0] for file in files if file), "")
