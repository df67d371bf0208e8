"""The time of a step: beside the other ways of compiling, in 8 bits, by part, and over many sizes.

    python dev.py benchmark steps [--models sd15 sdxl] [--stages peers fp8 int8 parts sizes]

It needs one NVIDIA GPU with 80 GB. The models of one call are compiled side by side, so they must
fit the card together. A model's results replace its earlier ones in `--out`.
docs/benchmarks.md has the method.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from support import PACK_FOLDER, card
from support.card import MIB
from support.comfyui.server import JobFailed, Server
from support.comfyui.timing import step_times
from support.comfyui.workflows import COMPILE, error, stored_as, text_to_image
from support.seeded.models import write_at_once


class Job(NamedTuple):
    settings: dict
    parts: tuple[str, ...] = ()  # of Warmstart, to leave out one at a time
    large: bool = False  # only one copy of it fits beside the others
    flags: tuple[str, ...] = ()  # that suit its peers
    short: str | None = None  # the same with few blocks, on which Warmstart compiles in less VRAM


def _square(side, **settings):
    # Prompts of equal length share a batch.
    return dict(width=side, height=side, prompt="fox " * 61, negative="fog " * 61, **settings)


_UNET = ("geglu", "qkv", "norms", "sums", "attention", "kernels", "graphs")
_LAYOUT = ("--force-channels-last",)
_FLUX = ("gelu", "rope", "norms", "sums", "attention")
JOBS = {
    "sd15": Job(_square(512), flags=_LAYOUT),
    "sdxl": Job(_square(1024), _UNET, flags=_LAYOUT),
    "flux_dev": Job(_square(1024), _FLUX, large=True, short="short_flux_dev"),
    "wan21": Job(_square(480, frames=33) | {"width": 832}),
    "qwen": Job(_square(1024, cfg=1.0), large=True, short="short_qwen"),
    **{name: Job(_square(1024), large=True) for name in ("sd35_large", "z_image", "kontext")},
    "sd35_medium": Job(_square(1024)),
}
PEERS = {
    "stock": ("TorchCompileModel", {"backend": "inductor"}),
    "blocks": ("TorchCompile", {"way": "blocks"}),
    "cuda-graphs": ("TorchCompile", {"way": "reduce-overhead"}),
    "max-autotune": ("TorchCompile", {"way": "max-autotune"}),
}
# ComfyUI's other forms of attention read the free memory, on which Dynamo would compile again.
PEER_FLAGS = (
    "--disable-dynamic-vram", "--disable-cuda-malloc", "--highvram", "--use-pytorch-cross-attention"
)  # fmt: skip
# Inductor's workers take torch's own assembler and its main process takes Triton's. Unless both are
# given the same, max-autotune finds none of the workers' kernels and builds each again, one by one.
_PTXAS = Path(torch.__file__).parent / "bin" / "ptxas"
PEER_ENV = {"TRITON_PTXAS_PATH": _PTXAS} if _PTXAS.exists() else {}
SIZES = [(256, 1), (256, 8), (1024, 8), (2048, 1)]  # sides and batches
PRECISIONS = ("fp8", "int8")
REPEATS, SECONDS = 3, 1.0  # of a long job's extra steps


def ours(without="", **settings):
    return [("Without", {"parts": without}), (COMPILE[0], settings)]


class Contender:
    def __init__(self, model, name, server, nodes, edit=None):
        self.model, self.name, self.server, self.nodes = model, name, server, nodes
        self._edit, self._seeds = edit, itertools.count(2)
        self.is_ours, self.ready = any(kind == COMPILE[0] for kind, _ in nodes), False

    def sample(self, steps, model=None, last=(), **settings):
        settings = JOBS[self.model].settings | {"seed": next(self._seeds)} | settings
        model = model or self.model
        nodes = [*self.nodes, *last]
        workflow = text_to_image(model, nodes, steps=steps, edit=self._edit, **settings)
        result = self.server.run(workflow)
        if self.is_ours:
            counted = result.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], self.server.status()
        return result

    def measure(self):
        latent = self.sample(4, seed=1).latent
        rough = self.sample(6).running / 6  # by its end, any graph that pays at once has been made
        extra = min(max(round(SECONDS / rough), 3), 150)
        steps = step_times(self.sample, extra, REPEATS)
        vram = card.used_by(self.server) // MIB
        return {"step_ms": statistics.median(steps), "each": steps, "vram_mib": vram}, latent

    def profile(self):
        path = self.server.base / "times.json"
        self.sample(6, last=[("TimeSteps", {"path": str(path), "profile": True})])
        return {"gpu_ms": round(sum(json.loads(path.read_bytes())["kernels"].values()), 2)}


def own_team(model, args, start):
    """Eager and the forms of Warmstart, which share a server with default flags."""
    server, job = start(model), JOBS[model]
    team = [Contender(model, "eager", server, []), Contender(model, "warmstart", server, ours())]
    for precision in (it for it in PRECISIONS if it in args.stages and job.large):
        team.append(Contender(model, precision, server, ours(precision=precision)))
    if "fp8" in args.stages and job.large:
        team.append(Contender(model, "ComfyUI's fp8", server, [], stored_as("fp8_e4m3fn_fast")))
    if "parts" in args.stages:
        team += [Contender(model, f"without {part}", server, ours(part)) for part in job.parts]
    return team


def peer_teams(model, args, start):
    """The later peers take longest, so each has a server of its own if more copies fit."""
    job, peers = JOBS[model], args.peers if "peers" in args.stages else []
    for names in filter(None, [peers] if job.large else [peers[:2], *zip(peers[2:])]):
        server = start(f"{model}-{names[-1]}", *PEER_FLAGS, *job.flags, **PEER_ENV)
        yield [Contender(model, name, server, [PEERS[name]]) for name in names]


def warm_up(team, model, files, after=()):
    """Compiles for each, once the files are written and all that it comes `after` is done."""
    files.result()
    team[0].server.__enter__()
    wait(after)
    for contender in (contender for contender in team if contender.nodes):
        try:
            seconds = contender.sample(3, model).seconds
        except JobFailed as failure:
            print(f"{contender.model}, {contender.name}: {str(failure)[:300]}", flush=True)
            continue
        contender.ready = True
        print(f"{contender.model}, {contender.name}: compiled in {seconds:.0f} s", flush=True)
    if team[0].name == "eager":
        team[0].server.free()


def compile_all(args, start):
    """The teams that were ready in time. The peers come first, as they hold their VRAM."""
    pool, deadline, own, peers = ThreadPoolExecutor(64), time.monotonic() + args.limit, {}, {}
    files = {}
    for model in args.models:
        short, team = JOBS[model].short or model, own_team(model, args, start)
        files |= {name: pool.submit(write_at_once, args.folder, [name]) for name in {model, short}}
        own[pool.submit(warm_up, team, short, files[short])] = team
    for model in args.models:
        after = list(own) if JOBS[model].large else ()
        for team in peer_teams(model, args, start):
            peers[pool.submit(warm_up, team, model, files[model], after)] = team
    wait(files.values())
    finished, _ = wait(peers | own, max(deadline - time.monotonic(), 0))
    for future, team in (peers | own).items():
        if problem := future.exception() if future in finished else "it was still compiling":
            print(f"{team[0].model}, {team[-1].name}: left out: {problem}", flush=True)
            team[0].server.stop()
        else:
            yield team


def sizes(eager, compiled):
    """Seconds for three 4-step jobs at each size. The second captures any graph that pays."""
    for side, batch in SIZES:
        shape = {"width": side, "height": side, "batch": batch, "frames": 5}
        for contender in (eager, compiled):
            times = {
                f"{job}_seconds": round(contender.sample(4, **shape).running, 3)
                for job in ("first", "second", "later")
            }
            yield f"{batch} x {side}: {contender.name}", times


def measure(teams, args):
    """Yields a model, a row, and figures for that row. One job runs at a time."""
    latents = {}
    for team in teams:
        model = team[0].model
        for contender in (each for each in team if each.ready or not each.nodes):
            if contender.name.endswith(PRECISIONS):
                contender.server.free()  # or the VRAM of the one before would count
            try:
                figures, latents[model, contender.name] = contender.measure()
            except JobFailed as failure:  # with CUDA graphs, a peer may fail only in a later job
                figures = {"failed": str(failure)[:300]}
            yield model, contender.name, figures
            if contender.name == "warmstart" and "sizes" in args.stages:
                yield from ((model, *row) for row in sizes(team[0], contender))
        if team[0].name == "eager":  # last, since the profiler leaves Python slower
            yield from (
                (model, it.name, it.profile()) for it in team[:2] if it.ready or not it.nodes
            )
        team[0].server.stop()
    for (model, name), latent in latents.items():
        if (expected := latents.get((model, "eager"))) is not None:
            yield model, name, {"from_eager": round(error(latent, expected), 5)}


def starter(args, work, cleanup):
    """Its servers share a store, and nothing else."""

    def start(name, *flags, **env):
        base = work / name
        env |= {"TORCHINDUCTOR_CACHE_DIR": base / "inductor", "TRITON_CACHE_DIR": base / "triton"}
        env["WARMSTART_CACHE_DIR"] = work / "store"
        packs = [PACK_FOLDER / "ComfyUI-GGUF"] if "gguf" in name else []
        folder, patience = args.folder.resolve(), max(args.limit, 900)
        server = Server(base, folder, *flags, env=env, packs=packs, patience=patience)
        cleanup.callback(server.stop)
        return server

    return start


def parse(parser, out):
    parser.add_argument("--limit", type=float, default=3600, help="seconds for compiling")
    parser.add_argument("--folder", type=Path, default=Path(".dev/full-size"), help="for models")
    parser.add_argument("--caches", type=Path, help="to keep what was compiled between runs")
    parser.add_argument("--out", type=Path, default=Path(out))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    return args


def record(args, results, rows_from):
    """`rows_from(start)` yields a subject, a row and figures. Each is saved as it comes."""
    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        start = starter(args, (args.caches or Path(work)).resolve(), cleanup)
        for subject, row, figures in rows_from(start):
            shown = {name: value for name, value in figures.items() if name != "kernels"}
            print(f"{subject}, {row}: {shown}", flush=True)
            results.setdefault(subject, {}).setdefault(row, {}).update(figures)
            args.out.write_text(json.dumps(results, indent=1) + "\n")


def main():
    stages = ["peers", *PRECISIONS, "parts", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=JOBS, default=["sd15", "sdxl"])
    parser.add_argument("--stages", nargs="*", choices=stages, default=stages)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parse(parser, ".dev/steps.json")
    results = json.loads(args.out.read_bytes()) if args.out.exists() else {}
    results |= {model: {"machine": card.describe()} for model in args.models}
    record(args, results, lambda start: measure(list(compile_all(args, start)), args))


if __name__ == "__main__":
    main()
