import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from warmstart.batch.client import Client, File, Result
from warmstart.batch.jobs import Job
from warmstart.batch.scheduler import Scheduler
from warmstart.batch.servers import Install, StartedServer


def test_batch_ends_with_the_error_of_a_workers_thread():
    scheduler = Scheduler([SimpleNamespace(start=lambda: sys.exit("enough"))], print)
    with pytest.raises(SystemExit, match="enough"):
        scheduler.first_ready()


def test_a_worker_keeps_its_copy_until_ours_is_written(tmp_path):
    (copy := tmp_path / "output" / "warmstart" / "a.png").parent.mkdir(parents=True)
    copy.touch()
    worker = StartedServer("ComfyUI", Install(tmp_path), {}, None)
    worker.start, worker.node_types, worker.submit = lambda: None, dict, str
    result = Result(files=[File("1", "a.png", "warmstart", b"")])
    workflow = SimpleNamespace(request=lambda *_: {})
    with mock.patch.object(Client, "result", return_value=result):
        ended = Scheduler([worker], print).run(workflow, [Job(1, 1, {})], None)
        assert next(ended).result is result and copy.exists()
        assert list(ended) == [] and not copy.exists()


@pytest.mark.parametrize("compiles", [False, True])
def test_others_wait_for_the_whole_first_job_only_if_it_compiles(compiles):
    submitted, second_began, overlapped = [], threading.Event(), []

    class Worker:
        def __init__(self, name):
            self.name, self.readings = name, itertools.count()

        start = close = discard = lambda *_: None
        node_types = dict

        def submit(self, prompt):
            submitted.append(self.name)
            if len(submitted) == 2:
                second_began.set()
            return len(submitted)

        def counters(self):
            steps = next(self.readings)
            return {"compiled_calls": steps, "traces": steps * compiles}

        def result(self, number):
            if number == 1:
                overlapped.append(second_began.wait(1.5 if compiles else 30))
            return Result(None)

    scheduler = Scheduler([Worker("a"), Worker("b")], print)
    workflow = SimpleNamespace(uses_warmstart=True, request=lambda *_: {})
    jobs = [Job(number, number, {}) for number in (1, 2)]
    assert len(list(scheduler.run(workflow, jobs, None))) == 2
    assert overlapped == [not compiles]
