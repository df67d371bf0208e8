"""A step of the seven most used models, each in the format and the size of its official template.

    python dev.py benchmark popular [--models h3 z_image] [--sides own peer] [--parallel 2]

Each model has its real width. It is timed at two depths with few blocks, and the line through those
gives its real depth. That magnifies any disturbance up to twentyfold, so it needs an NVIDIA GPU
that nothing else uses. `--all-blocks` times the real depth itself. A model's results replace its
earlier ones in `--out`.
"""

import argparse
import json
import os
import statistics
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

import torch
from steps import PEER_ENV, PEER_FLAGS, PEERS, parse, record

from support import card, comfyui_version, import_comfyui, load_plugin
from support.comfyui.workflows import COMPILE, error, lora, text_to_image
from support.seeded.architectures import ARCHITECTURES
from support.seeded.popular import JOBS


class Trial(NamedTuple):
    depths: tuple[int, ...]  # two numbers of blocks, or the real one
    steps: int = 4  # that are timed
    long_frames: int = 0  # of a long video, for its VRAM
    slow: bool = False  # Python is far ahead of its GPU, so a profiled job gives the wall time too


TRIALS = {
    "ltx23": Trial((2, 5), 3, 361, slow=True),
    "h3": Trial((2, 5), 3, 362, slow=True),
    "z_image": Trial((2, 8)),
    "krea2": Trial((2, 6)),
    "klein": Trial((8, 12), 3, slow=True),
    "qwen_edit_2509": Trial((2, 6)),
    "wan22": Trial((2, 4), 3, 121, slow=True),
}
SIDES = {"own": {"stock": [], "warmstart": [COMPILE]}, "peer": {"by block": [PEERS["blocks"]]}}
WARM_STEPS = 2  # which `TimeSteps` leaves out of a profile
KERNELS_SHOWN = 24
_UNTIMED = ("TakeTurn", {"first_step": 99})


class Step(NamedTuple):
    wall_ms: float
    kernels: Counter  # of milliseconds
    tensors_mib: int
    latent: torch.Tensor


class Contender:
    def __init__(self, family, name, server, nodes):
        self.name, self._server, self._nodes = name, server, nodes
        self._job, self._trial = JOBS[family], TRIALS[family]
        self._path = server.base / "timed.json"

    def _sample(self, depth, last, **settings):
        """The job's result, and what the `last` nodes wrote."""
        job, model = self._job, self._job.full_width(self._trial.depths[-1])

        def load_fewer_blocks(graph, _):
            loader = graph[graph.find("UNETLoader")]
            wanted = json.dumps(ARCHITECTURES[job.full_width(depth)].settings)
            loader["inputs"] = {"unet_name": loader["inputs"]["unet_name"], "settings": wanted}
            loader["class_type"] = "ShallowLoader"

        nodes = [*[lora(f"{model}_lora")] * job.lora, *job.nodes, *self._nodes, *last]
        settings = job.settings | {"negative": "fog " * job.words, "seed": 1} | settings
        edit = load_fewer_blocks if depth < self._trial.depths[-1] else None
        result = self._server.run(text_to_image(model, nodes, edit=edit, **settings))
        if COMPILE in nodes:
            counted = result.counted
            is_compiled = counted["eager_calls"] == 0 < counted["compiled_calls"]
            assert is_compiled, self._server.status()["messages"][-5:]
        return result, json.loads(self._path.read_bytes())

    def _timer(self, *, profile=False):
        return "TimeSteps", {"path": str(self._path), "profile": profile}

    def first_job(self):
        result, timed = self._sample(self._trial.depths[0], [self._timer()], steps=3)
        return {"first_job_s": round(result.seconds), "first_job_tensors_mib": _mib(timed)}

    def timed(self, depth, *, profile):
        """It takes the quickest step, since other work on the machine can only add to one."""
        last = [self._timer(profile=profile), ("TakeTurn", {"first_step": WARM_STEPS})]
        steps = self._trial.steps + (not profile)
        result, timed = self._sample(depth, last, steps=WARM_STEPS + steps)
        kernels = Counter({name: _in_a_step(it, steps) for name, it in timed["launches"].items()})
        return Step(min(timed["steps"][WARM_STEPS:]), kernels, _mib(timed), result.latent)

    def operations(self, depth):
        counter = ("CountOperations", {"path": str(self._path)})
        return Counter(self._sample(depth, [counter, _UNTIMED], steps=1)[1])

    def long_video(self):
        self._server.free()  # or the VRAM of the job before would count
        depth, frames = self._trial.depths[0], self._trial.long_frames
        with card.peak_of(self._server, children=False) as peak:
            result, timed = self._sample(depth, [self._timer(), _UNTIMED], steps=1, frames=frames)
        figures = {"frames": frames, "peak_mib": peak[0] // card.MIB, "tensors_mib": _mib(timed)}
        return figures | {"compiles": result.counted["compiles"]}


def _mib(timed):
    return timed["tensor_bytes"] // card.MIB


def _in_a_step(times, steps):
    """One kernel's milliseconds. Each launch counts as in the step where it was quickest."""
    each, rest = divmod(len(times), steps)
    return sum(times) / steps if rest else sum(min(times[place::each]) for place in range(each))


def at_real_depth(family, by_depth):
    if (real := JOBS[family].blocks) in by_depth:
        return by_depth[real]
    (few, low), (more, high) = sorted(by_depth.items())
    return low + (high - low) / (more - few) * (real - few)


def each_at_real_depth(family, counters):
    names = {name for counter in counters.values() for name in counter}
    return Counter({
        name: at_real_depth(family, {depth: it[name] for depth, it in counters.items()})
        for name in names
    })  # fmt: skip


def measure(family, team, latents):
    """Yields a row and figures for it. The order loads each depth as seldom as it can."""
    trial, ours = TRIALS[family], team[-1]
    yield ours.name, ours.first_job()
    walls, kernels, operations = {it: {} for it in team}, {it: {} for it in team}, {}
    # Profiles come last, since the profiler leaves Python slower.
    passes = [(False, depth) for depth in trial.depths if not trial.slow]
    passes += [(True, depth) for depth in (trial.depths if trial.slow else trial.depths[::-1])]
    for profile, depth in passes:
        for it in team:
            step, figures = it.timed(depth, profile=profile), {}
            if depth not in walls[it]:
                walls[it][depth], latents[family, it.name] = step.wall_ms, step.latent
                figures = {"tensors_mib": step.tensors_mib, f"wall_ms_at_{depth}": step.wall_ms}
            if profile:
                kernels[it][depth] = step.kernels
                figures[f"gpu_ms_at_{depth}"] = step.kernels.total()
            yield it.name, {name: round(figure, 2) for name, figure in figures.items()}
        if profile and team[0].name == "stock":
            operations[depth] = team[0].operations(depth)
    for it in team:
        whole = each_at_real_depth(family, kernels[it])
        yield it.name, {
            "wall_ms": round(at_real_depth(family, walls[it]), 1),
            "gpu_ms": round(whole.total(), 1),
            "kernels": {name: round(ms, 2) for name, ms in whole.most_common(KERNELS_SHOWN)},
        }  # fmt: skip
    if operations:
        whole = each_at_real_depth(family, operations)
        yield "tera_operations", {kind: round(count / 1e12, 2) for kind, count in whole.items()}
        for it in team if trial.long_frames else ():
            yield it.name, {"long_video": it.long_video()}


def rates():
    """Tera operations a second in the card's large products, from which a step's floor comes."""
    side, one = 8192, torch.ones((), device="cuda")
    a, b = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
    a8, b8 = (x.to(torch.float8_e4m3fn) for x in (a, b))
    products = {
        "16_bit": lambda: a @ b.T,
        "8_bit": lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype),
    }
    for product in products.values():
        product()
    with card.turn():
        return {kind: round(2 * side**3 / _median_ms(it) / 1e9) for kind, it in products.items()}


