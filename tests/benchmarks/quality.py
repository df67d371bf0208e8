"""What Approximate Model's forecasts do to the pictures of trained models, beside other ways.

    python dev.py benchmark quality [--cases fashion cifar] [--plot FILE.svg]

It runs on a CPU, in about half an hour. It trains a small flow-matching transformer on
Fashion-MNIST (Debian's `dataset-fashion-mnist`), and downloads google/ddpm-cifar10-32. All ways go
through ComfyUI's sampler. A figure is the mean of the pictures' PSNR against the exact run.

Work is the share of steps in which the whole model runs. What the other ways still compute in
their other steps is not counted, and each gets the best of many settings on these very seeds.
Warmstart's constants were chosen on seeds 0 to 2.
"""

# ruff: noqa: E402
import argparse
import copy
import itertools
import json
import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import support

support.load_plugin()
support.import_comfyui()

import diffusers
from comfy_extras.nodes_easycache import EasyCacheNode
from diffusers import hooks

from plugin.nodes.approximate_model import ApproximateModel
from support import fashion
from support.comfyui.own_models import as_model, sample
from warmstart.approximate.levels import LEVELS

SEED, OURS = 1000, "Warmstart"


class Case(NamedTuple):
    title: str
    model: str
    pictures: int
    settings: dict


CASES = {
    "fashion": Case(
        "Fashion-MNIST, euler, 28 steps, CFG 3", "fashion", 20, dict(steps=28, cfg=3.0)
    ),
    "cifar": Case("CIFAR-10, euler, 30 steps", "cifar", 8, dict(steps=30)),
    "fashion_ancestral": Case(
        "Fashion-MNIST, euler_ancestral, 20 steps", "fashion", 20,
        dict(steps=20, sampler="euler_ancestral"),
    ),
    "cifar_multistep": Case(
        "CIFAR-10, dpmpp_2m, 20 steps", "cifar", 8, dict(steps=20, sampler="dpmpp_2m")
    ),
}  # fmt: skip


class Cifar(nn.Module):
    def __init__(self):
        super().__init__()
        name = "google/ddpm-cifar10-32"
        self.unet = diffusers.UNet2DModel.from_pretrained(name, torch_dtype=torch.bfloat16)
        self.unet.to(memory_format=torch.channels_last)

    def forward(self, x, timestep, _):
        return self.unet(x.bfloat16(), timestep).sample.float()


def trained_fashion(args):
    if not args.weights.exists():
        torch.save(fashion.trained(args.data).state_dict(), args.weights)
    model = fashion.Fashion()
    model.load_state_dict(torch.load(args.weights))
    return model.eval()


class Trial:
    def __init__(self, case, denoiser):
        self.case, self._denoiser, self.is_transformer = case, denoiser, case.model == "fashion"
        self._exact, self.steps = self._sample()
        assert self.steps == case.settings["steps"], "a cache would mix up the CFG branches"

    def _sample(self, node=None, cache=None, **settings):
        """The pictures, and how often the model's last block ran."""
        denoiser, count, calls = copy.deepcopy(self._denoiser), self.case.pictures, []
        if self.is_transformer:
            inner = denoiser.transformer
            last = inner.single_transformer_blocks[-1].attn.to_q
            model, shape = as_model(denoiser, 1, flow=True, shift=3.0), (1, 28, 28)
        else:
            last, shape = denoiser.unet.conv_out, (3, 32, 32)
            inner = nn.ModuleDict({"whole": denoiser})  # TaylorSeer hooks a module's parts
            betas = dict(beta_schedule="sqrt_linear", linear_start=1e-4, linear_end=0.02)
            model = as_model(denoiser, 3, flow=False, **betas)
        last.register_forward_hook(lambda *_: calls.append(None))
        if cache is not None:
            cache(inner)
        prompt = fashion.prompts(torch.arange(count) % fashion.CLASSES)
        model = model if node is None else node(model)[0]
        with diffusers.CacheMixin.cache_context(inner, "both branches"):
            pictures = sample(
                model, torch.zeros(count, *shape), prompt, prompt * 0, seed=SEED,
                **self.case.settings | settings,
            )  # fmt: skip
        return pictures.clamp(-1, 1), len(calls)

    def point(self, setting, **how):
        pictures, calls = self._sample(**how)
        errors = (pictures - self._exact).square().flatten(1).mean(1).clamp(min=1e-10)
        each = 10 * torch.log10(4 / errors)
        figures = {"psnr": round(each.mean().item(), 2), "worst": round(each.min().item(), 2)}
        return {"setting": setting, "computed": calls, **figures}


def taylorseer_settings(steps, most):
    """For each interval, the longest warm-up within the work, with and without the last step."""
    for interval, end in itertools.product((2, 3, 4, 5), (None, steps - 1)):

        def computed(start, interval=interval, end=end):
            due = (n < start or (n - start - 1) % interval == 0 or n == end for n in range(steps))
            return sum(due)

        if fitting := [start for start in range(1, steps) if computed(start) <= most]:
            yield dict(
                cache_interval=interval, disable_cache_before_step=max(fitting),
                disable_cache_after_step=end,
            )  # fmt: skip


