"""Whole jobs with a new prompt, from queueing to the saved file, beside stock ComfyUI.

    python dev.py benchmark whole_jobs [--templates z_image] [--cards 0 16]

It needs one NVIDIA GPU with 80 GB, of which another process holds all but a row's size, and 50 GB
of RAM. `--small` tries it out on a CPU. Only the prompt differs from the job before.
"""

import itertools
import json
import random
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from small_cards import holder

from support import CHECKOUT, card
from support.comfyui.sides import OURS, SIDES, STOCK, Side, bench_for, parser_for
from support.comfyui.template_jobs import TEMPLATES, whole_job, write_apart
from support.comfyui.workflows import error

#: The part of a job to which a node's time belongs. A sampler's steps are taken out of `loading`.
PARTS = {
    "CLIPTextEncode": "prompt", "TextEncodeQwenImageEditPlus": "prompt",
    "WanImageToVideo": "picture", "KSampler": "loading", "KSamplerAdvanced": "loading",
    "VAEDecode": "decode", "SaveImage": "save", "CreateVideo": "save", "SaveVideo": "save",
}  # fmt: skip
WORDS = ["red", "fox", "old", "harbour", "under", "warm", "light", "boat", "green", "hill", "rain"]
WAITING = "before_sampling"
#: By default each job makes ComfyUI forget the nodes that it lacks, the loaders included.
_KEEP_CACHE = "--cache-ram", "2", "2"
_PACKS = [CHECKOUT / "tests" / "support" / name for name in ("bus_nodes", "job_nodes")]


class Machine:
    """A server for one template. Stock's jobs run on it too, without our nodes."""

    def __init__(self, bench, name):
        self.name, self._args = name, bench.args
        template = replace(TEMPLATES[name], saves_video=not self._args.no_video_file)
        template = replace(template, frames=template.frames and self._args.frames)
        self.template = template.tiny() if self._args.small else template
        #: It needs the same code and kernels, and little memory.
        self.shallow = replace(self.template, blocks=2, steps=2)
        #: After it, VRAM holds what it would after a whole job.
        self.short = replace(self.template, steps=2, frames=min(self.template.frames, 5))
        ours = bench.start(OURS, name, _PACKS, _KEEP_CACHE, WARMSTART_WHEN=WAITING)
        self.server, self._sides = ours.server, {OURS: ours, STOCK: Side(STOCK, ours.server)}
        self._untimed = itertools.count()

    def start(self):
        write_apart(self._args.folder, self.template, self.shallow)
        self.server.__enter__()

    def order_code(self):
        """In the background, where several blocks compile at once."""
        self.job(OURS, self.shallow, when="background")
        self.server.run_node("UnloadAll")

    def warm_up(self):
        self.server.wait_until(lambda: not self.server.status()["compiling"], "the compiles")
        self.job(STOCK, self.shallow)
        self.job(OURS, self.shallow)
        # A process's second job also tries how to skip a load.
        self.job(OURS, self.shallow, nodes=[("KeepInVram", {"mib": 1})] * (not self._args.small))
        self.server.run_node("UnloadAll")

    def empty_vram(self):
        self.server.request("/warmstart/free", {})
        self.server.run_node("EmptyVram")

    def job(self, side, template, number=None, when=WAITING, nodes=()):
        """The job's result and its figures. Equal numbers give equal prompts."""
        steps = self.server.base / "steps.jsonl"
        chance = random.Random(f"untimed {next(self._untimed)}" if number is None else number)
        prompt = " ".join(chance.choices(WORDS, k=template.words + chance.randrange(4)))
        nodes = [*nodes, ("WatchBus", {"path": str(steps), "profiled": False})]
        workflow = whole_job(template, prompt, when=when if side == OURS else None, nodes=nodes)
        steps.unlink(missing_ok=True)
        is_timed = number is not None
        if is_timed:
            self._pause()
        self.server.request("/jobs/noted")
        with card.busy_time() if is_timed and not self._args.small else nullcontext([0]) as busy:
            result = self._sides[side].run(workflow)
        parts = Counter()
        for it in self.server.request("/jobs/noted"):
            if it["node"] in PARTS:
                parts[PARTS[it["node"]]] += it["ms"]
        for first, *later in (json.loads(run)["steps"] for run in steps.read_text().splitlines()):
            parts.update(first_steps=first, later_steps=sum(later), loading=-first - sum(later))
        parts["between"] = result.seconds * 1000 - parts.total()
        ms = {name: round(time) for name, time in parts.items()}
        return result, result.figures() | {"gpu_s": round(busy[0], 2), "ms": ms}

    def _pause(self):
        """While a user types, ComfyUI collects its garbage, which it does after a job."""
        jobs = [self.server.queue({"1": {"class_type": "Nothing", "inputs": {}}}) for _ in range(2)]
        self.server.history(jobs[-1])

    def time(self, side, numbers):
        self.job(side, self.short)
        results, jobs = zip(*(self.job(side, self.template, n) for n in numbers), strict=True)
        assert all("prompt" in job["ms"] for job in jobs), "ComfyUI had a prompt in its cache"
        figures = _medians(jobs, ("seconds", "gpu_s"))
        figures |= {"ms": _medians([job["ms"] for job in jobs], jobs[0]["ms"]), "jobs": jobs}
        if side == OURS:
            figures["all_compiled"] = all(it.is_fast for it in results)
            figures["messages"] = results[-1].status["messages"]
        return results[-1].latent, figures


