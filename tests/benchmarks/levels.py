"""A whole sampling at each level of Approximate Model, beside stock ComfyUI's GPU time for it.

    python dev.py benchmark levels [--models flux h3] [--levels medium strong]

It needs an NVIDIA GPU that nothing else uses. Warmstart's figures are wall times of all steps,
after a first job. Stock's steps are alike, so a few are profiled and multiplied. A video model has
its real width and few blocks, and the line through two depths gives its real depth.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from popular import at_real_depth
from steps import parse, record

from support import card, comfyui_version
from support.comfyui.workflows import COMPILE, approximate, text_to_image
from support.seeded import models, quantised
from support.seeded.architectures import ARCHITECTURES
from support.seeded.popular import JOBS, Job

_HD = {"width": 1280, "height": 720, "steps": 20}
CASES = {
    "flux": Job("flux_dev", "Flux", "", "convrot", 1024, 1024, 28, 510),
    "h3": replace(JOBS["h3"], **_HD | {"height": 736}),  # it takes multiples of 32
    "wan22": replace(JOBS["wan22"], **_HD, cfg=1.0),  # CFG would double both sides alike
}
DEPTHS = (2, 4)
_COUNTERS = ("skipped_steps", "compiles", "captures", "replays", "block_replays")
EXACT, STOCK_STEPS, WARM_STEPS, JOBS_UNTIL_A_GRAPH = "exact", 4, 2, 5


class Case:
    def __init__(self, args, family, server):
        self.family, self._args, self._server, self._job = family, args, server, CASES[family]
        self._depths = DEPTHS if family in JOBS and not args.small else (None,)
        self._model = self._job.full_width(DEPTHS[-1]) if family in JOBS else self._job.family
        self._settings = self._job.settings
        #: One level for each kind of compiled code.
        self._kinds = {level == EXACT: level for level in args.levels}.values()
        if args.small:
            self._model = self._job.tiny if family in JOBS else "small_flux"
            self._settings |= {"width": 64, "height": 64, "frames": 5, "stored": None}

    def get_ready(self):
        """Compiles with and without approximate attention, while Flux's large file is written."""
        short = "short_flux_dev" if self._model == "flux_dev" else self._model
        with ThreadPoolExecutor() as pool:
            files = {name: pool.submit(self._write, name) for name in {short, self._model}}
            self._server.__enter__()
            files[short].result()
            for level in self._kinds:
                self._sample(self._depths[0], level, model=short, steps=WARM_STEPS)
            files[self._model].result()

    def _write(self, model):
        if self._args.small:
            models.write(self._args.folder, model)
        else:
            quantised.write_apart(self._args.folder, model, self._job.stored)

    def _sample(self, depth, level, *, profile=False, model=None, **settings):
        def load_fewer_blocks(graph, _):
            loader = graph[graph.find("UNETLoader")]
            wanted = json.dumps(ARCHITECTURES[self._job.full_width(depth)].settings)
            loader["inputs"] = {"unet_name": loader["inputs"]["unet_name"], "settings": wanted}
            loader["class_type"] = "ShallowLoader"

        ours = [] if level is None else [COMPILE] + [approximate(level)] * (level != EXACT)
        path = self._server.base / "timed.json"
        nodes = [*self._job.nodes, *ours, ("TimeSteps", {"path": str(path), "profile": profile})]
        edit = load_fewer_blocks if depth not in (None, DEPTHS[-1]) else None
        workflow = text_to_image(
            model or self._model, nodes, edit=edit, **self._settings | settings
        )
        counted = self._server.run(workflow).counted
        is_compiled = counted["eager_calls"] == 0 < counted["compiled_calls"]
        assert is_compiled or not ours, self._server.status()["messages"][-5:]
        return counted, json.loads(path.read_bytes())

    def _whole(self, by_depth):
        real = by_depth[None] if None in by_depth else at_real_depth(self.family, by_depth)
        return round(real / 1000, 3)

    def rows(self):
        job, walls, counts = self._job, {}, {}
        names = ("title", "stored", "width", "height", "steps", *["frames"] * (self.family in JOBS))
        yield "job", {name: getattr(job, name) for name in names} | {"timed": self._depths}
        for depth in self._depths:
            timed = self._sample(depth, None, steps=STOCK_STEPS)[1]
            step = statistics.median(timed["steps"][WARM_STEPS:])
            walls.setdefault("stock", {})[depth] = step * job.steps
            for level in self._kinds:  # the first call of a block is checked
                self._sample(depth, level, steps=WARM_STEPS)
                # Flux's steps are short, and get a graph after a while.
                for _ in range(JOBS_UNTIL_A_GRAPH * (self.family not in JOBS)):
                    if self._sample(depth, level)[0]["replays"]:
                        break
            for level in self._args.levels:
                counts[level], timed = self._sample(depth, level)
                walls.setdefault(level, {})[depth] = timed["all_steps"]
        for row, by_depth in walls.items():
            figures = {"wall_s": self._whole(by_depth), "wall_ms_by_depth": [*by_depth.values()]}
            counted = {it: counts[row][it] for it in _COUNTERS if row in counts}
            yield row, figures | counted
        busy = {}
        for depth in reversed(self._depths):  # last, since the profiler leaves Python slower
            kernels = self._sample(depth, None, profile=True, steps=WARM_STEPS + 2)[1]["kernels"]
            busy[depth] = sum(kernels.values()) * job.steps
        yield "stock", {"gpu_s": self._whole(busy), "gpu_ms_by_depth": sorted(busy.values())}
        for row in self._args.levels:
            yield row, {"times_stock_gpu": round(self._whole(busy) / self._whole(walls[row]), 2)}
        yield "status", {"messages": self._server.status()["messages"]}


def run(args, start):
    cases = [Case(args, it, start(it, *["--cpu"] * args.small)) for it in args.models]
    with ThreadPoolExecutor() as pool:
        readying = [pool.submit(case.get_ready) for case in cases]
    print("ready", flush=True)
    while args.after and not args.after.exists():
        time.sleep(0.1)
    for case, ready in zip(cases, readying, strict=True):
        try:
            ready.result()
            yield from ((case.family, *row) for row in case.rows())
        except Exception as failure:  # the other models are still worth having
            yield case.family, "status", {"failed": str(failure)[:1000] + str(failure)[-2000:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [EXACT, "light", "medium", "strong"]
    parser.add_argument("--models", nargs="+", choices=CASES, default=["flux", "h3"])
    parser.add_argument("--levels", nargs="+", choices=known, default=known)
    parser.add_argument("--small", action="store_true", help="the tests' models, on the CPU")
    parser.add_argument("--after", type=Path, help="get ready, then wait until this file exists")
    args = parse(parser, ".dev/levels.json")
    machine = {"gpu": "CPU"} if args.small else card.describe()
    results = {"machine": machine | {"ComfyUI": comfyui_version()}}
    record(args, results, lambda start: run(args, start))


if __name__ == "__main__":
    main()
