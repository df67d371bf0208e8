"""Writes the manual's tables and charts from the results in docs/benchmarks/.

    python dev.py benchmark tables

A file there is named KIND-LABEL.json, and holds what a benchmark wrote to its `--out`. Its tables
go between `<!-- KIND -->` and `<!-- end -->` on a page. No table mixes two files or two machines.
"""

import itertools
import json
import operator
import re
import statistics
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from support import CHECKOUT

RESULTS = CHECKOUT / "docs" / "benchmarks"
PAGES = (CHECKOUT / "README.md", CHECKOUT / "docs" / "benchmarks.md")
HEADLINE_LABEL = "h200"  # the README shows the `popular` and `whole_jobs` files with this label
TIMES = "\N{MULTIPLICATION SIGN}"
MODELS = {
    "sd15": "SD1.5", "sdxl": "SDXL", "flux": "Flux", "flux_dev": "Flux", "wan21": "Wan 1.3B",
    "qwen": "Qwen-Image", "z_image": "Z-Image", "kontext": "Kontext",
    "sd35_medium": "SD3.5 Medium", "sd35_large": "SD3.5 Large",
}  # fmt: skip
FORMATS = {
    "bf16": "16-bit", "fp8": "fp8", "scaled": "scaled fp8", "convrot": "int8 ConvRot",
    "gguf_q8": "GGUF Q8_0", "gguf_q4k": "GGUF Q4_K",
}  # fmt: skip
PEERS = {
    "stock": "TorchCompileModel", "blocks": "by block", "cuda-graphs": "whole model",
    "max-autotune": "max-autotune",
}  # fmt: skip
WAITS = {
    "empty": "an empty store", "restart": "after a restart", "bundle": "an imported bundle",
    "size_20_steps": "a new size", "size_4_steps": "a new size, 4 steps",
    "other_size_4_steps": "another, 4 steps", "batch_of_two": "a batch of two, 4 steps",
    "other_cfg": "CFG on or off, 4 steps", "vae": "VAE Speedup's first use",
    "vae_batch_of_two": "its first batch of two", "full_card": "an empty store, a full card",
}  # fmt: skip
LAUNCHES = {
    "sdxl": "SDXL", "sdxl_no_graphs": "without CUDA graphs",
    "sdxl_attention_patch": "with a patch on every block", "sdxl_ip_adapter": "with IPAdapter",
    "sd15_freeu": "SD1.5 with FreeU", "z_image": "Z-Image, 512²", "wan21": "Wan 1.3B, 5 frames",
}  # fmt: skip
SMALL_CARDS = {
    "scaled-lora": "Flux, scaled fp8, a LoRA", "convrot": "Flux, int8 ConvRot",
    "bf16": "Flux, 16-bit", "fp8-lora": "Flux, plain fp8, a LoRA",
    "gguf-lora": "Flux, GGUF Q8_0, a LoRA",
    "legacy-lora": "Flux, scaled fp8, a LoRA, no dynamic VRAM",
    "wan": "Wan 14B, two experts, scaled fp8, a LoRA",
}  # fmt: skip
TEMPLATES = {"z_image": "Z-Image Turbo", "qwen_edit": "Qwen-Image Edit", "wan22": "Wan 2.2 14B"}
JOB_PARTS = {
    "prompt": "prompt", "picture": "start picture", "loading": "loading",
    "first_steps": "first steps", "later_steps": "later steps", "decode": "decode", "save": "save",
    "between": "the rest",
}  # fmt: skip
SIDES = {"stock": "ComfyUI", "warmstart": "Warmstart"}
PIPELINE_SIDES = {
    "eager": "diffusers", "compile_repeated_blocks": "by block", "warmstart": "Warmstart",
}  # fmt: skip
SLOWER_SHOWN = 6
#: The counters that explain a slow job.
WORK = ("eager_calls", "traces", "cache_loads", "captures", "switches")
CONTENDERS = {"eager": "ComfyUI", **PEERS, "warmstart": "Warmstart"}


