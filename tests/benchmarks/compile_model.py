"""Eager ComfyUI, its TorchCompileModel node and Warmstart, side by side through real servers.

    python dev.py benchmark [--models sd15 sdxl flux] [--out results.json]

It needs one NVIDIA GPU with 80 GB and 45 GB in `--folder`.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import card
from support.card import MIB
from support.comfyui.server import Server
from support.comfyui.timing import step_times
from support.comfyui.workflows import COMPILE, error, exact_guidance, text_to_image
from support.seeded.models import write_at_once


@dataclass(frozen=True)
class Job:
    files: tuple[str, ...]
    size: int
    other_sizes: tuple[tuple[int, int], ...]
    long_steps: int


_NEAR_1024 = ((1152, 896), (832, 1216), (1000, 1000))
JOBS = {
    "sd15": Job(("sd15",), 512, ((640, 448), (576, 512), (448, 576)), 102),
    "sdxl": Job(("sdxl",), 1024, _NEAR_1024, 32),
    "flux": Job(("flux", "clip_l", "t5xxl"), 1024, _NEAR_1024, 12),
}
NODES = {
    "eager": [],
    "stock": [("TorchCompileModel", {"backend": "inductor"})],
    "warmstart": [COMPILE],
    "fp32": [],
}
STEPS, SHORT_STEPS, REPEATS = 20, 4, 3


class Entrant:
    """One contender on one model. Its caches are its own, and outlive its servers."""

    def __init__(self, contender, model, folder, work, cleanup):
        self.contender, self.model, self.job = contender, model, JOBS[model]
        self._folder, self._base = folder, work / f"{contender}-{model}"
        self._cleanup = cleanup
        self._numbers = itertools.count(2)
        self.figures, self.latent, self.server = {}, None, None

    def start(self):
        """Launches a server and returns at once. `with` on the server waits until it answers."""
        env = {
            "TORCHINDUCTOR_CACHE_DIR": self._base / "inductor",
            "TRITON_CACHE_DIR": self._base / "triton",
            "WARMSTART_DISABLE": os.environ.get("WARMSTART_DISABLE", ""),
        }
        flags = ["--fp32-unet"] if self.contender == "fp32" else []
        server = Server(self._base, self._folder, *flags, env=env)
        self._cleanup.callback(server.stop)
        return server

    def use(self, server):
        self.server = server.__enter__()
        return self

    def sample(self, steps, **settings):
        size = {"width": self.job.size, "height": self.job.size}
        settings = {**size, "seed": next(self._numbers), **settings}
        result = self.server.run(
            text_to_image(self.model, NODES[self.contender], steps=steps, **settings)
        )
        if self.contender == "warmstart":
            assert result.counted["compiled_calls"] > 0, self.server.log()
            assert result.counted["eager_calls"] == 0, self.server.status()
        return result

    def first_image(self, name):
        with self._peak(f"{name}_peak_mib"):
            result = self.sample(STEPS)
        self.figures[f"{name}_seconds"] = result.seconds
        self.figures[f"{name}_compiles"] = result.counted["compiles"]

    def steady_state(self):
        ours = self.contender == "warmstart"
        self.sample(16 if ours else 2)  # by the end of it, any graph that will be made has been
        # Slower steps stand out from the noise in a shorter run.
        long_steps = self.job.long_steps if ours else min(self.job.long_steps, 20)
        steps = step_times(self.sample, long_steps - 2, REPEATS)
        step = statistics.median(steps)
        prompts = [f"a fox, take {next(self._numbers)}" for _ in range(REPEATS if ours else 1)]
        job = statistics.median(self.sample(STEPS, prompt=prompt).seconds for prompt in prompts)
        self.figures |= {
            "step_ms": step,
            "step_ms_each": steps,
            "job_seconds": job,
            "job_overhead_seconds": job - STEPS * step / 1000,
        }
        with self._peak("peak_mib"):
            self.fixed_sample()
        for report in self.server.status()["models"]:
            self.figures |= {"copies_mib": report["copy_bytes"] / MIB, "replay": report["replay"]}

    def fixed_sample(self):
        self.latent = self.sample(SHORT_STEPS, seed=1, edit=exact_guidance).latent

    def reference(self, server):
        self.use(server).fixed_sample()
        server.stop()

    def new_size(self):
        costs, captures, compiles = [], [], 0
        for width, height in self.job.other_sizes:
            size = {"width": width, "height": height}
            first, second, third = (self.sample(SHORT_STEPS, **size) for _ in range(3))
            costs.append(first.running - third.running)
            captures.append(round(second.running - third.running, 2))
            compiles += first.counted["compiles"]
        self.figures |= {
            "new_size_seconds": statistics.median(costs),
            "new_size_seconds_each": [round(cost, 2) for cost in costs],
            "second_job_seconds_each": captures,
            "new_size_compiles": compiles,
        }

    @contextmanager
    def _peak(self, name):
        with card.peak_of(self.server) as peak:
            yield
        self.figures[name] = peak[0] / MIB


def together(function, items):
    with ThreadPoolExecutor(len(items) or 1) as pool:
        list(pool.map(function, items))


def compile_all(by, folder):
    """Cold first images, side by side. Returns the servers for what follows, already started."""

    def cold(entrant, server, *needs):
        for need in needs:
            need.result()
        entrant.use(server).first_image("cold")
        if entrant.contender == "warmstart":
            server.stop()

    with ThreadPoolExecutor(16) as pool:
        models = {entrant.model for team in by.values() for entrant in team}
        files = {model: pool.submit(write_at_once, folder, JOBS[model].files) for model in models}
        ours = {e.model: pool.submit(cold, e, e.start(), files[e.model]) for e in by["warmstart"]}
        turn = {**files, "flux": ours.get("flux", files.get("flux"))}  # two do not fit the card
        stock = [pool.submit(cold, e, e.start(), turn[e.model]) for e in by["stock"]]
        for future in (*files.values(), *ours.values()):
            future.result()
        servers = {entrant: entrant.start() for team in by.values() for entrant in team}
        for entrant in by["fp32"]:
            if entrant.model != "flux":  # that one needs the card to itself
                entrant.reference(servers.pop(entrant))
        for future in stock:
            future.result()
    for server in servers.values():
        server.__enter__()
    return servers


def measure(by, folder):
    """Yields each entrant that has new figures. Steps are timed on an otherwise idle machine."""
    fresh = compile_all(by, folder)
    for entrant in by["stock"]:  # no new size, which would compile for minutes
        entrant.steady_state()
        entrant.server.stop()
        yield entrant
    # It traces for a minute again, so the models do it side by side.
    together(lambda entrant: entrant.use(fresh[entrant]).first_image("warm"), by["stock"])
    for entrant in by["stock"]:
        entrant.server.stop()
        yield entrant
    for entrant in filter(fresh.__contains__, by["fp32"]):
        entrant.reference(fresh[entrant])
        yield entrant
    for entrant in (*by["warmstart"], *by["eager"]):
        entrant.use(fresh[entrant]).first_image("warm")
        entrant.steady_state()
        if entrant.contender == "warmstart":
            entrant.new_size()
        entrant.server.stop()
        yield entrant


def collect(entrants):
    exact = {e.model: e.latent for e in entrants if e.contender == "fp32" and e.latent is not None}
    results = {}
    for entrant in entrants:
        if entrant.figures:
            figures = results.setdefault(entrant.model, {})[entrant.contender] = entrant.figures
            if entrant.model in exact and entrant.latent is not None:
                figures["error"] = error(entrant.latent, exact[entrant.model])
    return results


def show(results):
    for model, contenders in results.items():
        print(f"\n{model:24}" + "".join(f"{name:>12}" for name in contenders))
        rows = dict.fromkeys(
            k for f in contenders.values() for k, v in f.items() if isinstance(v, int | float)
        )
        for row in rows:
            cells = [f"{f[row]:12.5g}" if row in f else " " * 12 for f in contenders.values()]
            print(f"{row:24}" + "".join(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=NODES, default=list(NODES))
    parser.add_argument(
        "--folder", type=Path, default=Path(".dev/full-size"), help="for model files"
    )
    parser.add_argument("--out", type=Path, default=Path(".dev/results.json"))
    args = parser.parse_args()
    folder = args.folder.resolve()

    machine = card.describe()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        entrants = [
            Entrant(contender, model, folder, Path(work), cleanup)
            for contender in args.contenders
            for model in args.models
        ]
        by = {name: [e for e in entrants if e.contender == name] for name in NODES}
        for entrant in measure(by, folder):
            print(f"{entrant.model}, {entrant.contender}: {entrant.figures}", flush=True)
            results = {"machine": machine, "results": collect(entrants)}
            args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(machine)
    show(collect(entrants))


if __name__ == "__main__":
    main()
