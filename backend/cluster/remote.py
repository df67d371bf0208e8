"""A worker on Ray, as the command sees it."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

import ray

from ..base.errors import summary
from ..batch.client import Finished, Lost, Rejected
from ..batch.launch import CannotStart
from ..batch.workflow import Prompt
from .actor import Actor, Settings
from .pool import Pool

_TIME_TO_RETIRE = 20.0  # seconds
_PAUSE = 0.5


class _Away(Lost):
    """Ray is restarting the actor, or looking for another machine."""


class Remote:
    def __init__(self, name: str, settings: Settings, gpus: float, pool: Pool) -> None:
        self.name, self._pool = name, pool
        self._placed = self._closed = False
        placing = ray.remote(
            num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD", max_restarts=-1,
            max_concurrency=4,
        )  # fmt: skip
        self._actor = placing(Actor).remote(name, settings)
        threading.Thread(target=self._grant_turns, daemon=True).start()

    def start(self) -> None:
        while True:
            with suppress(_Away):
                self._call("start_with", self._pool.bundles[0])
                return
            time.sleep(_PAUSE)

    def node_types(self) -> dict[str, Any]:
        return dict(self._call("node_types"))

    def submit(self, prompt: Prompt) -> str:
        return str(self._call("submit", prompt))

    def result(self, ticket: str) -> Finished:
        finished: Finished = self._call("result", ticket)
        return finished

    def counters(self) -> dict[str, int]:
        return dict(self._call("counters"))

    def close(self) -> None:
        self._closed = True
        with suppress(ray.exceptions.RayError):
            patience = _TIME_TO_RETIRE if self._placed else 0.1
            if made := ray.get(self._actor.retire.remote(), timeout=patience):
                self._pool.keep(made)
        ray.kill(self._actor)

    def _grant_turns(self) -> None:
        while not self._closed:
            try:
                if (count := self._call("wait_for_request")) is None:
                    continue
                with self._pool.turn:  # a worker that dies with it ends this call, and so its turn
                    if made := self._call("grant", self._pool.bundles[count:]):
                        self._pool.add(made)
            except Lost:
                time.sleep(_PAUSE)
            except Exception as error:  # its ComfyUI would wait for the next turn for ever
                logging.warning("%s could not share its code: %s.", self.name, summary(error))
                time.sleep(_PAUSE)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Ray never repeats it, so only the crew decides that a job runs again."""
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
