"""An engine that runs each traced graph as it is, for tests that need hundreds of traces.

Tracing, guards, the store and the first-call check are the real ones. Only Inductor is left out.
"""

import json

from warmstart.compiler import serialize, stored_code
from warmstart.compiler.queue import CompileQueue
from warmstart.runtime.engine import Engine


class _Queue(CompileQueue):
    def submit(self, job):
        prepare, job.prepare = job.prepare, None
        try:
            job.result.set_result(job.finish(json.dumps(prepare()).encode(), "True", 0.0))
        except Exception as error:
            job.result.set_exception(error)


def _load(code, device=None):
    job = json.loads(code)
    names = [name for name, _ in job["symbols"]]

    def run(*inputs):
        given = dict(zip(names, inputs, strict=False))
        numbers = [given.get(size, size) for size in job["ints"]]
        return serialize.run(job["nodes"], [*numbers, *inputs[len(names) :]])

    return run, []


def engine(folder, monkeypatch):
    monkeypatch.setattr(stored_code, "load", _load)
    return Engine(folder, _Queue())
