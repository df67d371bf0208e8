"""On a torch whose private parts have changed, models run uncompiled and one message says why."""

import ast
import importlib
import re

import pytest
import torch
from torch.testing import assert_close

from support import CHECKOUT
from support.marks import on_request
from support.processes import python
from support.toys import Block, Session, Stack, tokens
from warmstart.compiler import worker
from warmstart.runtime.engine import Engine
from warmstart.torchutil import internals, toolchain

ADVICE = f"Update Warmstart, or install torch {internals.NEWEST_TRIED}"
#: These use the tracer and Inductor, in a worker or under `selftest`.
SLOW = re.compile(r"_(inductor|dynamo|subclasses|decomp|dispatch\.|guards|functorch)|fx\.")
COMPILE = """
import torch, warmstart
del torch._C._is_cow_tensor
layer, x = torch.nn.Linear(2, 2), torch.ones(2)
expected = layer(x)
assert warmstart.compile(layer) is layer and torch.equal(layer(x), expected)
assert warmstart.restore(layer) is layer
print(*warmstart.snapshot()["messages"], sep="\\n")
"""


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{it.name}" for it in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_every_private_name_that_the_host_uses_is_checked_and_is_there():
    used = {
        name.removeprefix("torch.")
        for file in (CHECKOUT / "backend").rglob("*.py")
        for name in private_names(file.read_text(encoding="utf-8"))
        if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", name)
    }
    checked = [f"{name}." for name in (*internals.NAMES, *internals.NAMES_FOR_CUDA)]
    unchecked = {name for name in used if not any(it.startswith(f"{name}.") for it in checked)}
    assert not {name for name in unchecked if not SLOW.match(name)}, "add them to internals.NAMES"
    assert internals.problem() is None


@pytest.mark.parametrize("how", ["removed", "changed"])
def test_changed_name_is_found_before_anything_runs(monkeypatch, how):
    monkeypatch.setattr(internals, "problem", internals.problem.__wrapped__)
    monkeypatch.setattr(torch._C, "_storage_Use_Count", lambda storage, device: 1)
    if how == "removed":
        monkeypatch.delattr(torch._C, "_storage_Use_Count")
    cause = "_storage_Use_Count" if how == "removed" else "missing 1 required"
    assert cause in toolchain.torch_problem() and toolchain.torch_problem().endswith(ADVICE)


def test_compile_leaves_a_module_as_it_is():
    (message,) = python(COMPILE).communicate()[0].splitlines()
    assert "_is_cow_tensor" in message and ADVICE in message


def assert_one_message(engine, cause):
    with Session(engine, Stack()) as step:
        for x in (tokens(), tokens()[:1]):
            assert_close(step(x), step.model(x))
    (message,) = engine.snapshot()["messages"]
    assert f"torch {torch.__version__} does not work as expected" in message
    assert cause in message and ADVICE in message and not step.counted["compiled_calls"]


def test_changed_tracer(quick_engine, monkeypatch):
    symbols = importlib.import_module("warmstart.compiler.symbols")
    monkeypatch.setattr(symbols, "LocalSource", lambda name, frame: None)
    assert_one_message(quick_engine, "'frame'")


@on_request
def test_changed_compiler(tmp_path, monkeypatch):
    gone = "import sys; sys.modules['torch._inductor.select_algorithm'] = None"
    monkeypatch.setattr(worker, "_START", gone + worker._START)
    with Session(engine := Engine(tmp_path), Stack()) as step:
        assert_close(step(tokens()), step.model(tokens()))
    (message,) = engine.snapshot()["messages"]
    assert "select_algorithm" in message and ADVICE in message


class Choosy(Block):
    def forward(self, x):
        return x * (2 if type(x.shape[1]) is int else None)


def test_a_blocks_own_fault_is_not_put_on_torch(quick_engine):
    model = Stack(Choosy)
    with Session(quick_engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
    (message,) = quick_engine.snapshot()["messages"]
    assert "tracing failed (TypeError" in message and ADVICE not in message