class Run(NamedTuple):
    name: str
    machine: dict
    results: dict

    def caption(self):
        gpu = self.machine["gpu"].removeprefix("NVIDIA ")
        versions = [
            f"{name} {self.machine[name].partition('+')[0]}"
            for name in ("torch", "ComfyUI", "Warmstart")
            if name in self.machine
        ]
        return f"{', '.join([gpu, *versions])}. {self.machine.get('note', '')}".strip()


def runs(pattern):
    for path in sorted(RESULTS.glob(f"{pattern}.json")):
        results = json.loads(path.read_bytes())
        if "machine" in results:
            yield Run(path.stem, results.pop("machine"), results)
            continue
        # `steps` adds to its file, so each model names its own machine.
        by_machine = {}
        for model, rows in results.items():
            machine = rows.pop("machine")
            name = f"{path.stem}-{len(by_machine) + 1}" if by_machine else path.stem
            run = by_machine.setdefault(json.dumps(machine), Run(name, machine, {}))
            run.results[model] = rows
        yield from by_machine.values()


def table(rows):
    """Each row maps headings to cells. None was not measured, and an empty column is left out."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    shown = [heading for heading in headings if any(row.get(heading) for row in rows)]
    lines = [shown, *([row.get(heading) or "" for heading in shown] for row in rows)]
    header, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([header, "|---" * len(shown) + "|", *body])


def number(value, form=".1f"):
    return None if value is None else format(value, form)


def milliseconds(value):
    return value and number(value, ".1f" if value < 100 else ".0f")


def gain(before, after, form=".1f"):
    return before and after and f"{before / after:{form}}{TIMES}"


def change(before, after, field, form):
    if field in before and field in after:
        return f"{before[field]:{form}} → {after[field]:{form}}"
    return None


def wall_ms(figures):
    return figures.get("wall_ms") or figures.get("step_ms")


def step_time(figures):
    wall, gpu = milliseconds(wall_ms(figures)), milliseconds(figures.get("gpu_ms"))
    return " ".join(filter(None, (wall, gpu and f"({gpu})")))


def steps(run):
    for model, rows in run.results.items():
        ours = rows.get("warmstart", {})
        yield {
            "ms a step": MODELS.get(model, model),
            **{title: step_time(rows.get(name, {})) for name, title in CONTENDERS.items()},
            "difference": number(ours.get("from_eager"), ".1%"),
        }


def parts(run):
    for model, rows in run.results.items():
        if left_out := [name for name in rows if name.startswith("without ")]:
            yield {
                "ms a step": MODELS.get(model, model),
                "default": step_time(rows["warmstart"]),
                "in fp8": step_time(rows.get("fp8", {})),
                "its difference": number(rows.get("fp8", {}).get("from_eager"), ".1%"),
                **{f"`{name.split()[1]}`": step_time(rows[name]) for name in left_out},
            }


def formats(run):
    for stored, rows in run.results.items():
        for suffix, title in (("", FORMATS.get(stored, stored)), (", a LoRA", "with a LoRA")):
            stock, ours = (rows.get(name + suffix, {}) for name in ("stock", "warmstart"))
            if wall_ms(ours):
                peers = {t: step_time(rows.get(f"peer: {n}{suffix}", {})) for n, t in PEERS.items()}
                yield {
                    "ms a step (GPU time)": title,
                    "ComfyUI": step_time(stock),
                    **peers,
                    "Warmstart": step_time(ours),
                    "peak MiB": change(stock, ours, "peak_mib", "d"),
                    "LoRA change, s": change(stock, ours, "switch_s", ".2f"),
                    "difference": number(ours.get("from_stock"), ".1%"),
                }


def _popular(run):
    for rows in run.results.values():
        if "job" in rows:
            yield rows, *(rows.get(name, {}) for name in ("stock", "by block", "warmstart"))


def popular(run):
    for rows, stock, peer, ours in _popular(run):
        floor = _floor_ms(rows.get("tera_operations", {}), run.machine["tera_operations_a_second"])
        yield {
            "ms a step (GPU time)": rows["job"]["title"],
            "ComfyUI": step_time(stock),
            PEERS["blocks"]: step_time(peer) or ("fails" if "peer side" in rows else None),
            "Warmstart": step_time(ours),
            "gain": gain(wall_ms(stock), wall_ms(ours), ".2f"),
            "in GPU time": gain(stock.get("gpu_ms"), ours.get("gpu_ms"), ".2f"),
            "floor": milliseconds(floor),
            "over the floor": gain(ours.get("gpu_ms"), floor, ".2f"),
            "difference": number(ours.get("from_stock"), ".1%"),
        }


def _floor_ms(operations, rates):
    """All at the rate of the card's largest products. Attention multiplies in 16 bits."""
    rates = rates | {"attention": rates["16_bit"]}
    return sum(1000 * count / rates[kind] for kind, count in operations.items())


