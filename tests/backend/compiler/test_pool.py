"""When workers start and end, and which one gets a job."""

from types import SimpleNamespace

import pytest
import torch

from warmstart.compiler import pool
from warmstart.compiler.pool import Pool
from warmstart.runtime.engine import Engine


class Worker:
    def __init__(self, card, **_):
        self.card, self.process = card, SimpleNamespace(poll=lambda: None)
        self.ready = self.busy = self.used = self.has_vram = False

    def stop(self):
        pass


@pytest.fixture
def machine(monkeypatch):
    found = SimpleNamespace(now=1000.0, has_ram=True)
    monkeypatch.setattr(pool, "Worker", Worker)
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: found.now))
    monkeypatch.setattr(pool, "cores", lambda: 8)
    monkeypatch.setattr(pool, "most_workers", lambda: 3)
    monkeypatch.setattr(pool, "has_ram_to_spare", lambda: found.has_ram)
    return found


def after_a_job(card="card", **state):
    workers = Pool(0, print)
    worker = workers.take(card, 0, urgent=False)
    worker.busy = True
    workers.adjust([], [])
    vars(worker).update({"ready": True, "used": True, "busy": False} | state)
    return workers, worker


def test_job_goes_to_whichever_worker_is_ready_first(machine):
    workers, warm = after_a_job(busy=True)
    for _ in range(2):
        assert workers.take("card", 0, urgent=False) is None
        workers.adjust([], ["card"])
    _, cold = workers.workers
    warm.busy = False
    assert workers.take("card", 0, urgent=False) is warm
    warm.busy = cold.ready = True
    assert workers.take("card", 0, urgent=False) is cold


@pytest.mark.parametrize(
    ("since_job", "since_step", "has_ram", "has_vram", "stays"),
    [
        (30, 1, True, False, True),
        (90, 1, True, False, False),
        (30, 10, True, False, False),
        (30, 1, False, False, False),
        (1, 1, True, True, False),
    ],
)
def test_worker_stays_while_steps_keep_coming_and_it_costs_nothing(
    machine, since_job, since_step, has_ram, has_vram, stays
):
    workers, _ = after_a_job(has_vram=has_vram)
    machine.now += since_job - since_step
    workers.keep_warm()
    machine.now, machine.has_ram = machine.now + since_step, has_ram
    workers.adjust([], [])
    assert workers.is_empty != stays


def test_guess_starts_no_worker_and_takes_none_that_is_starting(machine):
    workers = Pool(0, print)
    workers.expect(["card"] * 2)
    workers.adjust([], [])
    assert workers.take_spare("card") is None
    _, second = workers.workers
    second.ready = True
    assert workers.take_spare("card") is second


def test_idle_worker_makes_way_for_one_of_another_kind(machine):
    workers = Pool(0, print)
    workers.expect(["card"] * 5)
    workers.adjust([], [])
    assert workers.take("", 0, urgent=False).card == ""
    assert [worker.card for worker in workers.workers] == ["card", "card", ""]


def test_workers_start_early_only_for_a_model_without_code(tmp_path, warm_folder):
    def started(folder, *families):
        engine, found = Engine(folder), []
        engine.queue.expect = lambda device, jobs: found.append(jobs)
        for family in families:
            engine.expect(family, torch.device("cpu"))
        return len(found)

    assert started(tmp_path, None, None) == started(warm_folder, "Flux") == 1
    assert started(warm_folder, None, "Block") == 0
