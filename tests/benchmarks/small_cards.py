"""Models that do not fit the card, beside stock ComfyUI: how close a step comes to its floor.

    python dev.py benchmark small_cards [--rows scaled-lora-12 wan-16]

It needs one NVIDIA GPU with 80 GB, of which another process holds all but a row's size. The floor
is the larger of the time that a step's kernels take and the time that its uploads take.
"""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import psutil
from formats import PLAIN, write

from support import CHECKOUT, PACK_FOLDER, card
from support.comfyui.server import Server
from support.comfyui.sides import OURS, STOCK, bench_for, parser_for
from support.comfyui.workflows import COMPILE, error, lora, text_to_image, two_experts
from support.seeded.architectures import SAME_FILE

SLOW_BUS = 16e9  # bytes a second, as on PCIe 3.0 x16 or 4.0 x8
_HOLDER = """
import sys, torch
torch.zeros(1, device="cuda")
for line in sys.stdin:
    held = None
    torch.cuda.empty_cache()
    size = max(torch.cuda.mem_get_info()[0] - int(line), 0)
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    print("held", flush=True)
"""


@dataclass(frozen=True)
class Model:
    name: str
    short: str  # the same with few blocks, on which a server compiles and warms up
    lora: str
    size: dict
    steps: int  # of each sampler, in a timed job
    experts: int = 1


FLUX = Model(
    "flux_dev", "short_flux_dev", "flux_lora_a",
    {"width": 1024, "height": 1024, "prompt": "fox " * 510}, steps=6,
)  # fmt: skip
WAN = Model(
    "wan14b", "short_wan14b", "wan14b_lora",
    {"width": 832, "height": 480, "frames": 17, "cfg": 1.0}, steps=4, experts=2,
)  # fmt: skip
SMALL = {
    FLUX.name: replace(FLUX, name="small_flux", short="small_flux", lora="small_flux_lora"),
    WAN.name: replace(WAN, name="tiny_wan21", short="tiny_wan21", lora="tiny_wan21_lora"),
}


@dataclass(frozen=True)
class Row:
    model: Model
    stored: str
    has_lora: bool
    gib: int
    flags: tuple[str, ...] = ()


ROWS = {
    "scaled-lora-12": Row(FLUX, "scaled", True, 12),
    "convrot-12": Row(FLUX, "convrot", False, 12),
    "bf16-24": Row(FLUX, PLAIN, False, 24),
    "fp8-lora-12": Row(FLUX, "fp8", True, 12),
    "scaled-lora-8": Row(FLUX, "scaled", True, 8),
    "bf16-16": Row(FLUX, PLAIN, False, 16),
    "convrot-8": Row(FLUX, "convrot", False, 8),
    "wan-16": Row(WAN, "scaled", True, 16),  # last, since it needs the most RAM
}
#: Only if asked for. GGUF needs the ComfyUI-GGUF pack in COMFYUI_PACKS.
MORE_ROWS = {
    "unpacked-lora-12": Row(FLUX, "scaled_full", True, 12),
    "wan-8": Row(WAN, "scaled", True, 8),
    "legacy-lora-12": Row(FLUX, "scaled", True, 12, ("--disable-dynamic-vram",)),
    "gguf-lora-12": Row(FLUX, "gguf_q8", True, 12),
}


