"""Finds in the source every name of ComfyUI's that the nodes use while a job runs."""

import re

from plugin.nodes.comfyui.survey import names_in

from . import CHECKOUT

_BY_NAME = re.compile(r'"(comfy\.[a-z_.0-9]+\.[A-Z]\w+)"')
# The panel's files are left out, since no job runs them.
_NO_JOBS = "panel"


def used():
    """By dotted path, the files that use each, as `package/module`.

    A path may go on into a class's attributes.
    """
    found = {}
    for path in sorted((CHECKOUT / "nodes").rglob("*.py")):
        if path.parent.name != _NO_JOBS:
            text = path.read_text(encoding="utf-8")
            for name in (*names_in(text), *_BY_NAME.findall(text)):
                found.setdefault(name, set()).add(f"{path.parent.name}/{path.stem}")
    return found
