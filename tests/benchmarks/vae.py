"""VAE Speedup beside eager ComfyUI and torch.compile.

    python dev.py benchmark vae [--stages device nodes strips] [--out results.json]

It needs one NVIDIA GPU with 80 GB. docs/benchmarks.md has the method.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

import torch

import support
from support import card
from support.card import GIB, MIB
from support.comfyui import vaes
from support.comfyui.server import Server
from support.comfyui.workflows import Workflow, error
from support.seeded import models, quantised

# row: the VAE, the direction, and the input of the model's own method
JOBS = {
    "SD decode 1024": ("sd_vae", "decode", (1, 4, 128, 128)),
    "SD decode 2048": ("sd_vae", "decode", (1, 4, 256, 256)),
    "SD encode 1024": ("sd_vae", "encode", (1, 3, 1024, 1024)),
    "Wan decode 480x832x33": ("wan_vae", "decode", (1, 16, 9, 60, 104)),
    "Wan encode 480x832x33": ("wan_vae", "encode", (1, 3, 33, 480, 832)),
    "Qwen-Image decode 1328": ("wan_vae", "decode", (1, 16, 1, 166, 166)),
}
COMPILED = list(JOBS)[:4]
REPEATS = 5
_TILES = {"tile_size": 768, "overlap": 64, "temporal_size": 4096, "temporal_overlap": 4}
# row: the VAE, the node, its latent or image, and its other inputs
NODES = {
    "H3 int8 decode 864x480x56": ("h3_vae_convrot", "VAEDecode", (1, 24, 17, 30, 54)),
    "H3 fp16 decode 864x480x56": ("h3_vae", "VAEDecode", (1, 24, 17, 30, 54)),
    "H3 encode 864x480": ("h3_vae_convrot", "VAEEncode", (1, 480, 864, 3)),
    "H3 encode 864x480x34": ("h3_vae_convrot", "VAEEncode", (34, 480, 864, 3)),
    "LTX-2.3 tiled decode 1280x704x65": (
        "ltx2_vae",
        "VAEDecodeTiled",
        (1, 128, 9, 22, 40),
        _TILES,
    ),
    "LTX-2.3 decode 1280x704x65": ("ltx2_vae", "VAEDecode", (1, 128, 9, 22, 40)),
    "LTX-2.3 encode 1280x704": ("ltx2_vae", "VAEEncode", (1, 704, 1280, 3)),
    "LTX-2.3 encode 1280x704x49": ("ltx2_vae", "VAEEncode", (49, 704, 1280, 3)),
    "Wan 2.2 5B decode 960x544x33": ("wan22_vae", "VAEDecode", (1, 48, 9, 34, 60)),
    "Wan 2.2 5B encode 960x544x33": ("wan22_vae", "VAEEncode", (33, 544, 960, 3)),
    "Wan 2.2 14B decode 640x640x33": ("wan_vae", "VAEDecode", (1, 16, 9, 80, 80)),
    "Wan 2.2 14B encode 640x640x33": ("wan_vae", "VAEEncode", (33, 640, 640, 3)),
    "Flux 2 decode 1024": ("flux2_vae", "VAEDecode", (1, 128, 64, 64)),
    "Flux 2 small decode 1024": ("flux2_small_decoder_vae", "VAEDecode", (1, 128, 64, 64)),
    "Flux 2 encode 1024": ("flux2_vae", "VAEEncode", (1, 1024, 1024, 3)),
}


def _load(folder, name, dtype):
    import comfy.sd
    import comfy.utils

    weights = comfy.utils.load_torch_file(str(folder / "vae" / f"{name}.safetensors"))
    vae = comfy.sd.VAE(weights, dtype=dtype)
    vae.first_stage_model.to(vae.device)
    return vae


def _prepared(contender, vae, direction, store):
    """The model's method, on tensors that are on the device and stay there."""
    model = vae.first_stage_model
    if contender == "torch.compile":
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
                layout = torch.channels_last if layer.weight.ndim == 4 else torch.channels_last_3d
                layer.to(memory_format=layout)
        getattr(model, f"{direction}r").compile(dynamic=False)
    if contender != "warmstart":
        return getattr(model, direction)
    support.load_plugin()
    from plugin.nodes.attach import vae_families
    from plugin.nodes.attach.vae_proxy import VaeHost
    from plugin.nodes.comfyui.progress import Progress
    from warmstart.base.options import Options
    from warmstart.runtime.engine import Engine
    from warmstart.vae.runner import VaeRunner

    decodes = direction == "decode"
    read = lambda: vae_families.read(model, decodes=decodes)  # noqa: E731
    speedup = VaeRunner(Engine(store), model, read, decodes=decodes)
    host = VaeHost(vae.patcher, vae.vae_dtype, Progress(None))

    def run(x):  # it raises rather than fall back
        with speedup.active(speedup.begin(host, Options(), measure=False)):
            return getattr(model, direction)(x)

    return run


