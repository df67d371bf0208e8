"""Draws docs/steps.svg from what the `steps` benchmark wrote."""

import json

from matplotlib import rcParams
from matplotlib.figure import Figure

from support import CHECKOUT

RESULTS = ("steps.json", "steps-h200.json")  # a model is drawn from the last that has it
TITLES = {
    "sd15": "SD1.5 512², CFG", "sdxl": "SDXL 1024², CFG", "flux_dev": "Flux-dev 1024²",
    "wan21": "Wan 1.3B 480\N{MULTIPLICATION SIGN}832, 33 frames, CFG", "qwen": "Qwen-Image 1024²",
}  # fmt: skip
LABELS = {
    "eager": "ComfyUI", "stock": "TorchCompileModel", "blocks": "torch.compile by block",
    "cuda-graphs": "torch.compile, CUDA graphs",
    "max-autotune": "max-autotune, CUDA graphs", "warmstart": "Warmstart",
    "fp8": "Warmstart, fp8",
}  # fmt: skip


def draw(results):
    rows = {
        f"{title}, on an {results[model]['machine']['gpu'].removeprefix('NVIDIA ')}": {
            label: results[model][n]["step_ms"]
            for n, label in LABELS.items()
            if "step_ms" in results[model].get(n, ())
        }
        for model, title in TITLES.items()
        if model in results
    }
    heights = [len(times) + 1 for times in rows.values()]
    figure = Figure(figsize=(7.5, 0.25 * sum(heights) + 0.5), layout="constrained")
    plots = figure.subplots(len(rows), height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, times) in zip(plots, rows.items(), strict=True):
        colours = ["#d9541e" if label.startswith("Warmstart") else "#a9b1ba" for label in times]
        plot.bar_label(plot.barh(list(times), list(times.values()), color=colours), fmt=" %.1f")
        plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        plot.set(xticks=[], xlim=(0, 1.12 * max(times.values())), frame_on=False)
        plot.tick_params(length=0)
        plot.invert_yaxis()
    figure.supxlabel("Milliseconds a step", fontsize=10)
    return figure


if __name__ == "__main__":
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "warmstart", "font.size": 9})
    docs = CHECKOUT / "docs"
    runs = (json.loads((docs / name).read_bytes()) for name in RESULTS)
    figure = draw({model: rows for run in runs for model, rows in run.items()})
    figure.savefig(docs / "steps.svg", metadata={"Date": None, "Creator": None})