def popular_jobs(run):
    for rows, stock, _, ours in _popular(run):
        job, videos = rows["job"], [side.get("long_video", {}) for side in (stock, ours)]
        size = TIMES.join(str(job[name]) for name in ("width", "height", "frames") if name in job)
        extras = ["CFG"] * (job["cfg"] > 1) + ["a LoRA"] * job["lora"]
        yield {
            "what ran": job["title"],
            "job": ", ".join([FORMATS[job["stored"] or "bf16"], size, *extras]),
            "blocks timed": f"{' and '.join(map(str, job['timed']))} of {job['blocks']}",
            "tensors, MiB": change(stock, ours, "tensors_mib", "d"),
            "long video, frames": number(videos[1].get("frames"), "d"),
            "its peak MiB": change(*videos, "peak_mib", "d"),
        }


def changing_jobs(run):
    summary, ready = run.results["summary"], [it["ready_at"] for it in run.results["compiles"]]
    yield {
        "seconds": f"{summary['jobs']} jobs",
        **{title: number(summary[side]) for side, title in SIDES.items()},
        "gain": gain(summary["stock"], summary["warmstart"]),
        "jobs over 15% slower": str(len(summary["slower"])),
        "compiles": str(len(ready)),
        "first and last ready after": ready and f"{ready[0]:.0f}, {ready[-1]:.0f}",
        "largest difference": number(summary["largest_difference"], ".1%"),
    }


def slower_jobs(run):
    """Those that lost the most time. The file has them all."""
    jobs = {name: run.results["jobs"][name] for name in run.results["summary"]["slower"]}
    lost = {name: it["warmstart"]["running"] - it["stock"]["running"] for name, it in jobs.items()}
    for name in sorted(jobs, key=lost.get, reverse=True)[:SLOWER_SHOWN]:
        job = jobs[name]
        counted = job["warmstart"].get("counted", {})
        yield {
            "slower jobs, worst first": name,
            "what changed": ", ".join(job["changed"]) or "nothing",
            **{title: number(job[side]["running"], ".2f") for side, title in SIDES.items()},
            "counters": ", ".join(f"`{key}` {counted[key]}" for key in WORK if key in counted),
        }


def waits(run):
    model, rows = run.results["model"], run.results["rows"]
    for name, *jobs in _on_both_sides(rows, WAITS):
        stock, ours = ([job["running"] for job in side] for side in jobs)
        # Where ours ran more jobs, stock's would have stayed at their usual time.
        usual = itertools.chain(stock, itertools.repeat(statistics.median(stock[1:])))
        yield {
            f"seconds a job, {MODELS.get(model, model)}": WAITS[name],
            "ComfyUI": ", ".join(number(seconds, ".2f") for seconds in stock[:3]),
            "Warmstart": ", ".join(number(seconds, ".2f") for seconds in ours[:3]),
            "most added to a job": number(max(map(operator.sub, ours, usual)), "+.2f"),
            "at full speed after": number(rows[name].get("fast_after"), ".0f"),
            "from then on": number(ours[-1] if "fast_after" in rows[name] else None, ".2f"),
        }


