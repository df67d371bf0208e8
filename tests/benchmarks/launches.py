"""Steps whose time is mostly Python's: without CUDA graphs, with patches, and of small jobs.

    python dev.py benchmark launches [--rows sdxl_no_graphs sdxl_ip_adapter]

It needs one NVIDIA GPU with 48 GB, and for IPAdapter the pack ComfyUI_IPAdapter_plus in
COMFYUI_PACKS. `--small` tries it out on a CPU. docs/benchmarks.md has the method.
"""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import PACK_FOLDER
from support.comfyui.scenarios import PATCHES
from support.comfyui.server import JobFailed
from support.comfyui.sides import OURS, SIDES, STOCK, bench_for, parser_for
from support.comfyui.workflows import COMPILE, error, text_to_image
from support.seeded import ip_adapter
from support.seeded.models import write_at_once

PACK = PACK_FOLDER / "ComfyUI_IPAdapter_plus"
COMPARED, UNTIL_A_GRAPH, TIMED, PROFILED = 4, 24, 10, 4  # steps
#: A stand-in for each that a CPU can run, and the job's settings.
MODELS = {
    "sdxl": ("small_sdxl", {"width": 1024, "height": 1024}),
    "sd15": ("small_wide", {"width": 512, "height": 512}),
    "z_image": ("tiny_z_image", {"width": 512, "height": 512}),
    "wan21": ("tiny_wan21", {"width": 512, "height": 320, "frames": 5}),
}


class Row(NamedTuple):
    model: str
    patch: str | None = None  # in `PATCHES`
    without: str = ""  # a part of Warmstart
    ip_adapter: bool = False


ROWS = {
    "sdxl": Row("sdxl"),
    "sdxl_no_graphs": Row("sdxl", without="graphs"),
    "sdxl_attention_patch": Row("sdxl", "image_prompt"),
    "sdxl_ip_adapter": Row("sdxl", ip_adapter=True),
    "sd15_freeu": Row("sd15", "freeu"),
    "z_image": Row("z_image"),
    "wan21": Row("wan21"),
}


def _adapt_first(graph, inputs):
    """Straight after the loader, where its slow node runs only once."""
    first = next(spec["inputs"] for spec in graph.values() if "model" in spec["inputs"])
    first["model"] = ip_adapter.add(graph, first["model"])


class Model:
    """One server, on which both sides of a model's rows run."""

    def __init__(self, bench, name, rows):
        self._bench, self._rows = bench, rows
        small, self._settings = MODELS[name]
        self._file = small if bench.args.small else name
        if bench.args.small:
            self._settings = self._settings | {"width": 64, "height": 64}
        self._packs = [PACK] * any(row.ip_adapter for row in rows.values())
        self._server = bench.start(OURS, name, self._packs, WARMSTART_WHEN="before_sampling").server

    def prepare(self):
        if self._packs:
            widths = [320] * 70 if self._bench.args.small else ip_adapter.SDXL_WIDTHS
            ip_adapter.write(self._server.base, widths, 2048)
        write_at_once(self._bench.args.folder, [self._file])
        self._server.__enter__()
        self._for_each_row(lambda name, row: self._sample(row, OURS, 2))

    def measure(self):
        """The profiles come last, since the profiler leaves Python slower."""
        with self._server:
            self._for_each_row(self._time)
            self._for_each_row(self._profile)

    def _for_each_row(self, work):
        for name, row in self._rows.copy().items():
            try:
                work(name, row)
            except JobFailed as failure:  # the other rows are still worth having
                self._bench.save("rows", name, failed=str(failure)[-2000:])
                self._bench.say(f"{name}: {failure}")
                del self._rows[name]

    def _time(self, name, row):
        latents = {}
        for side in SIDES:
            latents[side] = self._sample(row, side, COMPARED)[0].latent
            if side == OURS:
                self._sample(row, side, UNTIL_A_GRAPH)
            result, timed = self._sample(row, side, TIMED)
            figures = {"wall_ms": round(statistics.median(timed["steps"][1:]), 1)}
            if side == OURS:
                figures["counted"] = {key: count for key, count in result.counted.items() if count}
                report = self._server.status()["models"][-1]
                figures |= {key: report[key] for key in ("state", "replay")}
            self._note(name, side, figures)
        self._bench.save("rows", name, difference=round(error(latents[OURS], latents[STOCK]), 4))

    def _profile(self, name, row):
        for side in SIDES:
            kernels = self._sample(row, side, PROFILED, profile=True)[1]["kernels"]
            self._note(name, side, {"gpu_ms": round(sum(kernels.values()), 1)})

    def _note(self, name, side, figures):
        self._bench.save("rows", name, side, **figures)
        self._bench.say(f"{name}, {side}: {figures}")

    def _sample(self, row, side, steps, profile=False):
        """The job's result, and what was timed inside it."""
        path, scenario = self._server.base / "times.json", PATCHES.get(row.patch)
        nodes = [scenario.node(scenario.values[0])] if scenario else []
        if side == OURS:
            nodes += [("Without", {"parts": row.without}), COMPILE]
        nodes.append(("TimeSteps", {"path": str(path), "profile": profile}))
        # Prompts of equal length share a batch.
        workflow = text_to_image(
            self._file, nodes, steps=steps, prompt="fox " * 61, negative="fog " * 61,
            edit=_adapt_first if row.ip_adapter else None, **self._settings,
        )  # fmt: skip
        return self._server.run(workflow), json.loads(path.read_bytes())


def main():
    parser = parser_for(__doc__, "launches")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args, by_model = parser.parse_args(), {}
    for name in args.rows:
        if ROWS[name].ip_adapter and not PACK.is_dir():
            parser.error(f"{name} needs {PACK}. Set COMFYUI_PACKS, or choose other --rows.")
        by_model.setdefault(ROWS[name].model, {})[name] = ROWS[name]
    with bench_for(args) as bench:
        models = [Model(bench, name, rows) for name, rows in by_model.items()]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Model.prepare, models))
        bench.wait_for_turn()
        for model in models:
            model.measure()


if __name__ == "__main__":
    main()