def _median_ms(run):
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(200)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def described(family):
    job = JOBS[family]
    names = ("title", "template", "stored", "width", "height", "cfg", "lora", "blocks")
    frames = {"frames": job.frames} if TRIALS[family].long_frames else {}
    return {name: getattr(job, name) for name in names} | frames | {"timed": TRIALS[family].depths}


@contextmanager
def written(family, folder):
    """A file takes seconds to write, and gigabytes to keep."""
    job = JOBS[family]
    model = job.full_width(TRIALS[family].depths[-1])
    try:
        job.write(folder, model, lora=job.lora)
        yield
    finally:
        for file in folder.glob(f"*/{model}*"):
            file.unlink()


def serve(server, side, families, folder, latents, report):
    """Takes families from the queue that it shares with other servers, until it gets None."""
    for family in iter(families.get, None):
        try:
            with written(family, folder):
                server.__enter__().keep_compiler()
                report((family, "job", described(family)))
                team = [Contender(family, name, server, it) for name, it in SIDES[side].items()]
                try:
                    for row in measure(family, team, latents):
                        report((family, *row))
                finally:
                    server.request("/free", {"free_memory": True})
        except Exception as failure:  # the other rows are still worth having
            report((family, f"{side} side", {"failed": str(failure)[-3000:]}))
    server.stop()
    report(None)


def run(args, start):
    """Stock and Warmstart share servers with default flags. The peer's come after those."""
    rows, latents, on_gpu = SimpleQueue(), {}, torch.cuda.is_available()
    for side in args.sides:
        flags, env = (PEER_FLAGS, PEER_ENV) if side == "peer" else ((), {})
        flags, families = flags if on_gpu else ["--cpu"], SimpleQueue()
        servers = [start(f"{side}-{number}", *flags, **env) for number in range(args.parallel)]
        if on_gpu and side == args.sides[0]:  # while they start
            yield "machine", "tera_operations_a_second", rates()
            torch.cuda.empty_cache()
        for family in [*args.models, *[None] * len(servers)]:
            families.put(family)
        for server in servers:
            given = server, side, families, args.folder, latents, rows.put
            Thread(target=serve, args=given, daemon=True).start()
        for _ in servers:
            for family, name, figures in iter(rows.get, None):
                yield family, name, figures
                if "kernels" in figures:
                    yield from differences(family, name, latents)


def differences(family, name, latents):
    if name != "stock" and (family, "stock") in latents:
        distance = error(latents[family, name], latents[family, "stock"])
        yield family, name, {"from_stock": round(distance, 4)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--parallel", type=int, default=1, help="how many servers run at once")
    parser.add_argument("--all-blocks", action="store_true", help="time each at its real depth")
    args = parse(parser, ".dev/popular.json")
    os.environ.setdefault("CARD_LOCK", str(args.out.resolve().with_suffix(".lock")))
    for family, trial in TRIALS.items() if args.all_blocks else ():
        TRIALS[family] = trial._replace(depths=(JOBS[family].blocks,))
    import_comfyui()
    load_plugin()
    results = json.loads(args.out.read_bytes()) if args.out.exists() else {}
    results["machine"] = card.describe() | {"ComfyUI": comfyui_version()}
    if "own" in args.sides:
        results |= {family: {} for family in args.models}
    record(args, results, lambda start: run(args, start))


if __name__ == "__main__":
    main()