def _medians(records, names):
    return {name: round(statistics.median(it[name] for it in records), 3) for name in names}


def measure(bench, machine, gib):
    """Each row has prompts of its own, or ComfyUI would answer from its cache."""
    row, template = f"{machine.name}-{gib}" if gib else machine.name, machine.template
    latents, numbers = {}, range(1000 * gib, 1000 * gib + bench.args.jobs)
    job = {name: getattr(template, name) for name in ("side", "frames", "steps", "saves_video")}
    bench.save("rows", row, template=machine.name, gib=gib, job=job)
    for side in SIDES:
        with card.turn():
            latents[side], figures = machine.time(side, numbers)
        bench.save("rows", row, side, **figures)
        bench.say(f"{row}, {side}: {figures['seconds']} s, {figures['ms']}")
    bench.save("rows", row, difference=round(error(latents[OURS], latents[STOCK]), 4))


def shrink(machine, leave, gib):
    """The server's CUDA context is part of the card."""
    machine.empty_vram()
    leave(gib * card.GIB - card.used_by(machine.server, children=False) if gib else 2**50)


def each(bench, machines, step):
    """Returns those with which it went well. The other rows are still worth having."""
    good = []
    for machine in machines:
        try:
            step(machine)
            good.append(machine)
        except Exception as failure:
            bench.say(f"{machine.name}: failed: {str(failure)[:300]} ... {str(failure)[-3000:]}")
            machine.server.stop()
    return good


def main():
    parser = parser_for(__doc__, "whole_jobs")
    parser.add_argument("--templates", nargs="+", choices=TEMPLATES, default=list(TEMPLATES))
    sizes = "in GiB, or 0 for the whole card"
    parser.add_argument("--cards", nargs="+", type=int, default=[0, 16], help=sizes)
    parser.add_argument("--jobs", type=int, default=3, help="that are timed, for each figure")
    parser.add_argument("--frames", type=int, default=TEMPLATES["wan22"].frames, help="of a video")
    parser.add_argument("--no-video-file", action="store_true", help="for a machine without PyAV")
    args = parser.parse_args()
    with bench_for(args) as bench, ExitStack() as stack:
        leave = None if args.small else stack.enter_context(holder())

        def rows(machine):
            for gib in args.cards:
                if leave is not None:
                    shrink(machine, leave, gib)
                measure(bench, machine, gib)
            machine.server.stop()

        machines = [Machine(bench, name) for name in args.templates]
        starts = {machine: ThreadPoolExecutor().submit(machine.start) for machine in machines}
        for step in (lambda it: starts[it].result(), Machine.order_code, Machine.warm_up):
            machines = each(bench, machines, step)
        bench.wait_for_turn()
        each(bench, machines, rows)


if __name__ == "__main__":
    main()