def launches(run):
    rows = run.results["rows"]
    for name, stock, ours in _on_both_sides(rows, LAUNCHES):
        yield {
            "ms a step (GPU time)": LAUNCHES[name],
            "ComfyUI": step_time(stock),
            "Warmstart": step_time(ours),
            "gain": gain(wall_ms(stock), wall_ms(ours)),
            "gain over GPU time": gain(stock.get("gpu_ms"), wall_ms(ours)),
            "difference": number(rows[name].get("difference"), ".1%"),
        }


def small_cards(run):
    for name, stock, ours in _on_both_sides(run.results):
        yield {
            "ms a step (GPU time)": _small_card(name),
            "ComfyUI": step_time(stock),
            "Warmstart": step_time(ours),
            "gain": gain(wall_ms(stock), wall_ms(ours)),
            "job, s": change(stock, ours, "job_s", ".1f"),
            "peak MiB": change(stock, ours, "peak_mib", ".0f"),
            "difference": number(ours.get("from_stock"), ".1%"),
        }


def uploads(run):
    for name, stock, ours in _on_both_sides(run.results):
        if "upload_ms" in ours:
            yield {
                "uploads in a step": _small_card(name),
                "MiB": change(stock, ours, "upload_mib", ".0f"),
                "ms": milliseconds(ours["upload_ms"]),
                "GB/s": number(ours.get("bus_gb_s"), ".0f"),
                "step over its floor": number(ours.get("over_floor"), ".0%"),
                "ms a step at 16 GB/s, projected": change(stock, ours, "at_16_gb_s_ms", ".0f"),
            }


def _small_card(name):
    stored, _, gib = name.rpartition("-")
    return f"{SMALL_CARDS.get(stored, stored)}, {gib} GiB"


def whole_jobs(run):
    rows = run.results["rows"]
    for name, stock, ours in _on_both_sides(rows):
        job = rows[name]["job"]
        size = TIMES.join(map(str, filter(None, (job["side"], job["side"], job["frames"]))))
        yield {
            "seconds a job (GPU time)": _whole_job(rows[name]),
            "job": f"{size}, {job['steps']} steps",
            **{
                title: f"{figures['seconds']:.2f} ({figures['gpu_s']:.1f})"
                for title, figures in zip(SIDES.values(), (stock, ours), strict=True)
            },
            "gain": gain(stock["seconds"], ours["seconds"], ".2f"),
            "in GPU time": gain(stock["gpu_s"], ours["gpu_s"], ".2f"),
            "difference": number(rows[name].get("difference"), ".1%"),
        }


def job_parts(run):
    rows = run.results["rows"]
    for name, stock, ours in _on_both_sides(rows):
        changes = {
            title: change(stock["ms"], ours["ms"], n, ".0f") for n, title in JOB_PARTS.items()
        }
        yield {"ms, ComfyUI → Warmstart": _whole_job(rows[name]), **changes}


def _whole_job(row):
    return TEMPLATES[row["template"]] + (f", {row['gib']} GiB" if row["gib"] else "")


def _on_both_sides(rows, names=None):
    """The name and the two sides' figures of each row that has both."""
    for name in names or rows:
        if all(side in rows.get(name, {}) for side in SIDES):
            yield name, *(rows[name][side] for side in SIDES)


def switching(run):
    for name, rows in run.results["loras"].items():
        model, room = name.split(", ")
        yield {
            "seconds added": MODELS[model] + ", no room for copies" * (room != "room"),
            "Load LoRA": number(rows.get("eager", {}).get("added_seconds"), ".2f"),
            "Switch LoRA": number(rows["warmstart"]["added_seconds"], ".2f"),
            "copies, MiB": number(rows["warmstart"]["pristine_mib"], ".0f"),
        }


