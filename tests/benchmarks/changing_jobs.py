"""SD1.5 jobs that change as a person changes them, from an empty store, beside stock ComfyUI.

    python dev.py benchmark changing_jobs [--jobs 160] [--sides stock warmstart]

It needs one NVIDIA GPU with 16 GB. `--small` tries it out on a CPU. A run of one side keeps the
other's results in `--out`. docs/benchmarks.md has the method.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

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
    both = {number: job for number, job in jobs.items() if all(side in job for side in SIDES)}
    if not both:
        return {}
    totals = {side: round(sum(job[side]["seconds"] for job in both.values()), 2) for side in SIDES}
    differences = [job["difference"] for job in both.values() if "difference" in job]

    def slower(time):
        return [n for n, job in both.items() if job[OURS][time] > SLOWER * job[STOCK][time]]

    return {
        "jobs": len(both),
        **totals,
        "ratio": round(totals[STOCK] / totals[OURS], 2),
        "slower": slower("running"),
        "slower_with_pauses": slower("seconds"),
        # `max` would pass over a NaN.
        "largest_difference": max(differences, key=lambda it: (it != it, it), default=None),
    }


class ChangingJobs:
    def __init__(self, bench):
        self._bench, self._scale = bench, SMALL if bench.args.small else FULL
        self._jobs = list(random_jobs(bench.args.seed, bench.args.jobs))

    def run(self):
        bench, scale, names = self._bench, self._scale, self._bench.args.sides
        bench.results |= {"seed": bench.args.seed, "compiles": [], "jobs": {}}
        for name in SIDES:
            if name not in names and bench.args.out.exists():
                self._keep(name, json.loads(bench.args.out.read_bytes()))
            else:
                shutil.rmtree(bench.args.latents / name, ignore_errors=True)
        sides = [bench.start(name) for name in names]
        write_at_once(bench.args.folder, [scale.model, *scale.loras.values()])
        for side in sides:
            side.server.__enter__()
        bench.wait_for_turn()
        for side in sides:
            with side.server:
                self._run_side(side)
        for number in bench.results["summary"].get("slower", ()):
            bench.say(f"job {number}: {bench.results['jobs'][number]}")
        bench.say(bench.results["summary"])

    def _keep(self, name, earlier):
        results = self._bench.results
        earlier["machine"].pop("note", None)
        if any(earlier.get(key) != results[key] for key in ("machine", "seed")):
            sys.exit(f"{self._bench.args.out} is from another machine or seed. Use another --out.")
        for number, job in earlier["jobs"].items():
            if name in job:
                results["jobs"][number] = {key: job[key] for key in ("changed", name)}
                results["machine"]["note"] = "Each side was measured in a run of its own."
        if name == OURS:
            results |= {key: earlier.get(key, []) for key in ("compiles", "messages")}

    def _run_side(self, side):
        workflows = (
            workflow(job, seed, self._scale, side.is_ours)
            for seed, (job, _) in enumerate(self._jobs)
        )
        for number, finished in enumerate(side.back_to_back(workflows), 1):
            if side.is_ours:
                self._note_compiles(number, finished)
            self._save_job(number, side.name, finished)
            if finished.ended > self._bench.args.limit:
                break
        self._bench.say(f"{side.name}: {number} jobs in {finished.ended:.1f} s")

    def _save_job(self, number, name, finished):
        bench = self._bench
        job = bench.results["jobs"].setdefault(str(number), {})
        job |= {"changed": self._jobs[number - 1][1], name: finished.figures()}
        files = {side: bench.args.latents / side / f"{number}.latent" for side in SIDES}
        files[name].parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(finished.files[0], files[name])
        if all(side in job and files[side].exists() for side in SIDES):
            ours, stock = (load_file(files[side])["latent_tensor"] for side in (OURS, STOCK))
            job["difference"] = round(error(ours, stock), 4)
        bench.save(summary=summary(bench.results["jobs"]))

    def _note_compiles(self, number, finished):
        """A compile counts as ready at the end of the job in which it ended."""
        results = self._bench.results
        results["messages"] = finished.status["messages"]
        results["compiles"] += [
            {name: it[name] for name in ("region", "cause", "seconds")}
            | {"ready_in_job": number, "ready_at": round(finished.ended, 1)}
            for it in finished.status["compiles"][len(results["compiles"]) :]
        ]


def main():
    parser = parser_for(__doc__, "changing_jobs")
    parser.add_argument("--jobs", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=900, help="seconds for each side")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--latents", type=Path, default=Path(".dev/changing_jobs"), help="folder")
    with bench_for(parser.parse_args()) as bench:
        ChangingJobs(bench).run()


if __name__ == "__main__":
    main()
