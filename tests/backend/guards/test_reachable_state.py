"""Blocks that reach a number by random ways. After any change to it, the result is eager's."""

import builtins
import itertools
import random
import sys
import types
from typing import NamedTuple

import pytest
from torch.testing import assert_close

from support.simulated import interpreted
from support.toys import Session, Stack, tokens

PRELUDE = """
import argparse, builtins, collections, contextvars, copy, dataclasses, enum, functools, importlib
import operator, os, sys, threading, types, weakref
import numpy
from support import toys

KEPT = []

class Plain:
    def __init__(self, inner): self.inner = inner
    def fetch(self): return self.inner
    def __getitem__(self, _): return self.inner
    @property
    def shown(self): return self.inner

class Lazy:
    def __init__(self, inner): self.hidden = inner
    def __getattr__(self, name): return self.hidden

class Slotted:
    __slots__ = ("inner",)
    def __init__(self, inner): self.inner = inner

class Table(dict):
    def __init__(self, inner): self.inner = inner

@dataclasses.dataclass
class Data:
    inner: object

def named(owner, name): return getattr(owner, name)
def same(value): return value
def closure(inner): return lambda: inner
def default(inner): return lambda given=inner: given
def keyword(inner): return lambda *, given=inner: given
def kind(inner): return type("Kind", (), {"inner": inner})

def marked(owner, inner):
    owner.inner = inner
    return owner

def module(inner):
    made = sys.modules[f"{__name__}_{len(KEPT)}"] = types.ModuleType(f"{__name__}_{len(KEPT)}")
    KEPT.append(made)
    return marked(made, inner)

def variable(inner):
    made = contextvars.ContextVar("state")
    made.set(inner)
    return made

def weak(inner):
    KEPT.append(Plain(inner))
    return weakref.ref(KEPT[-1])

def memo(inner):
    box = Plain(inner)
    return functools.cache(lambda: box)

def array(inner):
    made = numpy.empty(1, object)
    made[0] = inner
    return made
"""


class Holder(NamedTuple):
    """Source text, in which @ is what is held or the holder, and $ is a new value."""

    make: str
    reads: list[str]
    write: str
    guarded: bool = True


BY_NAME = ["@.inner", "getattr(@, 'inner')", "getattr(@, 'inner', 0)", "named(@, 'inner')"]
COMPUTED = ["getattr(@, 'in'.lower() + 'ner')", "operator.attrgetter('inner')(@)"]
OWN = ["vars(@)['inner']", "@.__dict__['inner']", "copy.copy(@).inner"]
ASSIGN = "@.inner = $"
HOLDERS = [
    Holder("{'key': @}", ["@['key']", "@.get('key')", "next(iter(@.values()))"], "@['key'] = $"),
    Holder("[0, @]", ["@[1]", "list(reversed(@))[0]"], "@[1] = $"),
    Holder("types.SimpleNamespace(inner=@)", BY_NAME + COMPUTED + OWN, ASSIGN),
    Holder("argparse.Namespace(inner=@)", BY_NAME + OWN, ASSIGN),
    Holder("Plain(@)", [*BY_NAME, *COMPUTED, *OWN, "@.fetch()", "@.shown", "@[0]"], ASSIGN),
    Holder("Plain(@).fetch", ["@()"], "@.__self__.inner = $"),
    Holder("Lazy(@)", ["@.anything"], "@.hidden = $"),
    Holder("Slotted(@)", BY_NAME + COMPUTED, ASSIGN),
    Holder("Table(@)", BY_NAME, ASSIGN),
    Holder("Data(@)", [*BY_NAME, "dataclasses.replace(@).inner"], ASSIGN),
    Holder("kind(@)", BY_NAME + COMPUTED, ASSIGN),
    Holder("kind([@])()", ["@.inner[0]", "type(@).inner[0]"], "type(@).inner = [$]"),
    Holder("closure(@)", ["@()"], "@.__closure__[0].cell_contents = $"),
    Holder("default(@)", ["@()"], "@.__defaults__ = ($,)"),
    Holder("keyword(@)", ["@()"], "@.__kwdefaults__['given'] = $"),
    Holder("functools.partial(same, value=@)", ["@()"], "@.keywords['value'] = $"),
    Holder("marked(closure(0), @)", BY_NAME, ASSIGN),
    Holder("{'key': @}.get", ["@('key')"], "@.__self__['key'] = $"),
    Holder("module(@)", BY_NAME, ASSIGN, False),  # unless a name is computed elsewhere
    Holder("module(@)", COMPUTED + OWN[:2], ASSIGN, False),
    Holder("marked(threading.local(), @)", BY_NAME, ASSIGN, False),
    Holder("variable(@)", ["@.get()"], "@.set($)", False),
    Holder("weak(@)", ["@().inner"], "@().inner = $", False),
    Holder("memo(@)", ["@().inner"], "@().inner = $", False),
    Holder("array(@)", ["@[0]", "@.item()"], "@[0] = $", False),
    Holder("collections.deque([@])", ["@[0]"], "@[0] = $", False),
    Holder(
        "closure(@)",
        ["@.__closure__[0].cell_contents"],
        "@.__closure__[0].cell_contents = $",
        False,
    ),
]


