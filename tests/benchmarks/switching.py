"""LoRA and checkpoint switches, small cards and patches: stock ComfyUI beside Warmstart.

    python dev.py benchmark switching [--stages loras ...] [--out results.json]

It needs one NVIDIA GPU with 80 GB and 55 GB in `--folder`. docs/benchmarks.md has the method.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import psutil

from support import card
from support.card import GIB, MIB
from support.comfyui.scenarios import image_to_image, patch
from support.comfyui.server import JobFailed, Server
from support.comfyui.timing import step_times
from support.comfyui.workflows import COMPILE, error, stock, switch, text_to_image, with_controlnet
from support.seeded import models

SIZE, REPEATS = 1024, 3
CHECKPOINTS = ["sdxl", *(f"sdxl_{n}" for n in range(2, 7))]
FLUX = ["flux", "clip_l", "t5xxl"]
# GiB that hold the model and its text encoders, but no second copy of the patched weights.
NO_ROOM = {"sdxl": 12, "flux": 38}
STOCK_NODE = ("TorchCompileModel", {"backend": "inductor"})
_seeds = itertools.count(2)


class Contender:
    """One server. Its jobs are written with our nodes, which it swaps for its own."""

    def __init__(self, name, server):
        self.name, self.server = name, server

    def sample(self, model, nodes=(), steps=4, **settings):
        ours = self.name == "warmstart"
        nodes = [*nodes, COMPILE] if ours else stock(nodes) + [STOCK_NODE] * (self.name == "stock")
        settings = {"width": SIZE, "height": SIZE, "seed": next(_seeds), **settings}
        result = self.server.run(text_to_image(model, nodes, steps=steps, **settings))
        if ours:
            counted = result.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], self.server.status()
        return result

    def step_ms(self, model, **settings):
        self.sample(model, **settings)
        times = step_times(lambda steps: self.sample(model, steps=steps, **settings), 10, REPEATS)
        return statistics.median(times)

    def card_of(self, gib):
        """The server's own CUDA context counts as part of that card."""
        return card.all_held_but(gib * GIB - card.used_by(self.server))


def loras(pair):
    """What a change of LoRA adds to a job, over the same job with no change."""
    latents = {}
    for model, contender in itertools.product(NO_ROOM, pair):
        # The stock loader keeps no copies, so room makes no difference to it.
        for room in (True, False) if contender.name == "warmstart" else (True,):
            with nullcontext() if room else contender.card_of(NO_ROOM[model]):
                nodes = itertools.cycle([[switch(f"{model}_lora_{name}")] for name in "ab"])
                for _ in range(3):
                    contender.sample(model, next(nodes), steps=3)
                added = []
                for _ in range(REPEATS):
                    node = next(nodes)
                    changed, same = (contender.sample(model, node, 2, seed=1) for _ in range(2))
                    reference = latents.setdefault(node[0][1]["lora_name"], changed.latent)
                    added.append(round(changed.running - same.running, 3))
                pristine = sum(m["pristine_bytes"] for m in contender.server.status()["models"])
                yield f"{model}, {'room' if room else 'no room'}", contender, {
                    "added_seconds": statistics.median(added), "each": added,
                    "unchanged_seconds": same.running, "pristine_mib": pristine / MIB,
                    "from_eager": error(changed.latent, reference),
                }  # fmt: skip
            contender.server.free()


def checkpoints(pair):
    def rounds(contender):
        process, vram, ram, compiles = psutil.Process(contender.server.process.pid), [], [], 0
        for number in range(5):
            for name in CHECKPOINTS:
                counted = contender.sample(name, steps=3).counted
                compiles += counted["compiles"] if number or name != CHECKPOINTS[0] else 0
            vram.append(card.used_by(contender.server) / MIB)
            ram.append(round(process.memory_info().rss / MIB))
        contender.server.free()
        unloaded = card.used_by(contender.server) / MIB
        figures = {"vram_mib": vram, "ram_mib": ram, "unloaded_mib": unloaded, "compiles": compiles}
        return "30 switches", contender, figures

    return map(rounds, pair)


def _lcm(width, height, batch):
    def edit(graph, inputs):
        image_to_image(graph, inputs, 0.6)

    return {
        "model": "sdxl", "width": width, "height": height, "batch": batch, "sampler": "lcm",
        "cfg": 1.5, "edit": edit, "decode": True,
    }  # fmt: skip


