"""SD1.5 jobs that change as a person changes them, from an empty store, beside stock ComfyUI.

    python dev.py benchmark changing_jobs [--jobs 160] [--side-by-side]

It needs one NVIDIA GPU with 16 GB. `--small` tries it out on a CPU. docs/benchmarks.md has the
method.
"""

import random
import threading
from typing import NamedTuple

from support.comfyui.scenarios import PATCHES
from support.comfyui.sides import OURS, SIDES, STOCK, bench_for, parser_for
from support.comfyui.workflows import COMPILE, error, lora, switch, text_to_image
from support.seeded.models import write_at_once

SLOWER = 1.15  # than stock, from which a job is listed
#: The first of each is where the jobs start. One that is listed again is that much likelier.
CHOICES = {
    "size": ((512, 512), (512, 768), (768, 512), (640, 640), (768, 768), (448, 576)),
    "batch": (1, 1, 2, 4),
    "cfg": (7.0, 4.0, 1.0),
    "words": (10, 100, 200),  # one, two and three of CLIP's chunks
    "loras": ({}, {}, {"a": 1.0}, {"a": 0.6}, {"b": 1.0}, {"a": 0.8, "b": 0.5}),
    "dtype": ("default", "default", "default", "bf16"),
    "patch": (None, None, None, "freeu", "pag", "image_prompt"),
}


class Scale(NamedTuple):
    model: str
    loras: dict[str, str]
    steps: int
    shrink: int = 1  # divides each side


FULL = Scale("sd15", {"a": "sd15_lora_a", "b": "sd15_lora_b"}, steps=8)
SMALL = Scale("small_sd15", {"a": "small_lora_linear", "b": "small_lora"}, steps=2, shrink=8)


def random_jobs(seed, count):
    """Each job's settings, and those of them that differ from the job before."""
    dice, job, changed = random.Random(seed), {k: values[0] for k, values in CHOICES.items()}, {}
    for _ in range(count):
        job = job | changed
        yield job, changed
        drawn = {name: dice.choice(CHOICES[name]) for name in dice.sample(list(CHOICES), 2)}
        changed = {name: value for name, value in drawn.items() if value != job[name]}


def workflow(job, seed, scale, ours):
    load = switch if ours else lora
    nodes = [load(scale.loras[name], strength) for name, strength in job["loras"].items()]
    if job["dtype"] != "default":
        nodes.append(("ModelComputeDtype", {"dtype": job["dtype"]}))
    if scenario := PATCHES.get(job["patch"]):
        nodes.append(scenario.node(scenario.values[0]))
    width, height = (side // scale.shrink for side in job["size"])
    return text_to_image(
        scale.model, nodes + [COMPILE] * ours, width=width, height=height, batch=job["batch"],
        cfg=job["cfg"], prompt="fox " * job["words"], steps=scale.steps, seed=seed,
    )  # fmt: skip


def summary(jobs):
    """Of the jobs that both sides have finished. Only the totals have the pauses between jobs."""
    both = {number: job for number, job in jobs.items() if "difference" in job}
    totals = {side: round(sum(job[side]["seconds"] for job in both.values()), 2) for side in SIDES}

    def slower(time):
        return [n for n, job in both.items() if job[OURS][time] > SLOWER * job[STOCK][time]]

    return {
        "jobs": len(both),
        **totals,
        "ratio": round(totals[STOCK] / totals[OURS], 2),
        "slower": slower("running"),
        "slower_with_pauses": slower("seconds"),
        "largest_difference": max(job["difference"] for job in both.values()),
    }


class ChangingJobs:
    def __init__(self, bench):
        self._bench, self._scale = bench, SMALL if bench.args.small else FULL
        self._jobs = list(random_jobs(bench.args.seed, bench.args.jobs))
        self._finished, self._lock = {side: [] for side in SIDES}, threading.Lock()

    def run(self):
        bench, scale = self._bench, self._scale
        sides = {name: bench.start(name) for name in SIDES}
        write_at_once(bench.args.folder, [scale.model, *scale.loras.values()])
        for side in sides.values():
            side.server.__enter__()
        bench.wait_for_turn()
        bench.on_both_sides(lambda name: self._run_side(sides[name]))
        self._say_slower()

    def _run_side(self, side):
        workflows = (
            workflow(job, seed, self._scale, side.is_ours)
            for seed, (job, _) in enumerate(self._jobs)
        )
        with side.server:
            for index, finished in enumerate(side.back_to_back(workflows)):
                with self._lock:
                    self._finished[side.name].append(finished)
                    if side.is_ours:
                        self._save_status(index + 1, finished)
                    self._save_job(index, side.name)
                if finished.ended > self._bench.args.limit:
                    break
        self._bench.say(f"{side.name}: {index + 1} jobs in {finished.ended:.1f} s")

    def _save_job(self, index, name):
        bench, number = self._bench, str(index + 1)
        figures = {"changed": self._jobs[index][1], name: self._finished[name][index].figures()}
        bench.save("jobs", number, **figures)
        if all(len(finished) > index for finished in self._finished.values()):
            ours, stock = (self._finished[side][index].latent for side in (OURS, STOCK))
            bench.save("jobs", number, difference=round(error(ours, stock), 4))
            bench.save("summary", **summary(bench.results["jobs"]))

    def _save_status(self, number, finished):
        """A compile counts as ready at the end of the job in which it ended."""
        known = self._bench.results.get("compiles", [])
        new = [
            {name: it[name] for name in ("region", "cause", "seconds")}
            | {"ready_in_job": number, "ready_at": round(finished.ended, 1)}
            for it in finished.status["compiles"][len(known) :]
        ]
        self._bench.save(compiles=known + new, messages=finished.status["messages"])

    def _say_slower(self):
        results = self._bench.results
        for number in results["summary"]["slower"]:
            self._bench.say(f"job {number}: {results['jobs'][number]}")
        self._bench.say(results["summary"])


def main():
    parser = parser_for(__doc__, "changing_jobs")
    parser.add_argument("--jobs", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=900, help="seconds for each side")
    parser.add_argument("--side-by-side", action="store_true", help="both at once, to save time")
    with bench_for(parser.parse_args()) as bench:
        ChangingJobs(bench).run()


if __name__ == "__main__":
    main()