def taylorseer(trial, counts):
    # Its lite mode forecasts the model's output, which for the UNet we have to name.
    modes = (
        [dict(use_lite_mode=True), {}]
        if trial.is_transformer
        else [dict(cache_identifiers=["whole"])]
    )

    def point(settings):
        config = hooks.TaylorSeerCacheConfig(**settings, taylor_factors_dtype=torch.float32)
        found = trial.point(settings, cache=partial(hooks.apply_taylorseer_cache, config=config))
        return settings, found

    for count in counts:
        tried = [point(it | modes[0]) for it in taylorseer_settings(trial.steps, count)]
        yield from (found for _, found in tried)
        best = max(tried, key=lambda it: it[1]["psnr"])[0]
        yield point(best | dict(max_order=2))[1]
        if trial.is_transformer:
            yield from (point(best | dict(use_lite_mode=False, max_order=n))[1] for n in (1, 2))


def by_threshold(point, counts, low, high):
    """Bisects until it has a point at or on each side of each count."""
    points = {}
    for count in counts:
        for _ in range(6):
            under = max([low, *(t for t, it in points.items() if it["computed"] > count)])
            over = min([high, *(t for t, it in points.items() if it["computed"] <= count)])
            if any(it["computed"] == count for it in points.values()):
                break
            threshold = round((under * over) ** 0.5, 4)
            points[threshold] = points.get(threshold) or point(threshold)
    return points.values()


def easycache(trial, counts):
    def point(start, threshold):
        settings = dict(reuse_threshold=threshold, start_percent=start, end_percent=0.95)
        return trial.point(settings, node=partial(EasyCacheNode.execute, **settings, verbose=False))

    for start in (0.15, 0.05):  # its default, and one that leaves room for `strong`
        yield from by_threshold(partial(point, start), counts, 0.005, 8)


def first_block_cache(trial, counts):
    def point(threshold):
        config = hooks.FirstBlockCacheConfig(threshold)
        cache = partial(hooks.apply_first_block_cache, config=config)
        return trial.point({"threshold": threshold}, cache=cache)

    return by_threshold(point, counts, 0.005, 4) if trial.is_transformer else ()


def fewer_steps(trial, counts):
    return [trial.point({"steps": count}, steps=count) for count in counts]


OTHERS = {
    "fewer steps": fewer_steps, "EasyCache": easycache, "TaylorSeer": taylorseer,
    "FirstBlockCache": first_block_cache,
}  # fmt: skip


def at_equal_work(points, count):
    """The best point with no more work, or the best line between points on both sides of it."""
    within = [it for it in points if it["computed"] <= count]
    values = [it["psnr"] for it in within]
    for low, high in itertools.product(
        within, [it for it in points if it["computed"] == count + 1]
    ):
        share = (count - low["computed"]) / (high["computed"] - low["computed"])
        values.append(low["psnr"] + share * (high["psnr"] - low["psnr"]))
    return round(max(values), 2) if values else None


def measure(trial):
    ours = [trial.point(it, node=partial(ApproximateModel.execute, level=it)) for it in LEVELS]
    counts = [it["computed"] for it in ours]
    points = {OURS: ours} | {name: list(way(trial, counts)) for name, way in OTHERS.items()}
    levels = {
        level: {"computed": count}
        | {name: at_equal_work(found, count) for name, found in points.items() if found}
        for level, count in zip(LEVELS, counts, strict=True)
    }
    case = {"title": trial.case.title, "steps": trial.steps, "pictures": trial.case.pictures}
    return case | {"levels": levels, "points": points}


def plot(results, path):
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    rows = (len(results) + 1) // 2
    figure, grid = pyplot.subplots(rows, 2, figsize=(8, 3 * rows), layout="constrained")
    for axes, case in zip(grid.flat, results.values(), strict=False):
        for number, name in enumerate([OURS, *OTHERS]):
            levels = [it for it in case["levels"].values() if it.get(name)]
            work = [it["computed"] / case["steps"] for it in levels]
            style = dict(color=f"C{number}", marker="osD^v"[number], linewidth=1 + (name == OURS))
            axes.plot(work, [it[name] for it in levels], label=name, **style)
        axes.set(title=case["title"], xlabel="share of steps computed", ylabel="PSNR, dB")
        axes.grid(alpha=0.3)
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--data", type=Path, default=fashion.DATA, help="Fashion-MNIST's folder")
    parser.add_argument("--weights", type=Path, default=Path(".dev/fashion.pt"), help="to keep")
    parser.add_argument("--out", type=Path, default=Path(".dev/quality.json"))
    parser.add_argument("--plot", type=Path, help="of all cases in --out; it needs matplotlib")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for path in args.out, args.weights:
        path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.out.read_bytes()) if args.out.exists() else {}
    machine = {"gpu": "CPU", "torch": torch.__version__, "ComfyUI": support.comfyui_version()}
    results["machine"] = machine | {"diffusers": diffusers.__version__}
    for name in args.cases:
        denoiser = trained_fashion(args) if CASES[name].model == "fashion" else Cifar()
        results[name] = measure(Trial(CASES[name], denoiser))
        print(name, *results[name]["levels"].items(), sep="\n  ", flush=True)
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    if args.plot:
        plot({name: results[name] for name in CASES if name in results}, args.plot)


if __name__ == "__main__":
    main()
