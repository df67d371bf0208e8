"""The first image of a new server: eager, the stock node, and Warmstart with and without a store.

    python dev.py benchmark first_image [--stages stock ours ...] [--out results.json]

It needs one NVIDIA GPU with 80 GB and 42 GB in `--folder`. `--small` tries it out on a CPU.
docs/benchmarks.md has the method.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import CHECKOUT
from support.comfyui.server import JobFailed, Server
from support.comfyui.workflows import COMPILE, text_to_image
from support.seeded.models import write_at_once

FILES = {"sdxl": ("sdxl",), "flux": ("flux", "clip_l", "t5xxl")}
SMALL = {"sdxl": "small_sd15", "flux": "small_flux"}
STOCK = ("TorchCompileModel", {"backend": "inductor"})
STAGES = {
    "stock": "the stock node, cold and then after a restart",
    "ours": "eager; an empty store; a restart; an imported bundle",
    "listing": "a store of 1,000 entries",
    "at_once": "after `ours`: a restart whose job comes the moment that the server answers",
    "busy": "an empty store, with each job queued as the last one ends",
}
SETTLE = 5  # seconds between a server's start and its first job


class Bench:
    def __init__(self, args, work, cleanup):
        self.args, self._work, self._cleanup = args, work, cleanup
        self.models = [SMALL[m] for m in args.models] if args.small else args.models
        self.results, self._began, self._lock = {}, time.monotonic(), threading.Lock()

    def note(self, model, **figures):
        figures = {k: round(v, 2) if isinstance(v, float) else v for k, v in figures.items()}
        with self._lock:
            print(f"{time.monotonic() - self._began:4.0f} s  {model}: {figures}", flush=True)
            self.results.setdefault(model, {}).update(figures)
            self.args.out.write_text(json.dumps(self.results, indent=1) + "\n")

    @contextmanager
    def going_on(self, model):
        """One model's failure should not cost the other's figures."""
        try:
            yield
        except Exception as error:
            self.note(model, failed=repr(error)[-3000:])

    def start(self, model, machine):
        """Servers of one `machine` share their store, their temporary folder and every cache."""
        base = self._work / f"{machine}-{model}"
        (base / "temp").mkdir(parents=True, exist_ok=True)
        env = {
            "WARMSTART_WHEN": "", "WARMSTART_CACHE_DIR": base / "store",
            "TMPDIR": base / "temp", "TORCHINDUCTOR_CACHE_DIR": base / "inductor",
            "TRITON_CACHE_DIR": base / "triton", "CUDA_CACHE_PATH": base / "cuda",
        }  # fmt: skip
        server = Server(base, self.args.folder, *["--cpu"] * self.args.small, env=env)
        self._cleanup.callback(server.stop)
        return server

    def sample(self, server, model, *nodes):
        size, steps = (64, 2) if self.args.small else (1024, 20)
        return server.run(text_to_image(model, nodes, width=size, height=size, steps=steps))

    def first(self, server, model, *nodes):
        with server:
            return self.sample(server, model, *nodes).seconds

    def prepare(self, model, stock):
        """The files, and then the stock node, which is slow enough to share the machine."""
        servers = [self.start(model, "stock") for _ in range(1 + stock)]
        write_at_once(self.args.folder, FILES.get(model, [model]))
        if not stock:  # so that no contender pays for reading the libraries from the disk
            self.first(servers[0], model)
            return
        limit = threading.Timer(
            self.args.stock_limit - (time.monotonic() - self._began),
            lambda: [server.stop() for server in servers],
        )
        limit.start()
        try:
            for name, server in zip(("stock_cold", "stock_warm"), servers, strict=True):
                self.note(model, **{name: self.first(server, model, STOCK)})
        except (OSError, RuntimeError, JobFailed) as error:
            self.note(model, stock_gave_up=str(error)[:200])
        finally:
            limit.cancel()
            for server in servers:
                server.stop()

    def from_empty(self, server, model):
        with server:
            began = time.monotonic()
            first = self.sample(server, model, COMPILE)
            eager = self.results[model]["eager"]
            self.note(model, empty=first.seconds, empty_over_eager=first.seconds / eager)
            server.wait_until(lambda: not server.status()["compiling"], "the compiles", 120)
            self.note(model, compiled_after=time.monotonic() - began)
            second, third = (self.sample(server, model, COMPILE) for _ in range(2))
            self.note(
                model, second_image=second.seconds, third_image=third.seconds,
                second_at_full_speed=_at_full_speed(second), **_remarks(server),
                compiles=[compiled["seconds"] for compiled in server.status()["compiles"]],
            )  # fmt: skip

    def move_store(self, model):
        bundle = self._work / f"{model}.zip"
        for machine, action in (("ours", ["export"]), ("fresh", ["import", "--trust"])):
            store = self._work / f"{machine}-{model}" / "store"
            command = [sys.executable, CHECKOUT, "cache", *action, bundle, "--store", store]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self.note(model, bundle_mib=bundle.stat().st_size / 2**20)

    def from_store(self, server, model, name):
        with server:
            result = self.sample(server, model, COMPILE)
            known, remarks = self.results[model], _remarks(server)
        added = result.seconds - known["eager"]
        figures = {"": result.seconds, "_added": added, "_at_full_speed": _at_full_speed(result)}
        if "stock_warm" in known:
            figures["_share_of_stock"] = added / (known["stock_warm"] - known["eager"])
        # ComfyUI's own figure for importing the plugin, which it rounds to a tenth.
        figures["_start"] = float(re.search(r"([\d.]+) seconds: .*warmstart\s", server.log())[1])
        self.note(model, **{name + key: value for key, value in figures.items()}, **remarks)

    def pairs(self, model):
        """More first images of eager and of an empty store, which are close, and noisy."""
        count = range(self.args.repeats - 1)
        servers = [[self.start(model, f"{name}{n}") for name in ("eager", "empty")] for n in count]
        for server in itertools.chain(*servers):
            server.__enter__()
        eager, empty = ([self.results[model][name]] for name in ("eager", "empty"))
        for plain, ours in servers:
            empty.append(round(self.first(ours, model, COMPILE), 2))
            eager.append(round(self.first(plain, model), 2))
            ratio = statistics.median(empty) / statistics.median(eager)
            self.note(model, eager_each=eager, empty_each=empty, median_empty_over_eager=ratio)

    def busy(self, model):
        with self.start(model, "busy") as server:
            began, times = time.monotonic(), []
            while (waited := time.monotonic() - began) < 120:
                times.append(round((result := self.sample(server, model, COMPILE)).seconds, 1))
                if _at_full_speed(result):
                    break
            self.note(model, busy_full_speed_after=waited, busy_jobs=times[:12], **_remarks(server))

    def run(self, stages):
        models, ours = self.models, "ours" in stages
        early = {
            (m, name): self.start(m, name) for m in models for name in ("eager", "ours") if ours
        }
        if {"stock", "ours", "busy"} & set(stages):
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda model: self.prepare(model, "stock" in stages), models))
        # From here on, one job runs at a time.
        for model in models * ours:
            with self.going_on(model):
                self.note(model, eager=self.first(early[model, "eager"], model))
                self.from_empty(early[model, "ours"], model)
                self.move_store(model)
        names = {"restart": "ours", "bundle": "fresh"} if ours else {}
        later = [(self.start(m, place), m, name) for m in models for name, place in names.items()]
        for server, _, _ in later:
            server.__enter__()
        time.sleep(SETTLE * ours)
        for server, model, name in later:
            with self.going_on(model):
                self.from_store(server, model, name)
        for model in models * ours:
            self.pairs(model)
        if "listing" in stages:
            script = Path(__file__).with_name("listing.py")
            text = subprocess.check_output([sys.executable, script], text=True)
            self.note("store", **dict(line.split(": ") for line in text.splitlines()))
        for model in models * (ours and "at_once" in stages):
            self.from_store(self.start(model, "ours"), model, "at_once")
        for model in models * ("busy" in stages):
            self.busy(model)


def _at_full_speed(result):
    return result.counted["compiled_calls"] > 0 == result.counted["eager_calls"]


def _remarks(server):
    """Empty unless some block, convolutions included, ran the slower way."""
    reasons = [report["uncompiled"] for report in server.status()["models"]]
    return {"uncompiled": reasons} if any(reasons) else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    described = "; ".join(f"{name}: {text}" for name, text in STAGES.items())
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, default=list(STAGES)[:3], help=described
    )
    parser.add_argument("--models", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--folder", type=Path, default=Path(".dev/full-size"), help="for models")
    parser.add_argument("--stock-limit", type=float, default=900, help="seconds from the start")
    parser.add_argument("--repeats", type=int, default=1, help="of eager and the empty store")
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU")
    parser.add_argument("--out", type=Path, default=Path(".dev/first_image.json"))
    args = parser.parse_args()
    args.folder = args.folder.resolve()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        bench = Bench(args, Path(work), cleanup)
        if not args.small:
            from support import card

            bench.note("machine", **card.describe())
        bench.run(args.stages)


if __name__ == "__main__":
    main()
