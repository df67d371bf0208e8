"""What the guards read from bytecode. It needs no torch, so any Python can run its cases."""

import pytest

from warmstart.guards.bytecode import lines_of

CASES = {
    "a.b.c + local.d": dict(globals=[("a", "b", "c")], attributes={"b", "c", "d"}),
    "a.b(local).c": dict(globals=[("a", "b")], attributes={"b", "c"}),
    "a.b.c = local": dict(globals=[("a", "b")], assigned=[("a", "b", "c")], stored={"c"}),
    "getattr(a.b, 'c', None)": dict(globals=[("a", "b", "c")], attributes={"b", "c"}),
    "hasattr(local.b['k'], 'c')": dict(globals=[], attributes={"b", "c"}),
    "getattr(local, name, a.b)": dict(globals=[("a", "b")], name_holders={"name"}),
    "getattr(a, name)": dict(globals=[("a",)], name_holders={"name"}),
    "getattr(a, 'b' + name)": dict(globals=[("getattr",), ("a",)], name_holders=set()),
    "getattr(a, name := local)": dict(globals=[("getattr",), ("a",)]),
    "from .a import b as c, d": dict(imports=[(".a", ("b",)), (".a", ("d",))]),
    "import a.b": dict(imports=[("a.b", ()), ("a", ())]),
    "x = local is None": dict(compared=None),
    "x = local.b is not a": dict(compared={"local", "b"}),
    "x = type(local)": dict(compared={"local"}),
}


@pytest.mark.parametrize(("source", "expected"), CASES.items())
def test_line_shows_what_it_reaches(source, expected):
    exec(f"def function(local, name):\n    {source}", scope := {})  # noqa: S102
    line = lines_of(scope["function"].__code__)[2]
    assert {name: getattr(line, name) for name in expected} == expected