def vae(run):
    titles = {"eager": "ComfyUI", "torch.compile": "torch.compile", "warmstart": "Warmstart"}
    for job, rows in run.results.get("device", {}).items():
        yield {
            "ms": job,
            **{title: milliseconds(rows.get(name, {}).get("ms")) for name, title in titles.items()},
            "peak MiB": change(rows["eager"], rows["warmstart"], "peak_mib", "d"),
        }


def vae_nodes(run):
    for job, rows in run.results.get("nodes", {}).items():
        stock, ours = rows["eager"], rows["warmstart"]
        yield {
            "from RAM to RAM": job,
            "ms": change(stock, ours, "ms", ".0f"),
            "gain": gain(stock["ms"], ours.get("ms")),
            "GPU ms": change(stock, ours, "gpu_ms", ".0f"),
            "peak MiB": change(stock, ours, "peak_mib", "d"),
            "difference": f"{ours['difference']:.2%}" if "difference" in ours else None,
        }


def pipeline(run):
    for size, rows in run.results.items():
        if re.fullmatch(r"\d+x\d+", size):
            warm = {name: rows[f"{name}, warm"] for name in PIPELINE_SIDES}
            yield {
                "steps a second": size,
                **{t: number(warm[n]["steps_a_second"]) for n, t in PIPELINE_SIDES.items()},
                "peak MiB": change(warm["eager"], warm["warmstart"], "peak_mib", "d"),
            }


def newer_pipelines(run):
    for model, rows in run.results.items():
        for side, title in PIPELINE_SIDES.items():
            figures = rows[side]
            yield {
                "model, steps": f"{MODELS[model]}, {figures['first_steps']}" * (side == "eager"),
                "way": title,
                "ms a step (GPU time)": step_time(figures),
                "first image, s": number(figures.get("first_seconds")),
                "with only 4 steps": number(figures.get("few_steps_seconds")),
                "peak MiB": number(figures.get("peak_mib"), "d"),
                "difference": number(figures.get("difference"), ".1%"),
            }


def levels(run):
    for rows in run.results.values():
        job, stock = rows["job"], rows["stock"]
        yield {
            "seconds, and gain over ComfyUI's GPU time": f"{job['title']}, {job['steps']} steps",
            "ComfyUI (GPU time)": f"{stock['wall_s']:.1f} ({stock['gpu_s']:.1f})",
            **{
                name: f"{it['wall_s']:.1f}, {gain(stock['gpu_s'], it['wall_s'])}"
                for name, it in rows.items()
                if "times_stock_gpu" in it
            },
        }


def denoisers(run):
    outcomes = {}
    for name, row in run.results.items():
        partly = "partly" if row["compiled_blocks"] else "uncompiled"
        outcomes.setdefault(partly if row["uncompiled"] else "compiled", {})[name] = row
    for outcome, rows in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        short = (re.sub(r"(Transformer)?(\dD)?(Model)?$", "", name) for name in rows)
        yield {
            "blocks": outcome,
            "classes": str(len(rows)),
            "through Inductor": str(sum(row["inductor"] for row in rows.values())),
            "largest difference": number(max(row["difference"] for row in rows.values()), ".0e"),
            "which": "all others" if outcome == "compiled" else ", ".join(short),
        }


def quality(run):
    """Warmstart's lead over the best other way. The chart has each one's figures."""
    for case in run.results.values():
        row = {"lead over the best other way, dB": case["title"]}
        for level, found in case["levels"].items():
            others = [psnr for name, psnr in found.items() if name not in ("computed", "Warmstart")]
            row[f"`{level}`"] = number(found["Warmstart"] - max(others), "+.1f")
        yield row


def sparse(run):
    names = {"cudnn": "cuDNN", "flash": "FlashAttention 2"}
    for row in run.results["rows"]:
        times = row["milliseconds"]
        yield {
            "ms for tokens, heads": f"{row['tokens']:,}, {row['heads']}",
            **{names.get(name, name): milliseconds(ms) for name, ms in times.items()},
            "strong over cuDNN": gain(times["cudnn"], times["strong"]),
        }


