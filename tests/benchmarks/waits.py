"""The jobs in which Warmstart has something to prepare, each beside the same in stock ComfyUI.

    python dev.py benchmark waits [--parts empty restart] [--model sdxl]

It needs one NVIDIA GPU with 48 GB. `--small` tries it out on a CPU.
docs/benchmarks.md has the method.
"""

import subprocess
import sys
import time
from contextlib import nullcontext
from typing import NamedTuple

from support import CHECKOUT, card
from support.comfyui import vaes
from support.comfyui.sides import OURS, SIDES, STOCK, bench_for, parser_for
from support.comfyui.workflows import COMPILE, error, text_to_image
from support.seeded.models import write_at_once

PARTS = {
    "empty": "jobs back to back from an empty store, until they are compiled",
    "changes": "after `empty`: the first jobs at new sizes, batches and CFG",
    "restart": "after `empty`: a new server, whose first job comes the moment that it answers",
    "bundle": "after `empty`: the same on a new machine, which has imported the store",
    "vae": "VAE Speedup's first use, from an empty store",
    "full_card": "as `empty`, on a card that the model fills",
}
#: Each runs twice, since what the first job puts off could hold up the second.
CHANGES = {
    "size_20_steps": {"width": 1152, "height": 896},
    "size_4_steps": {"width": 896, "height": 1152, "steps": 4},
    "other_size_4_steps": {"width": 1216, "height": 832, "steps": 4},
    "batch_of_two": {"batch": 2, "steps": 4},
    "other_cfg": {"steps": 4},
}
FAST_JOBS = 3  # in a row, after which nothing is taken to be left


class Model(NamedTuple):
    name: str
    full_gib: float  # a card on which it leaves nothing to spare
    other_cfg: float  # with which it is called on a batch of one instead of two, or the reverse
    vae: tuple[str, int] = ("sd_vae", 4)  # and its channels
    shrink: int = 1  # divides each side, and the steps


MODELS = {"sdxl": Model("sdxl", 6, 1.0), "flux_dev": Model("flux_dev", 16, 2.0)}
SMALL = Model("small_sd15", 0, 1.0, shrink=16)


class Waits:
    def __init__(self, bench):
        self._bench, self._parts = bench, set(bench.args.parts)
        self._model = SMALL if bench.args.small else MODELS[bench.args.model]
        if self._parts & {"changes", "restart", "bundle"}:
            self._parts.add("empty")
        self._latents, self._sides = {}, {}

    def run(self):
        bench, model = self._bench, self._model
        for part in self._parts & {"empty", "vae", "full_card"}:
            self._sides |= {(part, name): bench.start(name, part) for name in SIDES}
        write_at_once(bench.args.folder, [model.name, model.vae[0]])
        for side in self._sides.values():
            side.server.__enter__()
        bench.save(model=model.name)
        bench.wait_for_turn()
        for name in SIDES:
            self._on_a_large_card(name)
        if "full_card" in self._parts:
            self._full_card()

    def _on_a_large_card(self, name):
        bench = self._bench
        if "empty" in self._parts:
            side = self._sides["empty", name]
            with side.server:
                self._until_fast("empty", side, self._job, stock_jobs=3)
                if "changes" in self._parts:
                    self._changes(side)
        if "restart" in self._parts:
            self._first_jobs("restart", bench.start(name, "empty"))
        if "bundle" in self._parts:
            if name == OURS:
                self._move_store("empty", "bundle")
            self._first_jobs("bundle", bench.start(name, "bundle"))
        if "vae" in self._parts:
            self._vae(self._sides["vae", name])

    def _changes(self, side):
        for row, settings in CHANGES.items():
            cfg = self._model.other_cfg if row == "other_cfg" else None
            self._note(row, side, [self._job(side, cfg=cfg, **settings) for _ in range(2)])

    def _first_jobs(self, row, side):
        with side.server:
            self._note(row, side, [self._job(side) for _ in range(2)])

    def _move_store(self, source, target):
        work = self._bench.work
        for machine, action in ((source, ["export"]), (target, ["import", "--trust"])):
            store = self._bench.folder_of(OURS, machine) / "store"
            command = [sys.executable, CHECKOUT, "cache", *action, work / "b.zip", "--store", store]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def _vae(self, side):
        (file, channels), width = self._model.vae, 128 // self._model.shrink

        def decode(side, batch=1, width=width, plain=False):
            shape, fast = (batch, channels, width, width), side.is_ours and not plain
            return vaes.job(file, "VAEDecode", shape, fast=fast, measure=True, save=False)

        with side.server:
            side.run(decode(side, width=8, plain=True))  # as a sampler would, it starts CUDA up
            self._until_fast("vae", side, decode, stock_jobs=4)
            self._note("vae_batch_of_two", side, [decode(side, batch=2) for _ in range(3)])

    def _full_card(self):
        """The card is filled anew for each side, since a server keeps some VRAM after its jobs."""
        size = self._model.full_gib
        self._bench.save("rows", "full_card", gib=size)
        for name in SIDES:
            side = self._sides["full_card", name]
            with card.all_held_but(size * card.GIB) if size else nullcontext(), side.server:
                self._until_fast("full_card", side, self._job, stock_jobs=3)

    def _job(self, side, width=1024, height=1024, steps=20, **settings):
        shrink = self._model.shrink
        return text_to_image(
            self._model.name, [COMPILE] * side.is_ours, width=width // shrink,
            height=height // shrink, steps=max(steps // shrink, 2), **settings,
        )  # fmt: skip

    def _until_fast(self, row, side, job, stock_jobs):
        """The queue is never empty, so whatever Warmstart prepares has to go on beside jobs."""
        if not side.is_ours:
            self._note(row, side, [job(side) for _ in range(stock_jobs)])
            return
        jobs, deadline = [], time.monotonic() + self._bench.args.limit
        for finished in side.back_to_back(iter(lambda: job(side), None)):
            jobs.append(finished)
            self._save(row, side, jobs)
            if sum(it.is_fast for it in jobs[-FAST_JOBS:]) == FAST_JOBS:
                last_slow = max((it.ended for it in jobs if not it.is_fast), default=0)
                self._bench.save("rows", row, fast_after=round(last_slow, 1))
                break
            if time.monotonic() > deadline:
                break
        side.drain()
        self._say(row, side, jobs)

    def _note(self, row, side, workflows):
        jobs = list(side.back_to_back(workflows))
        self._save(row, side, jobs)
        self._say(row, side, jobs)

    def _save(self, row, side, jobs):
        bench, last = self._bench, jobs[-1]
        bench.save("rows", row, **{side.name: [job.figures() for job in jobs]})
        if side.is_ours:
            bench.save("rows", row, messages=last.status["messages"])
        if last.files:
            self._latents[row, side.name] = last.latent
        if all((row, name) in self._latents for name in SIDES):
            difference = error(self._latents[row, OURS], self._latents[row, STOCK])
            bench.save("rows", row, difference=round(difference, 4))

    def _say(self, row, side, jobs):
        times = " ".join(f"{job.running:.2f}{'*' * job.is_fast}" for job in jobs)
        self._bench.say(f"{row}, {side.name}: {times}")


def main():
    parser = parser_for(__doc__, "waits")
    described = "; ".join(f"{name}: {text}" for name, text in PARTS.items())
    usual = [part for part in PARTS if part != "bundle"]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=usual, help=described)
    parser.add_argument("--model", choices=MODELS, default="sdxl")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each compile")
    with bench_for(parser.parse_args()) as bench:
        Waits(bench).run()


if __name__ == "__main__":
    main()