def small_cards(pair):
    """The seconds of a job's first and second run. The first of all also loads the models."""
    shapes = [(SIZE, SIZE, 1), (SIZE, SIZE, 2), (SIZE // 2, SIZE * 2, 2), (SIZE * 2, SIZE // 2, 2)]
    sdxl = {"sdxl {}x{}, batch {}".format(*shape): _lcm(*shape) for shape in shapes}
    for gib, jobs in ((8, sdxl), (12, sdxl), (24, sdxl), (12, {"flux": {"model": "flux"}})):
        latents = {}
        for contender in pair:
            with contender.card_of(gib):
                for name, job in jobs.items():
                    try:
                        runs = [contender.sample(**job, seed=seed) for seed in (0, 1)]
                    except JobFailed as failure:
                        yield f"{gib} GiB, {name}", contender, {"failed": str(failure)[:300]}
                        continue
                    figures = {"seconds": [round(run.running, 2) for run in runs]}
                    reference = latents.setdefault(name, runs[1].latent)
                    figures["from_eager"] = error(runs[1].latent, reference)
                    yield f"{gib} GiB, {name}", contender, figures
                contender.server.free()


def refused(pair):
    """Dynamic VRAM begins a run with only 4.25 of SDXL's 4.8 GiB, although all would fit."""
    refusal = ("RefusePages", {"mib": 4352, "pause": 0.0})
    for contender in pair:
        contender.sample("sdxl", batch=2)
        seconds = {
            f"{steps} steps": round(contender.sample("sdxl", [refusal], steps, batch=2).running, 2)
            for steps in (4, 30)
        }
        yield "sdxl, batch 2", contender, seconds
        contender.server.free()


def _controlled(graph, inputs):
    with_controlnet(graph, inputs, name="sdxl_controlnet")


def controlnet(contenders):
    for contender in contenders:
        yield "sdxl", contender, {"step_ms": contender.step_ms("sdxl", edit=_controlled)}
        contender.server.free()


def patches(pair):
    for contender in pair:
        figures = {"step_ms": contender.step_ms("sdxl", nodes=[patch("adapter")(0.5)])}
        yield "sdxl, every block", contender, figures
        contender.server.free()


# stage: the files that it needs, and the jobs that compile what it needs
STAGES = {
    checkpoints: (CHECKPOINTS[:2], [{"model": "sdxl"}]),
    controlnet: (["sdxl", "sdxl_controlnet"], [{"model": "sdxl", "edit": _controlled}]),
    patches: (["sdxl"], [{"model": "sdxl", "nodes": [patch("adapter")(0.5)]}]),
    loras: (
        ["sdxl", *FLUX, *(f"{model}_lora_{name}" for model in NO_ROOM for name in "ab")],
        [{"model": "sdxl"}, {"model": "flux"}],
    ),
    refused: (["sdxl"], [{"model": "sdxl"}]),
    small_cards: (["sdxl", *FLUX], [{"model": "sdxl"}, {"model": "flux"}]),
}


@contextmanager
def started(name, args, work, *flags):
    env = {"WARMSTART_CACHE_DIR": args.store or work / "store"}
    base = Path(tempfile.mkdtemp(dir=work))
    with Server(base, args.folder.resolve(), *args.flags.split(), *flags, env=env) as server:
        yield Contender(name, server)


def compile_ahead(stages, args, work):
    """In servers of their own, so that the measured ones have only ever loaded from the store."""

    def run(job):
        with started("warmstart", args, work, "--disable-pinned-memory") as contender:
            contender.sample(**job, steps=1)

    jobs = {(job["model"], *job): job for stage in stages for job in STAGES[stage][1]}
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(run, jobs.values()))


def link_checkpoints(folder):
    """Two files under six names, to save space. ComfyUI loads each name as a model of its own."""
    for name, source in zip(CHECKPOINTS[2:], itertools.cycle(CHECKPOINTS[:2])):
        if not (path := folder / f"{name}.safetensors").exists():
            path.hardlink_to(folder / f"{source}.safetensors")


def measure(stages, args, work, cleanup):
    def start(name):
        contender = cleanup.enter_context(started(name, args, work))
        if name == "stock":
            contender.sample("sdxl", edit=_controlled)
        return contender

    with ThreadPoolExecutor(3) as pool:
        models.write_at_once(args.folder, {file for stage in stages for file in STAGES[stage][0]})
        if checkpoints in stages:
            link_checkpoints(args.folder / "checkpoints")
        stock_node = pool.submit(start, "stock") if controlnet in stages else None
        starting = [pool.submit(start, name) for name in ("eager", "warmstart")]
        compile_ahead(stages, args, work)
        pair = [future.result() for future in starting]
        for stage in stages:
            # The stock node compiles for minutes. Only the first stage, which is untimed, overlaps.
            contenders = [stock_node.result(), *pair] if stage is controlnet else pair
            for row, contender, figures in stage(contenders):
                yield stage.__name__, row, contender.name, figures
            if stage is controlnet:
                stock_node.result().server.stop()


def main():
    names = [stage.__name__ for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    parser.add_argument("--folder", type=Path, default=Path(".dev/full-size"), help="for models")
    parser.add_argument("--store", type=Path, help="to keep compiled code between runs")
    parser.add_argument("--flags", default="", help="for ComfyUI")
    parser.add_argument("--out", type=Path, default=Path(".dev/switching.json"))
    args = parser.parse_args()
    results = {"machine": card.describe()}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        stages = [stage for stage in STAGES if stage.__name__ in args.stages]
        for stage, row, name, figures in measure(stages, args, Path(work), cleanup):
            print(f"{stage}: {row}: {name}: {figures}", flush=True)
            results.setdefault(stage, {}).setdefault(row, {})[name] = figures
            args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
