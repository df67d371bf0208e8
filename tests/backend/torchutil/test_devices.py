"""Devices other than NVIDIA's, and the one module that asks any device about its memory."""

import ast
import json
import math
import re

import pytest
import torch

from support import CHECKOUT
from support.processes import python
from support.toys import Session, Stack, ToyHost, tokens
from warmstart import kernels
from warmstart.base.errors import Unsupported
from warmstart.host import memory
from warmstart.torchutil import devices, toolchain

SOURCES = [path for folder in ("backend", "nodes") for path in (CHECKOUT / folder).rglob("*.py")]
ON_A_PLUG_IN_DEVICE = """
import json
from pathlib import Path
import torch
from support.simulated import plug_in_device
from support.toys import Session, Stack, tokens
from warmstart import doctor
from warmstart.torchutil import devices
from warmstart.runtime.engine import Engine

def sample():
    with Session(Engine(Path(sys.argv[1])), plug_in_device.move(Stack())) as step:
        assert torch.equal(step(plug_in_device.upload(tokens())).in_ram, Stack()(tokens()))
    gpu = next(check for check in doctor.examine(None) if check.name == "GPU")
    return [*step.report.uncompiled], step.counted["traces"], gpu.state, gpu.detail

npu = devices.indexed(torch.device("npu"))
assert devices.accelerators()[-1] == npu == torch.device("npu:0")
devices.synchronize(npu), devices.empty_cache(npu)
assert (devices.free_bytes(npu), devices.cached_bytes(npu)) == (float("inf"), 0)
without = sample()
torch.npu.Scheduling = object  # a compiler that the compile process will not find
print(json.dumps([without, sample()]))
"""


def test_plug_in_device_gives_eagers_result_and_the_reason_with_no_compiler_or_a_broken_one(
    tmp_path,
):
    process = python(ON_A_PLUG_IN_DEVICE, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    without, broken = json.loads(process.communicate()[0])
    reason = "this torch has no compiler for npu devices"
    assert without == [[reason], 0, "warning", f"npu: models run uncompiled, since {reason}"]
    (reason,), traces, state, _ = broken
    assert (reason.startswith("compiling failed"), traces, state) == (True, 1, "ok"), reason


def test_device_without_a_compiler_runs_eagerly_and_the_status_says_why(engine):
    with Session(engine, Stack().to("meta")) as step:
        assert step(tokens(device="meta")).shape == tokens().shape
    assert (step.counted["eager_calls"], step.counted["traces"]) == (1, 0)
    assert "no compiler for meta devices" in engine.snapshot()["messages"][0]


def test_xpu_gets_regions_but_not_our_kernels_and_mps_gets_neither():
    xpu, mps = torch.device("xpu"), torch.device("mps")
    assert toolchain.missing_backend(xpu) is None
    assert "prototype" in toolchain.missing(mps)
    for device in (xpu, mps):
        with pytest.raises(Unsupported, match=f"not written for {device.type}"):
            kernels.load(device)


@pytest.mark.parametrize("kind", ["cpu", "meta"])
def test_memory_that_cannot_be_counted_stops_no_run_and_is_not_kept(kind):
    host = ToyHost(torch.device(kind))
    host.memory.make_room_for_compiler()
    assert host.memory.free() == math.inf
    assert host.memory.compilers_that_fit(0, idle=True) == 1
    assert not memory.under_pressure_while_idle(host.device)
    assert not host.memory.may_keep_between_runs()


@pytest.mark.gpu
def test_freed_memory_is_cached_until_the_cache_is_emptied():
    gpu, size = devices.indexed(torch.device("cuda")), 2**30
    torch.empty(size, dtype=torch.uint8, device=gpu)
    devices.synchronize(gpu)
    free, cached = devices.free_bytes(gpu), devices.cached_bytes(gpu)
    assert devices.reserved_bytes(gpu) >= cached >= size
    devices.empty_cache(gpu)
    assert devices.free_bytes(gpu) > free + size / 2
    assert devices.cached_bytes(gpu) < cached - size / 2


def test_only_the_devices_module_asks_for_memory_frees_it_or_waits_for_a_device():
    asking = re.compile(
        r"torch\.(cuda|xpu|mps|npu|accelerator)\.(\w*mem|empty_cache|synchronize|\w*_device\b"
        r"|device_count|get_device_prop)|from torch(\.| import )(cuda|xpu|mps|accelerator)\b"
    )
    found = [path for path in SOURCES if asking.search(path.read_text(encoding="utf-8"))]
    assert found == [CHECKOUT / "backend" / "torchutil" / "devices.py"]


def test_each_new_tensor_names_its_device():
    making = re.compile(r"torch\.(empty|empty_strided|zeros|ones|full|randn?|arange|(as_)?tensor)")
    for path in SOURCES:
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and making.fullmatch(ast.unparse(call.func)):
                assert "device" in {word.arg for word in call.keywords}, (path, call.lineno)
