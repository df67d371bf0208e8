"""Gets a block traced: by a worker wherever that gives the same, and otherwise by this process.

A worker's trace is trusted as far as a stored entry is. It says which sources and which state it
read, and those must be the same here. So a patch that only this process has shows as a mismatch.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...base.errors import Unsupported
from ...guards import paths
from ...guards.provenance import Provenance
from ...host import Host
from ...threads import garbage, slices
from ...torchutil import environment, precision
from ..trace_input import TraceInput
from . import portable

#: The fields of a `Trace`, whose module takes seconds to import.
Traced = dict[str, Any]


class Outdated(BaseException):
    """What a paused trace has read is no longer so. A block's `except Exception` lets it pass."""


def task_for_worker(source: TraceInput) -> dict[str, Any]:
    """Raises if the block cannot leave this process."""
    data = portable.dumps(source, source.host)
    return {
        "run": f"{__name__}:{serve.__name__}",
        "device": str(source.host.device),
        "flags": precision.flags(),
        "source": base64.b64encode(data).decode(),
    }


def serve(task: dict[str, Any]) -> tuple[bytes, str]:
    """In a worker. A block that is refused here is tried again at home, which has the last word."""
    from .trace import trace

    usual = precision.flags()
    try:
        source: TraceInput = portable.loads(base64.b64decode(task["source"]))
        precision.adopt(task["flags"])  # after the host's import, which may set some
        host, unguarded = source.host, _noting_plumbing(source.host)
        answer = {
            "trace": asdict(trace(source)),
            "provenance": source.recorder.provenance().fields(),
            "plumbing": Provenance.as_of_now({}, unguarded, (), {}).fields(),
            "environment": environment.of(host.device, host.code.version),
        }
    finally:
        precision.adopt(usual)  # a compile must not depend on which trace came before it
    return json.dumps(answer).encode(), ""


def _noting_plumbing(host: Host) -> set[str]:
    """The paths of the functions that no guard follows. A trace at home would see one replaced."""
    found: set[str] = set()
    is_plumbing = host.code.is_plumbing

    def noting(module: str, function: str) -> bool:
        if answer := is_plumbing(module, function):
            found.add(paths.join(f"{module}:", function))
        return answer

    vars(host.code)["is_plumbing"] = noting
    return found


def accepted(data: bytes, wanted: dict[str, str]) -> tuple[Traced, Provenance]:
    """Given a worker's answer, and the environment that was asked for. Raises `Unsupported`."""
    answer = json.loads(data)
    provenance = Provenance.from_fields(answer["provenance"])
    if difference := (
        environment.first_difference(answer["environment"], wanted)
        or provenance.changed_source()
        or provenance.changed_state()
        or Provenance.from_fields(answer["plumbing"]).changed_state()
    ):
        raise Unsupported(difference)
    return answer["trace"], provenance


class TraceHere:
    """A trace in this process. If it runs in slices, jobs go on meanwhile and may change anything.

    No job may see what the trace wrote, and the trace must not go on from what a job has changed.
    """

    def __init__(self, source: TraceInput, is_current: Callable[[], bool]) -> None:
        self._source, self._is_current = source, is_current
        self._read: Provenance | None = None  # during a pause
        self._is_outdated = False

    def can_go_on(self) -> bool:
        """Before it starts, and during a pause."""
        if (read := self._read) and (self._source.recorder.has_written() or read.changed_state()):
            return False
        return self._is_current()

    def run(self) -> Traced:
        """Raises `Outdated` if it is started or resumed when it cannot go on."""
        with slices.pausing_between_imports():
            from .trace import trace

        slices.pause_point()
        if not self._is_current():
            raise Outdated
        # Torch imports more when it first traces.
        with garbage.paused(), slices.guarded(self._pause), slices.pausing_between_imports():
            try:
                return asdict(trace(self._source))
            finally:
                if self._is_outdated:  # the block may have swallowed it
                    raise Outdated

    def _pause(self, importing: bool, wait: Callable[[], None]) -> None:
        recorder = self._source.recorder
        if not self._is_outdated:
            if recorder.has_written():
                raise Unsupported("the code changes a global")  # the recorder says which
            self._read = recorder.provenance()
            wait()
            self._is_outdated, self._read = not self.can_go_on(), None
            if self._is_outdated:
                recorder.forget_writes()
        if self._is_outdated and not importing:  # a module that fails halfway may never import
            raise Outdated
