"""A worker on Ray: the actor that runs a ComfyUI on a GPU, and the command's handle on it."""

import os
import time
import uuid
from collections import deque
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray

from ...base.cleanup import TempFolder
from ...base.errors import summary
from ..client import SUBFOLDER, File, Lost, Rejected, Result
from ..graph.workflow import Request
from ..servers import CannotStart, Install, StartedServer
from .sharing import Addition, SharedStore, WorkerStore

_TIME_TO_RETIRE = 20.0  # seconds


class Settings(NamedTuple):
    install: Install
    env: dict[str, str] | None  # None on another machine, which has its own
    overrides: dict[str, str]
    logs: Path | None


class Actor(StartedServer):
    """Its calls come on several threads, since it may be retired while it waits for a result."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._folder = TempFolder()
        self._code = WorkerStore(name, self._folder.path / "store")
        # With these, Ray tells a process which devices it may use.
        own = {k: v for k, v in os.environ.items() if "_VISIBLE_" in k or "DEVICE_SELECTOR" in k}
        env = {k: v for k, v in (settings.env or os.environ).items() if not k.startswith("RAY_")}
        env |= own | settings.overrides | {"WARMSTART_CACHE_DIR": str(self._code.store.root)}
        log = settings.logs and settings.logs / f"comfyui-{name.replace(' ', '-')}.log"
        output = settings.install.directory("output") / SUBFOLDER / uuid.uuid4().hex[:8]
        super().__init__(name, settings.install, env, log, output)

    def start_with(self, additions: list[Addition]) -> None:
        self.stop()
        self._code = WorkerStore(self.name, self._code.store.root, additions)
        self.start()

    def submit_with(self, additions: list[Addition], safe: list[File], request: Request) -> str:
        self.discard(safe)
        self._code.receive(additions)
        return self.submit(request)

    def result_with_code(self, prompt_id: str) -> tuple[Result, Addition | None]:
        return self.result(prompt_id), self._code.unshared()

    def retire(self, safe: list[File]) -> Addition | None:
        """Returns the kernels that it built, and the code of a job that was cut short."""
        with closing(self._folder):
            self.discard(safe)
            self.close()
            return self._code.unshared(last=True)


class _Away(Lost):
    """Ray is restarting the actor, or looking for another machine."""


class RayWorker:
    def __init__(self, name: str, settings: Settings, gpus: float, shared: SharedStore) -> None:
        self.name, self._shared = name, shared
        self._placed = self._closed = False
        self._received = 0  # of the shared store's additions
        self._received_before: dict[str, int] = {}  # the same, when each job was queued
        self._safe: deque[File] = deque()  # to be discarded with the next call
        placing = ray.remote(
            num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD", max_restarts=-1,
            max_concurrency=4,
        )  # fmt: skip
        self._actor = placing(Actor).remote(name, settings)

    def start(self) -> None:
        while True:
            self._received = len(additions := list(self._shared.additions))
            with suppress(_Away):
                self._call("start_with", additions)
                return
            time.sleep(0.5)

    def node_types(self) -> dict[str, Any]:
        return dict(self._call("node_types"))

    def model_stamp(self, name: str) -> str | None:
        return cast("str | None", self._call("model_stamp", name))

    def input_stamp(self, name: str) -> str | None:
        return cast("str | None", self._call("input_stamp", name))

    def forget_models(self) -> None:
        """It has read none yet."""

    def upload(self, name: str, data: bytes) -> str:
        return str(self._call("upload", name, data))

    def submit(self, request: Request) -> str:
        new = self._shared.additions[self._received :]
        self._received += len(new)
        theirs = [addition for addition in new if addition.worker != self.name]
        prompt_id = self._call("submit_with", theirs, self._take_safe(), request)
        self._received_before[prompt_id] = self._received
        return str(prompt_id)

    def result(self, prompt_id: str) -> Result:
        result: Result
        received = self._received_before.pop(prompt_id)
        result, addition = self._call("result_with_code", prompt_id)
        if addition is not None:
            self._shared.add(addition, received)
        return result

    def discard(self, files: list[File]) -> None:
        self._safe.extend([file._replace(data=b"") for file in files])

    def _take_safe(self) -> list[File]:
        taken = []
        with suppress(IndexError):
            while True:
                taken.append(self._safe.popleft())
        return taken

    def uncompiled(self) -> list[str]:
        return list(self._call("uncompiled"))

    def counters(self) -> dict[str, int]:
        return dict(self._call("counters"))

    def close(self) -> None:
        self._closed = True
        with suppress(ray.exceptions.RayError):
            timeout = _TIME_TO_RETIRE if self._placed else 0.1
            if addition := ray.get(self._actor.retire.remote(self._take_safe()), timeout=timeout):
                self._shared.keep(addition)
        ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Ray never repeats it, so only the scheduler decides that a job runs again."""
        if self._closed:
            raise Lost("the run has ended")
        try:
            answer = ray.get(getattr(self._actor, method).remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Lost | Rejected | CannotStart):
                raise error.cause from None
            raise Lost(summary(error.cause)) from None
        except ray.exceptions.ActorUnavailableError:
            raise _Away("its Ray process ended or cannot be reached") from None
        except ray.exceptions.RayError as error:
            raise Lost(summary(error)) from None
        self._placed = True
        return answer