def activations(run):
    for row in run.results["rows"]:
        yield {
            "relative error": row["way"],
            "a layer's mean": number(row["mean_layer"], ".1%"),
            "the worst layer": number(row["worst_layer"], ".1%"),
            "final features": number(row["features"], ".1%"),
        }


_PLAIN = (
    steps, parts, formats, waits, launches, switching, pipeline, denoisers, quality, sparse,
    activations, newer_pipelines, levels,
)  # fmt: skip
#: What makes the rows of each kind's tables.
KINDS = {rows.__name__: [rows] for rows in _PLAIN} | {
    "changing_jobs": [changing_jobs, slower_jobs],
    "popular": [popular, popular_jobs],
    "small_cards": [small_cards, uploads],
    "whole_jobs": [whole_jobs, job_parts],
    "vae": [vae, vae_nodes],
}


def headline():
    (by_step,), (by_job,) = (runs(f"{kind}-{HEADLINE_LABEL}") for kind in ("popular", "whole_jobs"))
    rows = {}
    for found, stock, _, ours in _popular(by_step):
        job = found["job"]
        rows[job["title"]] = {
            "ComfyUI → Warmstart": f"{job['title']}, {FORMATS[job['stored'] or 'bf16']}",
            "a step, GPU ms": _with_gain(stock, ours, "gpu_ms", ".0f"),
        }
    jobs = by_job.results["rows"]
    for name, stock, ours in _on_both_sides(jobs):
        heading = f"in {jobs[name]['gib']} GiB" if jobs[name]["gib"] else "a whole job, s"
        rows[TEMPLATES[jobs[name]["template"]]][heading] = _with_gain(stock, ours, "seconds", ".1f")
    return table(list(rows.values()))


def _with_gain(stock, ours, field, form):
    return f"{change(stock, ours, field, form)} ({gain(stock[field], ours[field])})"


def compared(run):
    """The step times of each model that also ran under another compiler."""
    models = {}
    for model, rows in run.results.items():
        times = {name: wall_ms(rows.get(name, {})) for name in CONTENDERS}
        if any(times[name] for name in PEERS):
            models[MODELS.get(model, model)] = {CONTENDERS[n]: ms for n, ms in times.items() if ms}
    return models


def draw(run, file):
    models = compared(run)
    heights = [len(times) + 1 for times in models.values()]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "warmstart", "font.size": 9}):
        figure = Figure(figsize=(7.5, 0.22 * sum(heights) + 0.5), layout="constrained")
        plots = figure.subplots(len(models), height_ratios=heights, squeeze=False)[:, 0]
        for plot, (title, times) in zip(plots, models.items(), strict=True):
            colours = ["#d9541e" if label == "Warmstart" else "#a9b1ba" for label in times]
            bars = plot.barh(list(times), list(times.values()), color=colours)
            plot.bar_label(bars, list(map(milliseconds, times.values())), padding=3)
            plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
            plot.set(xticks=[], xlim=(0, 1.12 * max(times.values())), frame_on=False)
            plot.tick_params(length=0)
            plot.invert_yaxis()
        figure.supxlabel(f"Milliseconds a step. {run.caption()}", fontsize=10)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})


def charts():
    return {RESULTS / f"{run.name}.svg": run for run in runs("steps-*") if compared(run)}


def section(kind):
    if kind == "headline":
        return headline()
    blocks = []
    for run in runs(f"{kind}-*"):
        tables = (list(rows(run)) for rows in KINDS[kind])
        blocks += [run.caption(), *map(table, filter(None, tables))]
        if kind == "steps" and compared(run):
            blocks.append(f"![The same as bars](benchmarks/{run.name}.svg)")
    return "\n\n".join(blocks)


def filled(text):
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{section(match[1])}\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


def main():
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8", newline="\n")
    for old in RESULTS.glob("*.svg"):
        old.unlink()
    for path, run in charts().items():
        draw(run, path)


if __name__ == "__main__":
    main()
