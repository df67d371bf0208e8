"""Quantised files beside stock ComfyUI: a step's wall and GPU time, VRAM, and a change of LoRA.

    python dev.py benchmark formats [--formats scaled convrot] [--peers blocks stock]

It needs one NVIDIA GPU with 80 GB, and for GGUF the ComfyUI-GGUF pack in COMFYUI_PACKS. The format
`bf16` is the file that is not quantised. docs/benchmarks.md has the method.
"""

import argparse
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

from steps import PEER_ENV, PEER_FLAGS, PEERS, parse, record

from support import card, comfyui_version
from support.comfyui.workflows import COMPILE, error, lora, switch, text_to_image
from support.seeded import quantised
from support.seeded.models import write_at_once

PLAIN, STEPS, UNTIL_A_GRAPH = "bf16", 9, 36
#: The same with few blocks, on which Warmstart compiles, and a LoRA of rank 64.
MODELS = {"flux_dev": ("short_flux_dev", "flux_lora_a")}


class Contender:
    def __init__(self, args, stored, name, server, nodes):
        self.stored, self.name, self.server, self.nodes = stored, name, server, nodes
        self._args, self._seeds = args, itertools.count(2)
        self.is_ours = COMPILE in nodes

    def sample(self, steps, strength=0, *, model=None, seed=None, profile=False):
        """The job's result, and what was timed inside it."""
        path, args = self.server.base / "times.json", self._args
        loader = switch if self.is_ours else lora
        nodes = [loader(MODELS[args.model][1], strength)] * bool(strength) + self.nodes
        nodes.append(("TimeSteps", {"path": str(path), "profile": profile}))
        workflow = text_to_image(
            model or args.model, nodes, width=1024, height=1024, steps=steps,
            prompt="fox " * (args.tokens - 2), seed=seed or next(self._seeds),
            stored=None if self.stored == PLAIN else self.stored,
        )  # fmt: skip
        result = self.server.run(workflow)
        if self.is_ours:
            counted = result.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], self.server.status()
        return result, json.loads(path.read_bytes())

    def step(self, strength):
        """At its steady speed, and with any graph that Warmstart makes of it."""
        result, timed = self.sample(UNTIL_A_GRAPH if self.is_ours else STEPS, strength)
        figures = {"wall_ms": _median(timed["steps"][2:STEPS])}
        if self.is_ours:
            figures = {"before_a_graph_ms": figures["wall_ms"]}
            result, timed = self.sample(STEPS, strength)
            figures |= {"wall_ms": _median(timed["steps"][1:])}
            figures |= {name: result.counted[name] for name in ("replays", "callouts", "compiles")}
        return figures

    def measure(self, strength):
        with card.peak_of(self.server, children=False) as peak:
            latent = self.sample(4, strength, seed=1)[0].latent
            figures = self.step(strength)
        figures["peak_mib"] = peak[0] // card.MIB
        if strength:
            seconds = [self.sample(2, s)[0].running for s in (0.5, 0.5, 0.7, 0.7, 0.9, 0.9)]
            changes = (a - b for a, b in zip(seconds[::2], seconds[1::2], strict=True))
            figures["switch_s"] = round(statistics.median(changes), 2)
        return figures, latent

    def profile(self, strength):
        kernels = self.sample(5, strength, profile=True)[1]["kernels"]
        longest = sorted(kernels.items(), key=lambda item: -item[1])[: self._args.kernels]
        return {
            "gpu_ms": round(sum(kernels.values()), 1),
            "kernels": {name: round(ms, 2) for name, ms in longest},
        }


def _median(values):
    return round(statistics.median(values), 1)


def write(args, model, stored):
    if stored == PLAIN:
        write_at_once(args.folder, [model])
    else:
        quantised.write_apart(args.folder, model, stored)


def compile_all(args, start):
    """For each format: stock and Warmstart on one server, then each peer that was ready in time."""
    pool, deadline = ThreadPoolExecutor(64), time.monotonic() + args.limit
    short, lora_file = MODELS[args.model]
    files, ready = [pool.submit(write_at_once, args.folder, [lora_file])], {}

    def warm_up(contender, model, file):
        file.result()
        contender.server.__enter__()
        seconds = contender.sample(3, model=model)[0].seconds
        print(f"{contender.stored}, {contender.name}: compiled in {seconds:.0f} s", flush=True)
        if contender.is_ours:
            contender.server.free()

    for stored in args.formats:
        files += [pool.submit(write, args, name, stored) for name in (short, args.model)]
        ours = Contender(args, stored, "warmstart", start(stored), [COMPILE])
        ready[ours] = pool.submit(warm_up, ours, short, files[-2])
        for name in args.peers:
            server = start(f"{stored}-{name}", *PEER_FLAGS, **PEER_ENV)
            peer = Contender(args, stored, f"peer: {name}", server, [PEERS[name]])
            ready[peer] = pool.submit(warm_up, peer, args.model, files[-1])
    for file in files:
        file.result()
    finished, _ = wait(ready.values(), max(deadline - time.monotonic(), 0))
    for contender, future in ready.items():
        if problem := future.exception() if future in finished else "it was still compiling":
            print(f"{contender.stored}, {contender.name}: left out: {str(problem)[:3000]}")
            contender.server.stop()
        else:
            yield contender


def measure(args, compiled):
    """Yields a format, a row, and figures for that row. One job runs at a time."""
    stored, server = compiled.stored, compiled.server
    if not compiled.is_ours:
        yield stored, compiled.name, compiled.step(0)
        yield stored, compiled.name, compiled.profile(0)
        return
    both, expected = (Contender(args, stored, "stock", server, []), compiled), {}
    rows = [(it, s, it.name + ", a LoRA" * bool(s)) for it in both for s in args.strengths]
    for contender, strength, row in rows:
        if strength == args.strengths[0]:
            server.free()  # or the VRAM of the one before would count
        figures, latent = contender.measure(strength)
        figures["from_stock"] = round(error(latent, expected.setdefault(strength, latent)), 4)
        yield stored, row, figures
    for contender, strength, row in reversed(rows):
        yield stored, row, contender.profile(strength)
    yield stored, "status", {name: server.status()[name] for name in ("int8", "messages")}


def run(args, start):
    for contender in list(compile_all(args, start)):
        try:
            yield from measure(args, contender)
        except Exception as failure:  # the other rows are still worth having
            yield contender.stored, contender.name, {"failed": str(failure)[:3000]}
        contender.server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [PLAIN, *quantised.FORMATS, *quantised.GGUF]
    parser.add_argument("--formats", nargs="+", choices=known, default=["scaled", "convrot"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--model", choices=MODELS, default="flux_dev")
    parser.add_argument("--tokens", type=int, default=512, help="of the prompt")
    parser.add_argument("--strengths", nargs="+", type=float, default=[0, 1], help="of the LoRA")
    parser.add_argument("--kernels", type=int, default=12, help="how many of the longest to list")
    args = parse(parser, ".dev/formats.json")
    results = {"machine": card.describe() | {"ComfyUI": comfyui_version(), "tokens": args.tokens}}
    record(args, results, lambda start: run(args, start))


if __name__ == "__main__":
    main()