class Machine:
    """A server for one row. Stock's jobs run on it too, without our node."""

    def __init__(self, bench, cleanup, name):
        self.name, self.row, self._args = name, (ROWS | MORE_ROWS)[name], bench.args
        if self._args.small:
            self.row = replace(self.row, model=replace(SMALL[self.row.model.name], size={}))
        base, packs = bench.work / name, [CHECKOUT / "tests" / "support" / "bus_nodes"]
        if self.row.stored.startswith("gguf"):
            packs.append(PACK_FOLDER / "ComfyUI-GGUF")
        flags = [*self.row.flags, *["--cpu"] * self._args.small]
        env = {"WARMSTART_CACHE_DIR": bench.work / "store"}
        self.server = Server(base, self._args.folder, *flags, env=env, packs=packs)
        cleanup(self.server.stop)

    def sample(self, side, steps, *, short=False, profiled=False):
        """The job's result, and what was measured in each of its sampler runs."""
        row, model, path = self.row, self.row.model, self.server.base / "bus.jsonl"
        path.unlink(missing_ok=True)
        nodes = [lora(model.lora)] * row.has_lora + [COMPILE] * (side == OURS)
        nodes.append(("WatchBus", {"path": str(path), "profiled": profiled}))
        settings = model.size | {"stored": None if row.stored == PLAIN else row.stored}
        if short or model.experts == 1:
            name = model.short if short else model.name
            workflow = text_to_image(name, nodes, steps=steps, **settings)
        else:
            workflow = two_experts(nodes, model.name, model.name, steps=2 * steps, **settings)
            high, low = (it["inputs"] for it in workflow.values() if "unet_name" in it["inputs"])
            low["unet_name"] = self._second_name(high["unet_name"])
        result = self.server.run(workflow)
        if side == OURS:
            counted = result.counted
            assert counted["eager_calls"] == 0 < counted["compiled_calls"], self.server.status()
        return result, [json.loads(line) for line in path.read_text().splitlines()]

    def warm_up(self):
        self.server.__enter__()
        for side in (OURS, OURS, STOCK):  # a process's second job tries how to skip a load
            self.sample(side, 2, short=True)
        self.server.free()

    def time(self, side):
        """The first job loads the model, and the second one is timed."""
        self.server.free()
        small, steps = self._args.small, self.row.model.steps
        with nullcontext([0]) if small else card.peak_of(self.server, children=False) as peak:
            first, early = self.sample(side, steps)
        second, runs = self.sample(side, steps)
        ram = psutil.Process(self.server.process.pid).memory_info()
        return second.latent, {
            "wall_ms": round(statistics.median(ms for run in runs for ms in run["steps"][1:]), 1),
            "first_job_s": round(first.running, 2),
            "job_s": round(second.running, 2),
            "peak_mib": peak[0] // card.MIB,
            "ram_mib": (ram.rss - getattr(ram, "shared", 0)) // card.MIB,  # without mapped files
            "resident_mib": [run["resident_bytes"] // card.MIB for run in (*early, *runs)],
            "steps_ms": [[round(ms) for ms in run["steps"]] for run in (*early, *runs)],
        }

    def profile(self, side, wall):
        runs = self.sample(side, self.row.model.steps * 2 // 3 + 1, profiled=True)[1]
        gpu, upload, moved = (
            statistics.mean(run.get(name, 0) for run in runs)
            for name in ("gpu_ms", "upload_ms", "upload_bytes")
        )
        floor, slow = max(gpu, upload), moved / SLOW_BUS * 1000
        return {
            "gpu_ms": round(gpu, 1),
            "upload_ms": round(upload, 1),
            "upload_mib": round(moved / card.MIB),
            "bus_gb_s": round(moved / upload / 1e6, 1) if upload else None,
            "over_floor": round(wall / floor - 1, 3) if floor else None,
            "at_16_gb_s_ms": round(max(wall, slow)),  # if uploads overlap as well as they can
        }

    def _second_name(self, file):
        """Under it the same file is another model to ComfyUI."""
        link = self._args.folder / "diffusion_models" / f"low_{file}"
        if not link.exists():
            link.symlink_to(file)
        return link.name


@contextmanager
def holder():
    """Yields a function that leaves so many bytes of the card free. Its process starts at once."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", _HOLDER], **pipes) as process:

        def leave(size):
            print(size, file=process.stdin)
            assert process.stdout.readline().startswith("held")

        yield leave


def prepare(bench, machines):
    """Writes all files, and has every server compile or load its code. Returns those that did."""
    args, pool, files, compiling = bench.args, ThreadPoolExecutor(64), {}, {}

    def file(name, stored):
        key = SAME_FILE.get(name, name), stored
        return files.get(key) or files.setdefault(key, pool.submit(write, args, *key))

    def warm_up(machine, needed, earlier):
        for future in needed:
            future.result()
        if earlier is not None:  # which compiles the same code
            earlier.exception()
        machine.warm_up()

    ready = {}
    for machine in machines:
        model, stored = machine.row.model, machine.row.stored
        needed = [file(model.short, stored), *[file(model.lora, PLAIN)] * machine.row.has_lora]
        code = model.name, PLAIN if stored == "fp8" else stored  # plain fp8 is widened first
        ready[machine] = pool.submit(warm_up, machine, needed, compiling.get(code))
        compiling.setdefault(code, ready[machine])
    whole = {it: file(it.row.model.name, it.row.stored) for it in machines}
    for machine in machines:
        if problem := ready[machine].exception() or whole[machine].exception():
            bench.say(f"{machine.name}: left out: {str(problem)[-3000:]}")
        else:
            yield machine


def measure(bench, machine):
    def note(side, figures):
        bench.say(f"{machine.name}, {side}: {figures}")
        bench.save(machine.name, side, **figures)

    expected, theirs = machine.time(STOCK)
    note(STOCK, theirs)
    latent, ours = machine.time(OURS)
    ours["from_stock"] = round(error(latent, expected), 4)
    note(OURS, ours | {"messages": machine.server.status()["messages"]})
    for side, figures in ((OURS, ours), (STOCK, theirs)):
        note(side, machine.profile(side, figures["wall_ms"]))


def main():
    parser = parser_for(__doc__, "small_cards")
    parser.add_argument("--rows", nargs="+", choices=ROWS | MORE_ROWS, default=list(ROWS))
    args = parser.parse_args()
    with bench_for(args) as bench, ExitStack() as stack:
        leave = None if args.small else stack.enter_context(holder())
        machines = [Machine(bench, stack.callback, name) for name in args.rows]
        machines = list(prepare(bench, machines))
        bench.wait_for_turn()
        for machine in machines:
            if leave is not None:  # the server's CUDA context is part of the card
                leave(machine.row.gib * card.GIB - card.used_by(machine.server, children=False))
            try:
                measure(bench, machine)
            except Exception as failure:  # the other rows are still worth having
                bench.say(f"{machine.name}: failed: {str(failure)[-3000:]}")
                bench.save(machine.name, failed=str(failure)[-3000:])
            machine.server.stop()


if __name__ == "__main__":
    main()
