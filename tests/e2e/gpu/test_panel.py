"""What the panel shows of a GPU, read while steps are being captured and replayed."""

import asyncio

import aiohttp
import pytest

from support import card
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, text_to_image

pytestmark = pytest.mark.gpu


async def watching(server, work, shown=None):
    """Runs `work` beside an open panel. Returns its result and each reading of the first card.

    `shown` gets all that the panel is told.
    """
    address, readings = f"http://127.0.0.1:{server.port}/ws?clientId=panel", []

    async def listen(socket):
        async for message in socket:
            if message.type == aiohttp.WSMsgType.TEXT and message.json()["type"] == "warmstart":
                readings.extend(message.json()["data"].get("memory", ())[:1])
                if shown is not None:
                    shown.update(message.json()["data"])

    async with aiohttp.ClientSession() as session, session.ws_connect(address) as socket:
        await socket.receive()
        listener = asyncio.create_task(listen(socket))
        server.request("/warmstart/watch", {"client_id": "panel", "panel": True})
        result = await asyncio.to_thread(work)
        await asyncio.sleep(2)
        listener.cancel()
    return result, readings


def own_report(server):
    return next(m for m in server.status()["models"] if m["file"] == "small_sd15.safetensors")


def test_panel_reads_vram_and_times_without_disturbing_a_graph(server, compare):
    steps, settings = 200, {"width": 320, "height": 320}

    def work():
        compare(steps=40, tolerance=5e-2, **settings)
        return server.run(text_to_image(nodes=[COMPILE], steps=steps, **settings))

    result, readings = asyncio.run(watching(server, work))
    print("the last reading:", readings[-1] | {"history": None})
    assert result.counted["replays"] > steps / 2
    assert "capture failed" not in server.log()
    assert "panel could not be updated" not in server.log()
    assert all(sum(r["parts"].values()) == r["total"] for r in readings if r["parts"])
    parts = readings[-1]["parts"]
    assert min(parts["weights"], parts["warmstart"], parts["free"]) > 0
    free = card.pynvml.nvmlDeviceGetMemoryInfo(card.handle()).free
    assert abs(parts["free"] - free) < card.GIB

    def row():
        return next(
            r for r in own_report(server)["times"] if "320\N{MULTIPLICATION SIGN}320" in r["what"]
        )

    job = server.request("/warmstart/measure", {"id": row()["id"]})
    assert "execution_success" in server.history(server.request("/prompt", job)["prompt_id"])[1]
    print(row(), f"in a job of {1000 * result.running / steps:.2f} ms a step")
    assert 0 < row()["milliseconds"] < 1000 * result.running / (steps / 2)
    assert row()["eager_milliseconds"] > 0

    compare(**settings)
    server.run(text_to_image(nodes=[COMPILE], steps=40, **settings))
    assert own_report(server)["graphs"] > 0
    assert server.request("/warmstart/free", {})["bytes"] > 0
    server.wait_until(lambda: own_report(server)["graphs"] == 0, "the graphs to go", 10)
    compare(**settings)


def test_first_session_counts_its_compiles_is_measured_and_is_compared(tmp_path, model_folder):
    def job(*nodes):
        workflow = text_to_image(
            nodes=[COMPILE, *nodes], width=256, height=256, steps=20, decode="picture"
        )
        decode = workflow[workflow.find("VAEDecode")]["inputs"]
        decode["vae"] = workflow.add("WarmstartVaeSpeedup", vae=decode["vae"])
        return workflow

    def side_job(route, body):
        body = server.request(f"/warmstart/{route}", body)
        server.finished(server.request("/prompt", body)["prompt_id"])

    def work():
        server.run(job())
        server.wait_until(lambda: not server.status()["compiling"], "the compiles")
        report = own_report(server)
        print(report["compile_history"])
        assert len(report["compile_history"]) == report["compiles_total"] > 1
        for _ in range(4):
            last = server.run(job())
            server.wait_until(lambda: not server.status()["compiling"], "the compiles")
        assert last.counted["replays"] > 0
        side_job("measure", {"id": own_report(server)["times"][-1]["id"]})
        print([model["times"] for model in server.status()["models"]])
        assert own_report(server)["times"][-1]["eager_milliseconds"] > 0
        side_job("compare", {"prompt": job(("WarmstartApproximateModel", {"level": "light"}))})
        return server.run(job())

    shown = {}
    with Server(tmp_path, model_folder, env={"WARMSTART_WHEN": "background"}) as server:
        after, _ = asyncio.run(watching(server, work, shown))
        print({name: shown[name] for name in ("job", "saved", "comparison")}, server.status())
        assert after.counted["replays"] > 0
        assert [it["psnr"] is None for it in shown["comparison"]["results"]] == [True] + [False] * 3
