"""Our nodes and ComfyUI's dynamic VRAM in this process, on a simulated card."""

from functools import partial

import comfy.model_patcher
import comfy.ops
import folder_paths
import pytest
import torch

from plugin.nodes.comfyui.compat import capabilities
from plugin.nodes.comfyui.services import services
from support.comfyui.jobs import Jobs
from support.simulated.graphs import simulated_graphs
from support.simulated.vram import simulated_vram
from warmstart.runtime.engine import Engine


@pytest.fixture(scope="session")
def shared_engine(store):
    """It uses the servers' store, where their tests leave all the code that these need."""
    return Engine(store)


@pytest.fixture(autouse=True)
def installed(shared_engine, model_folder, monkeypatch):
    monkeypatch.setattr(services, "_engine", shared_engine)
    monkeypatch.setenv("WARMSTART_WHEN", "before_sampling")
    loras = [str(model_folder / "loras")], {".safetensors"}
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", loras)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})


@pytest.fixture(autouse=True)
def turned_off(monkeypatch):
    """Tells the names of the capabilities that are off. Each test begins with none tried."""
    monkeypatch.setattr(capabilities, "off", {})
    monkeypatch.setattr(capabilities, "_confirmed", set())
    return lambda: {capability.name for capability in capabilities.off}


@pytest.fixture
def card():
    with torch.inference_mode(), simulated_vram() as simulated:
        yield simulated


@pytest.fixture
def jobs_of(card, model_folder):
    return partial(Jobs, model_folder, card)


@pytest.fixture(
    params=[
        pytest.param(("small_flux", None), id="plain"),
        pytest.param(("small_flux", torch.float8_e4m3fn), id="fp8"),
        pytest.param(("small_flux", "scaled"), id="scaled"),
        pytest.param(("tiny_wan21", "convrot"), id="convrot"),
    ]
)
def each_file(request):
    """A model, and how it is stored."""
    return request.param


@pytest.fixture
def jobs(jobs_of):
    return jobs_of()


@pytest.fixture
def switch_then_evict(card, store, monkeypatch):
    """With graphs: the counts of a job after a switch, and of one that is evicted in every step."""

    def run(jobs):
        def evict(step):
            card.evict()
            jobs.weight_range.prioritize()

        with simulated_graphs():
            monkeypatch.setattr(services, "_engine", Engine(store))  # its code must load in here
            switched = jobs.check(0.5, 1.0, -0.7)
            evicted = jobs.run(jobs.model(0.5), evict)
        jobs.require(evicted, jobs.eager(0.5))
        return switched, evicted.counted

    return run


@pytest.fixture
def after_each_load(monkeypatch):
    """Gives ComfyUI's load more to do, as a later release might."""

    def extend(more):
        def load(patcher, *args, **kwargs):
            own(patcher, *args, **kwargs)
            more(patcher)

        own = comfy.model_patcher.ModelPatcherDynamic.load
        load.__module__ = own.__module__
        monkeypatch.setattr(comfy.model_patcher.ModelPatcherDynamic, "load", load)

    return extend


@pytest.fixture(autouse=True)
def count_comfyuis_work(card, after_each_load, monkeypatch):
    """Adds full `loads`, `merges`, and `fetches` of one layer or a `block` to the card's counts."""

    def fetch(layers, *args, **kwargs):
        card.counted.update(fetches=1, block_fetches=len(layers) > 1)
        return own_fetch(layers, *args, **kwargs)

    def merge(*args):
        card.counted["merges"] += 1
        return own_merge(*args)

    own_fetch = comfy.ops.cast_modules_with_vbar
    own_merge = comfy.model_patcher.LowVramPatch.__call__
    monkeypatch.setattr(comfy.ops, "cast_modules_with_vbar", fetch)
    monkeypatch.setattr(comfy.model_patcher.LowVramPatch, "__call__", merge)
    after_each_load(lambda _: card.counted.update(loads=1))
