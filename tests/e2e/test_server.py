"""The node as the server shows it: its schema, the status, progress, cancels and restarts."""

import asyncio
import struct

import aiohttp
import psutil
import pytest
import torch

from support.comfyui.scenarios import patch
from support.comfyui.server import JobFailed, Server
from support.comfyui.workflows import COMPILE, error, text_to_image
from support.processes import is_gone, wait_until


def test_node_keeps_its_released_interface(cpu_server):
    info = cpu_server.request("/object_info/WarmstartCompileModel")["WarmstartCompileModel"]
    assert (info["input_order"]["required"], info["input_order"]["optional"]) == (
        ["model"],
        ["when", "precision"],
    )
    assert (info["display_name"], info["output"]) == ("Compile Model", ["MODEL"])
    when = info["input"]["optional"]["when"][1]
    assert (when["options"], when["default"]) == (["auto", "before_sampling", "background"], "auto")


@pytest.mark.parametrize(
    ("node", "required", "optional", "outputs"),
    [
        (
            "WarmstartSwitchLora", ["model", "lora_name"],
            ["clip", "strength_model", "strength_clip"], ["MODEL", "CLIP"],
        ),
        ("WarmstartCompileControlNet", ["control_net"], ["when"], ["CONTROL_NET"]),
    ],
)  # fmt: skip
def test_other_nodes_keep_their_released_interface(cpu_server, node, required, optional, outputs):
    info = cpu_server.request(f"/object_info/{node}")[node]
    order = info["input_order"]
    assert (order["required"], order["optional"], info["output"]) == (required, optional, outputs)


def test_unknown_choice_is_refused_by_name(cpu_server):
    with pytest.raises(JobFailed, match="when: 'never'"):
        cpu_server.run(text_to_image(nodes=[(COMPILE[0], {"when": "never"})]))


def test_restart_traces_and_compiles_nothing(compare, store, model_folder, tmp_path):
    before = {model: compare(model).latent for model in ("small_sd15", "small_flux")}
    # Another folder name, and a locale that is not UTF-8.
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    env |= {"WARMSTART_CACHE_DIR": store, "WARMSTART_WHEN": ""}
    with Server(tmp_path, model_folder, "--cpu", env=env, folder_name="warmstart") as server:
        assert server.status()["models"] == []
        assert not any(server.status()["counters"].values())
        load = ("WarmstartLoadCompiledCache", {"cache": "auto"})
        with pytest.raises(JobFailed, match="Other"):  # so no sampler runs
            stop = (load[0], {"cache": "Other", "on_miss": "stop"})
            server.run(text_to_image("small_flux", [load, stop]))
        assert server.status()["counters"]["cache_loads"] >= 2
        for model, latent in before.items():
            ahead = model == "small_flux"
            result = server.run(text_to_image(model, [load if ahead else COMPILE]))
            assert torch.equal(result.latent, latent)
            assert result.counted["compiled_calls"] > 0 == result.counted["eager_calls"]
            assert (result.counted["cache_loads"] == 0) == ahead
            assert result.counted["traces"] == result.counted["compiles"] == 0


def test_cancel_stops_a_long_step_within_a_block(cpu_server, compare):
    compare()
    slow = ("Meddle", {"kind": "slow_blocks", "amount": 3.0, "from_step": 0})
    job = cpu_server.queue(text_to_image(nodes=[slow, COMPILE]))
    cpu_server.wait_until(lambda: cpu_server.log().count("block started") == 2, "the second block")
    cpu_server.request("/interrupt", {})
    assert "execution_interrupted" in cpu_server.history(job)[1]
    assert cpu_server.log().count("block started") == 2  # of 7
    compare()


async def cancel_once_it_compiles(server, workflow):
    """Listens as the frontend does. Returns the job and the texts sent to each node."""
    texts = []
    address = f"http://127.0.0.1:{server.port}/ws?clientId=listener"
    async with aiohttp.ClientSession() as session, session.ws_connect(address) as socket:
        job = server.queue(workflow, "listener")
        async for message in socket:
            if message.type == aiohttp.WSMsgType.BINARY:
                _, length = struct.unpack_from(">II", message.data)
                texts.append(
                    (message.data[8 : 8 + length].decode(), message.data[8 + length :].decode())
                )
                if texts[-1][1].endswith(": 1 s"):
                    assert server.status()["compiling"] == 1
                    server.request("/interrupt", {})
            elif message.json()["type"] in (
                "execution_interrupted",
                "execution_success",
                "execution_error",
            ):
                return job, texts


def test_first_use_shows_progress_can_be_cancelled_and_can_go_on_in_the_background(
    model_folder, tmp_path
):
    with Server(tmp_path, model_folder, "--cpu", env={"WARMSTART_WHEN": ""}) as server:
        plain = server.run(text_to_image("small_flux")).latent
        workflow = text_to_image("small_flux", [(COMPILE[0], {"when": "before_sampling"})])
        job, texts = asyncio.run(cancel_once_it_compiles(server, workflow))
        assert "execution_interrupted" in server.history(job)[1]
        assert {node for node, _ in texts} == {workflow.find(COMPILE[0])}
        assert "Compiling DoubleStreamBlock" in texts[1][1]
        assert "Stopped" in texts[-1][1]
        children = psutil.Process(server.process.pid).children
        server.wait_until(lambda: not children(), "the compile process to end", 60)
        assert server.status()["counters"]["compiles"] == 0
        assert torch.equal(server.run(text_to_image("small_flux")).latent, plain)

        # With the default, and with no pause between the jobs.
        jobs = [server.queue(text_to_image("small_flux", [COMPILE])) for _ in range(2)]
        first = server.run(text_to_image("small_flux", [COMPILE]))
        assert all("execution_success" in server.history(job)[1] for job in jobs)
        assert torch.equal(first.latent, plain)
        server.wait_until(lambda: server.status()["compiling"] == 0, "the compiles")
        assert server.status()["counters"]["traces"] == 3  # with the one that was cancelled
        server.wait_until(lambda: not children(), "the compile process to end", 60)
        second = server.run(text_to_image("small_flux", [COMPILE]))
        assert (second.counted["compiled_calls"], second.counted["eager_calls"]) == (8, 0)
        assert error(second.latent, plain) < 1e-4
        assert len(list((tmp_path / "user" / "__warmstart").rglob("*.bin"))) == 2

        unet = server.run(text_to_image(nodes=[adapter := patch("adapter")(1.0), COMPILE]))
        assert unet.counted["compiled_calls"] == 0 < unet.counted["kernel_calls"]  # none is built
        assert error(unet.latent, server.run(text_to_image(nodes=[adapter])).latent) < 1e-4
        server.wait_until(lambda: server.status()["counters"]["traces"] == 4, "a patched block")
        assert "no other process" not in server.log()
        workers = server.wait_until(children, "a compile process")
    wait_until(lambda: all(is_gone(worker.pid) for worker in workers), 10)  # after a SIGKILL


def test_without_a_cpp_compiler_the_job_finishes_with_one_message(model_folder, tmp_path):
    with Server(tmp_path, model_folder, "--cpu", env={"CXX": "no-such-compiler"}) as server:
        plain = server.run(text_to_image()).latent
        for _ in range(2):
            result = server.run(text_to_image(nodes=[COMPILE]))
            assert error(result.latent, plain) < 1e-4
        assert result.counted["kernel_calls"] > 0 == result.counted["compiled_calls"]
        assert server.log().count("Warmstart: ") == server.log().count("no C++ compiler") == 1