def _seconds(run, x):
    torch.cuda.synchronize()
    started = time.perf_counter()
    run(x)
    torch.cuda.synchronize()
    return time.perf_counter() - started


@torch.inference_mode()
def _contend(contender, rows, folder, work, pipe):
    """In a process of its own. It warms up, and then measures each row that it is sent."""
    support.import_comfyui(cpu=False)
    dtype = torch.float32 if contender == "fp32" else torch.bfloat16
    torch.backends.cudnn.allow_tf32 = contender != "fp32"

    def prepare(row):
        name, direction, shape = JOBS[row]
        vae = _load(folder, name, dtype)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        x = (x if direction == "decode" else x.tanh()).to("cuda", torch.bfloat16).to(dtype)
        run = _prepared(contender, vae, direction, work / "store")
        started = time.perf_counter()
        torch.save(run(x).cpu(), work / f"{row} {contender}.pt")
        first = time.perf_counter() - started
        vae.first_stage_model.cpu()
        torch.cuda.empty_cache()
        return vae, run, x.cpu(), first

    ready = {row: prepare(row) for row in rows}
    pipe.send("ready")
    for row in iter(pipe.recv, None):
        vae, run, x, first = ready[row]
        vae.first_stage_model.cuda()
        x = x.cuda()
        torch.cuda.reset_peak_memory_stats()
        times = [_seconds(run, x) for _ in range(1 + REPEATS)][1:]
        peak = torch.cuda.max_memory_reserved()
        vae.first_stage_model.cpu()
        torch.cuda.empty_cache()
        ms = statistics.median(times) * 1000
        pipe.send({"ms": round(ms, 1), "peak_mib": peak // MIB, "first_seconds": round(first, 1)})


def device(args, work):
    """All warm up side by side. Each is then timed alone."""
    chosen = [row for row in args.rows if row in JOBS]
    groups = [(name, chosen) for name in ("fp32", "eager", "warmstart")]
    groups += [("torch.compile", [row]) for row in chosen if row in COMPILED]
    context, workers = multiprocessing.get_context("spawn"), []
    for name, rows in groups:
        ours, theirs = context.Pipe()
        given = (name, rows, args.folder, work, theirs)
        process = context.Process(target=_contend, args=given)
        process.start()
        theirs.close()
        workers.append((name, rows, ours, process))
    try:
        deadline = time.monotonic() + args.limit
        for name, rows, pipe, process in workers:
            peer = name == "torch.compile"
            ended = pipe.poll(max(deadline - time.monotonic(), 0) if peer else None)
            with suppress(EOFError if peer else ()):
                if ended and pipe.recv():
                    continue
            process.kill()
            yield rows.pop(), name, {"failed": "it crashed" if ended else "it took too long"}
        for row, (name, rows, pipe, _) in itertools.product(chosen, workers[1:]):
            if row in rows:
                pipe.send(row)
                results = (torch.load(work / f"{row} {n}.pt") for n in (name, "fp32"))
                yield row, name, pipe.recv() | {"error": round(error(*results), 5)}
    finally:
        for *_, process in workers:
            process.kill()


class _Side:
    """Stock's or ours, for one row."""

    def __init__(self, server, row, fast):
        self._server, self._row, self.fast, self.counted = server, row, fast, {}

    def call(self, *, timed=True, **settings):
        file, node, shape, *inputs = NODES[self._row]
        graph, path = Workflow(), self._server.base / "figures.json"
        vae = graph.add("VAELoader", vae_name=f"{file}.safetensors")
        vae = graph.add("WarmstartVaeSpeedup", vae=vae) if self.fast else vae
        noise = {"shape": " ".join(map(str, shape)), "seed": 1}
        if "Decode" in node:
            given = graph.add("SeededLatent", **noise)
        else:
            given = graph.add("SeededImage", flat=False, **noise)
        usual = {"node": node, "inputs": dict(*inputs), "profile": False, "reference": False}
        text = json.dumps(usual | settings | {"uncached": time.time()})
        measured = graph.add("MeasureVae", vae=vae, given=given, settings=text, path=str(path))
        graph.add("Nothing", image=measured)
        with card.turn() if timed else nullcontext():
            self.counted = self._server.run(graph).counted
        return json.loads(path.read_bytes())

    def warm_up(self, timed):
        """The times of its first jobs: until nothing is left to compile, and one more."""
        times = [self.call(timed=timed)["ms"]]
        while self.fast and self.counted["eager_calls"] and len(times) < 8:
            self._server.wait_until(lambda: not self._server.status()["compiling"], "compiles")
            times.append(self.call(timed=timed)["ms"])
        return times + [self.call(timed=timed)["ms"] for _ in range(self.fast)]


def nodes(args, work):
    """Through a server with default flags: from a tensor in RAM to a tensor in RAM."""
    when = "background" if args.first_jobs else "before_sampling"
    env = {"WARMSTART_CACHE_DIR": work / "store", "WARMSTART_WHEN": when}
    rows = [row for row in args.rows if row in NODES]
    with Server(work / "server", args.folder.resolve(), env=env) as server:
        for row in rows:
            for name in ("eager", "warmstart"):
                side = _Side(server, row, name == "warmstart")
                first = side.warm_up(timed=args.first_jobs or not side.fast)
                calls = [side.call() for _ in range(args.repeats)]
                profiled = side.call(profile=True, reference=not side.fast)
                if side.counted["eager_calls"]:
                    yield row, name, {"failed": server.status()["messages"][-1]}
                    continue
                yield row, name, {
                    "ms": round(statistics.median(call["ms"] for call in calls), 1),
                    "gpu_ms": round(sum(profiled["kernels"].values()), 1),
                    "peak_mib": max(call["peak"] for call in calls) // MIB,
                    **({"difference": round(profiled["difference"], 5)} if side.fast else {}),
                    **({"first_ms": [round(ms) for ms in first]} if args.first_jobs else {}),
                }  # fmt: skip
            server.free()


def _checked(server, workflow):
    result = server.run(workflow)
    assert result.counted["vae_calls"] == 1, server.status()["messages"]
    return result


def strips(args, work):
    """A large image, on the whole card and on a small one."""
    env = {"WARMSTART_CACHE_DIR": work / "store"}
    with Server(work / "server", args.folder.resolve(), env=env) as server:
        large = partial(vaes.job, "sd_vae", "VAEDecode", (1, 4, 512, 512), measure=True)
        images = []
        for gib in (None, 8):
            server.free()
            with ExitStack() as stack:
                if gib:
                    stack.enter_context(card.all_held_but(gib * GIB - card.used_by(server)))
                result = _checked(server, large())
                again = _checked(server, large(save=False))
            images.append(result.latent)
            by_row = (images[-1] - images[0]).abs().mean((0, 2, 3))
            yield f"SD decode 4096, {gib or 'all'} GiB", "warmstart", {
                "seconds": round(again.running, 2), "strips": result.counted["vae_strips"],
                "from_whole": error(images[-1], images[0]),
                "median_row": by_row.median().item(), "worst_row": by_row.max().item(),
            }  # fmt: skip


def main():
    stages = {stage.__name__: stage for stage in (device, nodes, strips)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--rows", nargs="+", choices=JOBS | NODES, default=[*JOBS, *NODES])
    parser.add_argument("--repeats", type=int, default=3, help="of each node")
    parser.add_argument("--first-jobs", action="store_true", help="time the nodes' first uses too")
    parser.add_argument("--limit", type=float, default=600, help="seconds for torch.compile")
    parser.add_argument("--folder", type=Path, default=Path(".dev/full-size"), help="for models")
    parser.add_argument("--out", type=Path, default=Path(".dev/vae.json"))
    args = parser.parse_args()
    files = {(JOBS | NODES)[row][0] for row in args.rows}
    files |= {"sd_vae"} if "strips" in args.stages else set()
    models.write_at_once(args.folder, files & set(models.FILES))
    for file in files - set(models.FILES):
        quantised.write_apart(args.folder, *file.rsplit("_", 1))
    results = {"machine": card.describe()}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        for stage in args.stages:
            for row, name, figures in stages[stage](args, Path(work)):
                print(f"{stage}: {row}: {name}: {figures}", flush=True)
                results.setdefault(stage, {}).setdefault(row, {})[name] = figures
                args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
