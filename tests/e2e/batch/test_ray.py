"""`warmstart run --ray`, with real Ray and real ComfyUIs on the CPU."""

import ipaddress
import os
import select
import socket
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support import processes
from support.comfyui import batches
from support.comfyui.batches import files, results
from support.comfyui.workflows import COMPILE, error, text_to_image
from warmstart.store import prune
from warmstart.store.store import Store

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's processes"),
    pytest.mark.skipif(not (find_spec("ray") or "CI" in os.environ), reason="needs Ray"),
]

CLUSTER = """
import os, signal
from warmstart.batch.ray import cluster
with cluster.joined(cluster.LOCAL):
    import ray
    address = ray.get_runtime_context().gcs_address
    print(address, os.environ["RAY_AUTH_TOKEN"], file=sys.__stdout__, flush=True)
    signal.pause()
"""


@contextmanager
def trap():
    """A proxy that answers nobody. Yields its variables, and whether anyone has come to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = {f"{scheme}_proxy": url for scheme in ("http", "https")}
        variables |= {"no_proxy": "127.0.0.1,localhost"}
        yield variables, lambda: bool(select.select([server], [], [], 0)[0])


def held(folder):
    def edit(graph, inputs):
        latent = inputs["latent_image"]
        inputs["latent_image"] = graph.add("Hold", latent=latent, folder=str(folder), step="pass")

    graph = text_to_image("small_sdxl", [COMPILE], cfg=1.0, edit=edit)
    batches.paint(folder / "local.png", 5)
    graph.add("SaveImage", images=graph.add("LoadImage", image=""), filename_prefix="")
    return graph


def logs(folder):
    return [path.read_text("utf-8", "replace") for path in folder.glob("comfyui-worker-*.log")]


def latent(folder, record):
    return load_file(folder / record["files"][0]["name"])["latent_tensor"]


@pytest.fixture(scope="module")
def story(tmp_path_factory, model_folder):
    """Two workers are ready while the store is empty. Later one is killed in a job."""
    folder = tmp_path_factory.mktemp("ray")
    seen = SimpleNamespace(folder=folder, out=folder / "out", store=folder / "store")
    seen.start = batches.to_start(folder / "base", model_folder, "--cpu")
    jobs = [{"step": "wait", "image": "local.png"}] * 8
    arguments = [*files(folder, held(folder), jobs), "--store", seen.store, "--ray", "--workers", 2]

    with trap() as (variables, was_called):
        process = batches.command(*arguments, *seen.start, env=variables)
        try:
            batches.held_at("wait1", 1, folder, process)
            processes.wait_until(
                lambda: sum("Starting server" in log for log in logs(seen.out)) == 2
            )
            (folder / "wait1.go").touch()
            victim, _ = batches.held_at("wait2", 2, folder, process)
            seen.family = psutil.Process(process.pid).children(recursive=True)
            seen.sockets, seen.commands = [], []
            for member in (psutil.Process(process.pid), *seen.family):
                with suppress(psutil.NoSuchProcess):  # such as a compiler
                    seen.sockets += member.net_connections()
                    seen.commands.append(" ".join(member.cmdline()))
            seen.tokens = [k for k in psutil.Process(victim).environ() if "RAY_AUTH" in k]
            psutil.Process(victim).parent().kill()
            processes.wait_until(lambda: processes.is_gone(victim))
            batches.held_at("wait2", 3, folder, process)  # the restarted worker has finished a job
            seen.family += psutil.Process(process.pid).children(recursive=True)
            (folder / "wait2.go").touch()
            seen.summary = batches.summary(process)
        finally:
            process.kill()
        seen.called_out = was_called()
    return seen


def test_a_region_is_compiled_once_and_the_other_worker_loads_it(story):
    assert sorted(log.count("Warmstart: compiled") for log in logs(story.out)) == [0, 1]
    counters = [worker["counters"] for worker in story.summary["workers"]]
    assert len(counters) == 2 and all(c["eager_calls"] == 0 < c["compiled_calls"] for c in counters)
    assert all(c["compiles"] + c["cache_loads"] == 1 for c in counters)
    assert len(prune.entries(Store(story.store))) == 1


def test_a_killed_worker_loses_no_job_and_duplicates_none(story):
    records = results(story.out)
    assert [(r["job"], r["status"]) for r in records] == [(n, "done") for n in range(1, 9)]
    assert len(list(story.out.glob("*.latent"))) == 8
    processes.wait_until(lambda: all(processes.is_gone(p.pid) for p in story.family), 30)


def test_a_picture_does_not_depend_on_the_worker(story, cpu_server):
    records = results(story.out)
    first, *others = (latent(story.out, record) for record in records)
    assert {record["worker"] for record in records} == {"worker 1", "worker 2"}
    assert all(torch.equal(first, other) for other in others)
    assert error(first, cpu_server.run(text_to_image("small_sdxl", cfg=1.0)).latent) < 1e-4


def test_each_worker_gets_a_local_picture(story):
    pictures = list(story.out.glob("*_local_*.png"))
    assert [Image.open(path).getpixel((0, 0)) for path in pictures] == [(0, 0, 5)] * 8


def test_nothing_leaves_loopback(story):
    def is_loopback(address):
        ip = ipaddress.ip_address(address.ip)
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback

    assert sum(s.status == psutil.CONN_LISTEN for s in story.sockets) >= 8
    assert [
        s for s in story.sockets if not all(map(is_loopback, filter(None, (s.laddr, s.raddr))))
    ] == []
    assert not story.called_out and story.tokens == []
    assert all("--disable-frontend" in c for c in story.commands if "dashboard.py" in c)


def test_an_existing_cluster_needs_its_token_and_gets_the_stores_code(story, tmp_path):
    with trap() as (variables, was_called), processes.python(CLUSTER, env=variables) as cluster:
        try:
            address, token = cluster.stdout.readline().split()
            arguments = [
                *files(tmp_path, held(tmp_path), [{"image": "local.png"}]),
                "--store",
                story.store,
            ]
            arguments += ["--ray", address, *story.start]
            variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            wrong = batches.command(*arguments, env=variables | {"RAY_AUTH_TOKEN": "wrong"})
            assert "token" in batches.summary(wrong, status=1)["error"]
            right = batches.command(*arguments, env=variables | {"RAY_AUTH_TOKEN": token})
            (worker,) = batches.summary(right)["workers"]
            assert cluster.poll() is None and not was_called()
        finally:
            cluster.terminate()
    assert worker["counters"]["compiles"] == 0 < worker["counters"]["compiled_calls"]
    before, now = (latent(out, results(out)[0]) for out in (story.out, tmp_path / "out"))
    assert torch.equal(before, now)
