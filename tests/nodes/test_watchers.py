"""The threads that work between ComfyUI's jobs start again after a failure."""

import threading
from types import SimpleNamespace

import execution
import pytest
import torch
from server import PromptServer

from plugin.nodes.attach import kept_memory
from plugin.nodes.host import background
from support.processes import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(autouse=True)
def idle_server(monkeypatch):
    server = SimpleNamespace(prompt_queue=execution.PromptQueue(None))
    monkeypatch.setattr(PromptServer, "instance", server, raising=False)


def assert_each_start_gets_a_thread(start, failures):
    before = set(threading.enumerate())
    for count in (1, 2):
        start()
        wait_until(lambda: before.issuperset(threading.enumerate()))
        assert len(failures) == count


def failing(failures):
    def fail(*_, **__):
        failures.append(None)
        raise SystemExit

    return fail


def test_next_run_has_its_blocks_traced_between_jobs():
    backlog = SimpleNamespace(pending=True, catch_up=failing(failures := []))
    assert_each_start_gets_a_thread(lambda: background.attend(backlog), failures)


def test_next_run_has_the_card_watched(engine, monkeypatch):
    kept = kept_memory.KeptMemory()
    monkeypatch.setattr(engine, "holders", lambda device: [torch.nn.Identity()])
    monkeypatch.setattr(kept_memory.memory, "under_pressure_while_idle", failing(failures := []))
    monkeypatch.setattr(kept_memory.mm, "current_loaded_models", [])
    monkeypatch.setattr(kept_memory, "_LOOK_EVERY", 0)
    assert_each_start_gets_a_thread(lambda: kept.register(torch.device("cpu")), failures)
