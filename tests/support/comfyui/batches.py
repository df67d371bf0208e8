"""Runs `warmstart run` as a user does, and reads what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

from .. import CHECKOUT, comfyui_path
from ..processes import wait_until
from .server import furnish
from .workflows import Workflow

NODES = Path(__file__).parents[1] / "batch_nodes"


def squares(size=8, seconds=None):
    """A workflow that needs no model: a square of one `color`, saved."""
    graph = Workflow()
    image = graph.add("EmptyImage", width=size, height=size, batch_size=1, color=0)
    if seconds is not None:
        image = graph.add("Sleep", image=image, seconds=seconds)
    graph.add("SaveImage", images=image, filename_prefix="square")
    return graph


def copies():
    """A workflow that needs no model: an `image`, saved."""
    graph = Workflow()
    graph.add("SaveImage", images=graph.add("LoadImage", image="absent.png"), filename_prefix="")
    return graph


def paint(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), f"#{color:06x}").save(path)


def files(folder, workflow, jobs):
    """Writes both, and returns the arguments that name them and an output folder."""
    (folder / "workflow.json").write_text(json.dumps(workflow), encoding="utf-8")
    lines = "".join(f"{json.dumps(job)}\n" for job in jobs)
    (folder / "jobs.jsonl").write_text(lines, encoding="utf-8")
    return [folder / "workflow.json", "--jobs", folder / "jobs.jsonl", "--output", folder / "out"]


def to_start(base, models, *flags):
    """The last arguments, which have ComfyUI started with this checkout in a base folder."""
    return ["--comfyui", comfyui_path(), "--", *flags, *furnish(base, models, packs=[NODES])]


def command(*arguments, env=None, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("WARMSTART_", "RAY_"))}
    return subprocess.Popen(
        [sys.executable, CHECKOUT, "run", "--json", *map(str, arguments)],
        env=inherited | (env or {}), stdout=subprocess.PIPE, **settings,
    )  # fmt: skip


def summary(process, status=0):
    printed, _ = process.communicate(timeout=900)
    assert process.returncode == status, printed
    return json.loads(printed)


def held_at(step, count, folder, process):
    """Waits until that many ComfyUIs have come to a step of the Hold node. Returns their ids."""

    def found():
        assert process.poll() is None, process.stdout.read()
        return [int(path.name.partition("-")[2]) for path in folder.glob(f"{step}-*")]

    wait_until(lambda: len(found()) >= count)
    return found()


def colors(folder):
    """Of each finished job's first picture."""

    def color(record):
        with Image.open(folder / record["files"][0]["name"]) as image:
            return int.from_bytes(bytes(image.getpixel((0, 0))), "big")

    return [color(record) for record in results(folder) if record["status"] == "done"]


def results(folder):
    """The whole lines of the results file, if there is one yet."""
    path = folder / "results.jsonl"
    return (
        [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    )
