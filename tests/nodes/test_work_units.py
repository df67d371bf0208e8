"""ComfyUI's MultiGPU work units, with its real threads. Both of its devices are the one CPU."""

import threading

import comfy.model_management
import comfy.multigpu
import comfy.sample
import comfy.sd
import pytest
import torch

from plugin.nodes.attach import sampler
from support.comfyui.workflows import error
from support.marks import on_request
from support.simulated import interpreted
from warmstart.base.options import Options
from warmstart.regions.variant import Variant
from warmstart.threads.turn import Turn

DEVICES = [torch.device("cpu"), torch.device("cpu", 1)]


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A tensor is never on cpu:1, so the engine is told of the CPU, with a turn for each thread."""
    own, turns, host = interpreted.engine(tmp_path, monkeypatch), {}, sampler.ComfyHost.__init__

    def on_cpu(self, *given):
        host(self, *given)
        self.device = self.weights.device = DEVICES[0]

    monkeypatch.setattr("plugin.nodes.comfyui.services.services._engine", own)
    monkeypatch.setattr(own, "turn", lambda _: turns.setdefault(threading.get_ident(), Turn(1.0)))
    monkeypatch.setattr(sampler.ComfyHost, "__init__", on_cpu)
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda **_: DEVICES)
    yield own
    comfy.model_management.unload_all_models()


@torch.inference_mode()  # as in ComfyUI, whose threads for the devices are not in it
def sample(model, width):
    seeded = torch.Generator().manual_seed(0)
    positive, negative = (
        [[torch.randn(1, 77, width, generator=seeded), {"pooled_output": torch.ones(1, 768)}]]
        for _ in range(2)
    )
    noise = torch.randn(1, 16 if width == 4096 else 4, 8, 8, generator=seeded)
    return comfy.sample.sample(
        model, noise, 3, 5.0, "euler", "simple", positive, negative, noise * 0, disable_pbar=True
    )


@pytest.mark.parametrize(
    ("name", "width"),
    [("small_sd15_other", 768), pytest.param("small_flux", 4096, marks=on_request)],
)
def test_each_devices_thread_runs_compiled(engine, model_folder, monkeypatch, name, width):
    threads, execute = set(), Variant.execute
    monkeypatch.setattr(
        Variant, "execute", lambda *it: threads.add(threading.current_thread()) or execute(*it)
    )
    with torch.inference_mode():
        model = comfy.sd.load_diffusion_model(
            str(model_folder / "diffusion_models" / f"{name}.safetensors")
        )
        expected, options = sample(model, width), Options.resolve("before_sampling")
        sample(sampler.attach(model, options, None), width)  # which leaves its copies behind
        before = sampler.attach(comfy.multigpu.create_multigpu_deepclones(model, 2), options, None)
        after = comfy.multigpu.create_multigpu_deepclones(sampler.attach(model, options, None), 2)
    for spread in (before, after):
        threads.clear()
        assert error(sample(spread, width), expected) < 1e-4
        status = engine.snapshot()
        assert len(threads) == 2 and threading.main_thread() not in threads
        assert status["counters"]["eager_calls"] == 0 and not status["messages"], status
