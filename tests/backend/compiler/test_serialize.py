"""A graph means the same in a process that has imported nothing else of ours."""

import re
from pathlib import Path

from support import CHECKOUT
from warmstart.compiler import serialize


def test_every_module_that_defines_an_operator_comes_with_it():
    sources = (path for name in ("backend", "nodes") for path in (CHECKOUT / name).rglob("*.py"))
    defining = {p for p in sources if re.search(r"\bdefine\(\s*f?\"", p.read_text("utf-8"))}
    assert defining == {Path(module.__file__) for module in serialize.OPERATOR_MODULES}
