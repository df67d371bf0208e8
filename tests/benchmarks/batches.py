"""What `warmstart run` adds to a job, beside the same jobs put straight into ComfyUI's queue.

It needs no GPU. A `second` job sleeps for 1 s and saves a 1024² picture. A `queue` job saves an
8² one, so its time is nearly all dispatch. "Idle" is the time for which a worker ran no job.
"""

import argparse
import copy
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.comfyui import batches
from support.comfyui.server import Server

KINDS = {"second": (batches.squares(1024, seconds=1.0), 40), "queue": (batches.squares(), 10_000)}
WAYS = {
    "direct": None, "server": [], "started": [], "ray": ["--ray"],
    "ray2": ["--ray", "--workers", 2],
}  # fmt: skip


def direct(server, workflow, count):
    """All are queued at once, nothing is fetched, and the end is read from ComfyUI's own clock."""
    started = time.time()
    for number in range(count):
        prompt = copy.deepcopy(workflow)
        prompt["1"]["inputs"]["color"] = count + number
        prompt[prompt.find("SaveImage")]["inputs"]["filename_prefix"] = f"{number // 100}/square"
        server.queue(prompt)
    while server.request("/prompt")["exec_info"]["queue_remaining"]:
        time.sleep(2)
    history = server.request(f"/history?max_items={count}").values()
    stamps = [[event["timestamp"] / 1000 for _, event in r["status"]["messages"]] for r in history]
    seconds = max(map(max, stamps)) - started
    return {"seconds": seconds, "idle": seconds - sum(max(job) - min(job) for job in stamps)}


def timed(arguments):
    started, peak = time.monotonic(), 0
    process = batches.command(*arguments)
    with suppress(psutil.NoSuchProcess):
        while process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.25)
    return batches.summary(process), time.monotonic() - started, peak


def through_command(folder, workflow, count, more):
    folder.mkdir()
    jobs = [{"color": number} for number in range(count)]
    arguments = [*batches.files(folder, workflow, jobs), *more]
    summary, whole, peak = timed(arguments)
    assert summary["done"] == len(list(folder.glob("out/*.png"))) == count
    found = {"seconds": summary["seconds"], "with start and end": whole, "peak MiB": peak / 2**20}
    busy = sum(record["seconds"] for record in batches.results(folder / "out"))
    found["idle"] = summary["seconds"] * len(summary["workers"]) - busy
    if "--server" in more:
        again, found["seconds to resume"], _ = timed(arguments)
        assert again["done_earlier"] == count
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--jobs", type=int, help="how many, in place of each kind's own number")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        base = Path(name, "base")
        with Server(base, name, "--cpu", packs=[batches.NODES]) as server:
            server.history(server.queue(batches.squares()))  # its first job is slower
            for kind, way in ((kind, way) for kind in args.kinds for way in args.ways):
                workflow, count = KINDS[kind][0], args.jobs or KINDS[kind][1]
                if way == "direct":
                    found = direct(server, workflow, count)
                else:
                    more = [*WAYS[way], *batches.to_start(base, name, "--cpu")]
                    more = ["--server", f"127.0.0.1:{server.port}"] if way == "server" else more
                    found = through_command(Path(name, f"{kind}-{way}"), workflow, count, more)
                found["ms a job"] = 1000 * found["seconds"] / count
                found["idle ms a job"] = 1000 * found.pop("idle") / count
                print(kind, way, json.dumps({k: round(v, 1) for k, v in found.items()}), flush=True)


if __name__ == "__main__":
    main()
