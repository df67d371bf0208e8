"""While one thread is in a step, the model is an ordinary one for all others."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import Session
from warmstart.base.override import Override
from warmstart.model.classes import Classes
from warmstart.model.families import Family
from warmstart.model.structure import Structure
from warmstart.runtime.plan import Plan
from warmstart.threads.turn import Turn

X = toys.tokens()


@pytest.fixture
def elsewhere():
    pool = ThreadPoolExecutor(1)
    yield lambda function, *args: pool.submit(function, *args).result(timeout=60)
    pool.shutdown(wait=False)


def once_inside(block, action):
    waiting = [action]

    def hook(*_):
        while waiting:
            waiting.pop()()

    block.register_forward_pre_hook(hook)


def test_other_threads_call_copy_and_sample_it_in_the_middle_of_a_step(warm_engine, elsewhere):
    net, results = toys.Stack(), []

    def meddle():
        results.extend([net(X), copy.deepcopy(net)(X)])
        with Session(warm_engine, net) as second:
            results.append(second(X))
        assert second.counted["compiled_calls"] == 0

    with Session(warm_engine, net) as step:
        once_inside(net.blocks[0], lambda: elsewhere(meddle))
        results.append(step(X))
        assert step.counted["compiled_calls"] == 2
    assert_close(results, [toys.Stack()(X)] * 4)
    assert not any("forward" in vars(module) for module in net.modules())


def test_step_inside_a_step_leaves_the_outer_one_compiled(warm_engine):
    net, results = toys.Stack(), []
    with Session(warm_engine, net) as step:
        once_inside(net.blocks[0], lambda: results.append(step(X * 2)))
        results.append(step(X))
        assert step.counted["compiled_calls"] == 2
    assert_close(results, [net(X * 2), net(X)])


def test_overrides_of_two_threads_may_end_in_any_order(elsewhere):
    layer = nn.Identity()
    mine, theirs = (Override(layer, "forward", lambda *_, n=n: n) for n in ("mine", "theirs"))
    with mine:
        elsewhere(theirs.__enter__)
        assert (layer("x"), elsewhere(layer, "x")) == ("mine", "theirs")
    assert (layer("x"), elsewhere(layer, "x")) == ("x", "theirs")
    elsewhere(theirs.__exit__)
    assert "forward" not in vars(layer)


def test_plan_is_not_trusted_if_the_model_changed_while_it_was_read():
    class Interrupted(toys.ToyHost):
        def unsupported(self, module):
            if module is net.blocks[0].down:  # as another thread might, after `up` was read
                net.blocks[0].up = nn.Linear(toys.WIDTH, 2 * toys.WIDTH)

    net = toys.Stack()
    assert Plan(net, Family(), Interrupted(torch.device("cpu"))).changed()
    assert not Plan(net, Family(), toys.ToyHost(torch.device("cpu"))).changed()


def test_twin_is_of_the_block_as_it_was_read():
    block, host = toys.Stack().blocks[0], toys.ToyHost(torch.device("cpu"))
    structure, expected = Structure(block, host, Classes(host)), block(X)
    weights = [slot.stored() for slot in structure.slots]
    block.up, block.down.bias = nn.Identity(), None
    assert torch.equal(structure.twin(weights)(X), expected)


def test_work_that_cannot_get_the_turn_is_done_when_its_holder_leaves(elsewhere):
    turn, done = Turn(0.01), []
    with turn.taken():
        elsewhere(turn.soon, lambda: done.append(threading.get_ident()))
        assert not done
    assert done == [threading.get_ident()]
