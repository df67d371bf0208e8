"""For benchmarks: stock ComfyUI and Warmstart, each on a machine that has never run anything.

The sides take turns. On a shared card each wait for the GPU costs a time slice, which doubled the
time of a replayed step and left stock's nearly as it was.
"""

import argparse
import itertools
import json
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .. import card, comfyui_version
from .server import Result, Server, risen

STOCK, OURS = SIDES = "stock", "warmstart"
_WITHOUT_US = ("--disable-all-custom-nodes", "--whitelist-custom-nodes", "helpers")
_AHEAD = 4  # jobs in the queue, which must outlast a pause between two looks at it


@dataclass
class Finished(Result):
    """Its `seconds` count from the end of the job before, unless it was queued after that."""

    ended: float  # seconds after the first job was queued
    status: dict  # Warmstart's, at that moment

    @property
    def is_fast(self):
        """Whether all that it asked of Warmstart ran Warmstart's way."""
        counted = Counter(self.counted)
        return counted["eager_calls"] == 0 < counted["compiled_calls"] + counted["vae_calls"]

    def figures(self):
        times = {name: round(getattr(self, name), 3) for name in ("running", "seconds", "ended")}
        counted = {name: count for name, count in self.counted.items() if count}
        return times | ({"counted": counted} if counted else {})


class Side:
    """One server. Stock's does not load the plugin at all."""

    def __init__(self, name, server):
        self.name, self.server, self.is_ours = name, server, name == OURS
        self._counters = {}

    def run(self, workflow):
        (finished,) = self.back_to_back([workflow])
        return finished

    def back_to_back(self, workflows):
        """Yields each job as it ends. The next ones are already queued, so there is no pause."""
        workflows, queued, began, last_end = iter(workflows), deque(), time.time(), 0
        while True:
            for workflow in itertools.islice(workflows, _AHEAD - len(queued)):
                queued.append((time.time(), self._queue(workflow)))
            if not queued:
                return
            since, job = queued.popleft()
            outputs, start, end = self.server.finished(job)
            status = next((it["status"][0] for it in outputs.values() if "status" in it), {})
            before, self._counters = self._counters, status.get("counters", {})
            files, counted = self.server.files(outputs), risen(before, self._counters)
            since, last_end = max(since, last_end), end
            yield Finished(end - since, end - start, files, counted, end - began, status)

    def drain(self):
        """Ends what is left of `back_to_back`. A job that has started still finishes."""
        self.server.request("/queue", {"clear": True})
        self.server.wait_until(lambda: not self.server.request("/queue")["queue_running"], "a job")
        if self.is_ours:
            self._counters = self.server.status()["counters"]

    def _queue(self, workflow):
        if self.is_ours:
            inputs = workflow[str(len(workflow))]["inputs"].values()
            workflow.add("NoteStatus", after=next(it for it in inputs if isinstance(it, list)))
        return self.server.queue(workflow)


class Bench:
    """Starts the servers of one benchmark, and saves its results as they come."""

    def __init__(self, args, work, cleanup):
        self.args, self.work, self._cleanup = args, work, cleanup
        self._lock, self._began = threading.Lock(), time.monotonic()
        self.results = {"machine": _machine(args)}

    def folder_of(self, side, machine):
        return self.work / f"{side}-{machine}"

    def start(self, side, machine="", packs=(), flags=(), **env):
        """Servers of one side and `machine` share their store and every cache. It does not wait."""
        base = self.folder_of(side, machine)
        (base / "temp").mkdir(parents=True, exist_ok=True)
        env = {
            "WARMSTART_WHEN": "", "WARMSTART_CACHE_DIR": base / "store", "TMPDIR": base / "temp",
            "TORCHINDUCTOR_CACHE_DIR": base / "inductor", "TRITON_CACHE_DIR": base / "triton",
            "CUDA_CACHE_PATH": base / "cuda",
        } | env  # fmt: skip
        flags = [*flags, *["--cpu"] * self.args.small]
        if side == STOCK:
            flags += [*_WITHOUT_US, *(pack.name for pack in packs)]
        server = Server(base, self.args.folder, *flags, env=env, packs=packs)
        self._cleanup.callback(server.stop)
        return Side(side, server)

    def wait_for_turn(self):
        self.say("ready")
        while self.args.after and not self.args.after.exists():
            time.sleep(0.1)

    def say(self, text):
        print(f"{time.monotonic() - self._began:4.0f} s  {text}\n", end="", flush=True)

    def save(self, *path, **figures):
        """Adds figures to the results, under the keys in `path`."""
        with self._lock:
            place = self.results
            for key in path:
                place = place.setdefault(key, {})
            place.update(figures)
            draft = self.args.out.with_suffix(".part")  # the benchmark may be ended at any moment
            draft.write_text(json.dumps(self.results, indent=1) + "\n")
            draft.replace(self.args.out)


def _machine(args):
    return ({"gpu": "CPU"} if args.small else card.describe()) | {"ComfyUI": comfyui_version()}


def parser_for(description, name):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path(".dev/full-size"), help="for models")
    parser.add_argument("--out", type=Path, default=Path(f".dev/{name}.json"))
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU")
    parser.add_argument("--after", type=Path, help="get ready, then wait until this file exists")
    return parser


@contextmanager
def bench_for(args):
    args.folder = args.folder.resolve()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        yield Bench(args, Path(work), cleanup)