class Root(NamedTuple):
    """Where the outermost holder is kept, and how the block's `forward` comes by it."""

    place: str
    read: str
    first: str = "pass"
    guarded: bool = True


ROOTS = [
    Root("this.STATE", "STATE"),
    Root("this.STATE", "this.STATE"),
    Root("this.STATE", "getattr(this, 'STATE')"),
    Root("this.STATE", "local", "local = STATE"),
    Root("this.STATE", "found", "from NAME import STATE as found"),
    Root("builtins.state_of_a_test", "state_of_a_test", guarded=False),
    Root("Block.state", "type(self).state"),
    Root("Block.state", "self.__class__.state"),
    Root("Block.forward.__kwdefaults__['state']", "state"),
    Root("this.STATE", "found.STATE", "import NAME as found", False),
    Root("this.STATE", "same(this).STATE", guarded=False),
    Root("model.blocks[0].state", "self.state", guarded=False),
    Root("ARGUMENTS[0]", "given", guarded=False),
    Root("this.STATE", "globals()['STATE']", guarded=False),
    Root("this.STATE", "eval('STATE')", guarded=False),
    Root("this.STATE", "sys.modules[__name__].STATE", guarded=False),
    Root("this.STATE", "importlib.import_module(__name__).STATE", guarded=False),
    Root("this.STATE", "same.__globals__['STATE']", guarded=False),
    Root("this.STATE", "sys._getframe().f_globals['STATE']", guarded=False),
]
BLOCK = """
this, ARGUMENTS = sys.modules[__name__], [None]

class Block(toys.Block):
    def forward(self, x, given, *, state=None):
        {first}
        return x + self.down(self.up(x)) * {number}
"""


def fill(text, holder, value=""):
    return text.replace("@", holder).replace("$", value)


def made_of(holders, number):
    text = repr(number)
    for holder in reversed(holders):
        text = fill(holder.make, text)
    return text


@pytest.fixture
def program(monkeypatch):
    """A module of the model's own package."""
    name = "generated"
    monkeypatch.setattr(builtins, "state_of_a_test", None, raising=False)
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    yield sys.modules[name]
    for other in [other for other in sys.modules if other.startswith(f"{name}_")]:
        del sys.modules[other]


def cases():
    """Each root and each holder at least once, then nests of them."""
    chance = random.Random(20)
    usual = [root for root in ROOTS if root.guarded]
    singles = [(root, chance.sample(HOLDERS[:5], 1)) for root in ROOTS]
    singles += [(chance.choice(usual), [holder]) for holder in HOLDERS]
    nests = [(chance.choice(ROOTS[:13]), chance.choices(HOLDERS, k=3)) for _ in range(24)]
    for root, holders in singles + nests:
        reads = [root.read]
        for holder in holders:
            reads.append(fill(chance.choice(holder.reads), reads[-1]))
        yield pytest.param(root, holders, reads[-1], id=reads[-1])


@pytest.mark.parametrize(("root", "holders", "read"), list(cases()))
def test_any_change_to_state_that_a_block_reaches_is_followed(
    program, tmp_path, monkeypatch, root, holders, read
):
    first = root.first.replace("NAME", program.__name__)
    exec(PRELUDE + BLOCK.format(first=first, number=read), scope := vars(program))  # noqa: S102
    model = scope["model"] = Stack(program.Block)
    places = list(
        itertools.accumulate(holders, lambda at, h: fill(h.reads[0], at), initial=root.place)
    )
    changes = [f"{root.place} = {made_of(holders, 2.0)}"]
    for depth, holder in enumerate(holders):
        changes.append(
            fill(holder.write, places[depth], made_of(holders[depth + 1 :], 3.0 + depth))
        )

    results = []
    for number, change in enumerate(changes):
        exec(change, scope)  # noqa: S102
        if "state" in vars(model.blocks[0]):
            model.blocks[1].state = model.blocks[0].state
        if number in (0, 2):  # the second engine starts from the store
            step = Session(interpreted.engine(tmp_path, monkeypatch), model)
        results.append(step(tokens(), *program.ARGUMENTS))
        assert_close(results[-1], model(tokens(), *program.ARGUMENTS))
        if root.guarded and all(holder.guarded for holder in holders):
            assert step.counted["compiled_calls"] == 2, step.report.uncompiled
        assert not any("differed" in reason for reason in step.report.uncompiled)
    assert not any(map(lambda a, b: a.allclose(b), results, results[1:]))
