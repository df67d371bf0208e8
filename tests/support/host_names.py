"""Finds in the source every name of ComfyUI's that the nodes use while a job runs."""

import ast
import re

from . import CHECKOUT

_HOST = re.compile(r"(comfy|comfy_execution)(\.|$)")
_BY_NAME = re.compile(r'"(comfy\.[a-z_.0-9]+\.[A-Z]\w+)"')
# The panel's files are left out, since no job runs them.
_NO_JOBS = "panel"


def _dotted(node):
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _names_in(text):
    tree, aliases = ast.parse(text), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {
                a.asname or "comfy": (a.asname and a.name) or "comfy"
                for a in node.names
                if _HOST.match(a.name)
            }
        elif isinstance(node, ast.ImportFrom) and not node.level and _HOST.match(node.module):
            aliases |= {a.name: f"{node.module}.{a.name}" for a in node.names}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        first, _, rest = ((node not in inner and _dotted(node)) or "").partition(".")
        if first in aliases:
            yield f"{aliases[first]}.{rest}".rstrip(".")
    yield from _BY_NAME.findall(text)


def used():
    """By dotted path, the files that use each, as `package/module`.

    A path may go on into a class's attributes.
    """
    found = {}
    for path in sorted((CHECKOUT / "nodes").rglob("*.py")):
        if path.parent.name != _NO_JOBS:
            for name in _names_in(path.read_text(encoding="utf-8")):
                found.setdefault(name, set()).add(f"{path.parent.name}/{path.stem}")
    return found
