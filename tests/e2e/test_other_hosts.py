"""On a ComfyUI that we have never seen, the picture stays right and only one part goes off."""

import itertools
import os
import re
from pathlib import Path

import pytest

from plugin.nodes.comfyui.compat import Capability
from support import CHECKOUT, host_names
from support.comfyui.server import Server
from support.comfyui.workflows import (
    COMPILE,
    Workflow,
    error,
    lora,
    stock,
    switch,
    text_to_image,
    with_controlnet,
)

FOR_VAES = {f"attach/{file.stem}" for file in (CHECKOUT / "nodes" / "attach").glob("vae*.py")}
#: By the file that uses a name, what may go off with it. Other files must cope without.
NEEDS = {
    "attach/controlnet": "CONTROLNET",
    "attach/kept_memory": "KEEPING",
    "attach/prompts": "PROMPTS",
    "attach/sampler": "SAMPLING SWITCHING",
    **dict.fromkeys(FOR_VAES, "VAE"),
    "comfyui/jobs": "PROGRESS",
    "panel/lost": "PROGRESS",
    "host/background": "BACKGROUND",
    "host/jobs": "CANCELLING",
    "host/memory": "MAKING_ROOM",
    "lora/apply": "LORA_FILES",
    "lora/cache": "LORA_FILES",
    "lora/files": "LORA_FILES",
    "lora/match": "LORA_FILES",
    "lora/refill": "SWITCHING",
    "weights/casts": "BORROWING PINNING",
    "weights/formats": "FORMATS",
    "weights/pinning": "PINNING MAKING_ROOM",
    "weights/reload": "SKIPPING SWITCHING",
    "weights/uploads": "BLOCK_UPLOADS SWITCHING",
}
_PATCHER = "comfy.model_patcher.ModelPatcher"
METHODS = {
    f"{_PATCHER}.add_callback_with_key": {"attach/sampler"},
    f"{_PATCHER}.add_patches": {"lora/apply"},
    f"{_PATCHER}.add_wrapper_with_key": {"attach/sampler"},
    f"{_PATCHER}.clone": {"attach/sampler", "lora/apply"},
    f"{_PATCHER}.get_all_callbacks": {"weights/reload"},
    f"{_PATCHER}.get_free_memory": {"weights/pinning"},
    f"{_PATCHER}.get_wrappers": {"attach/sampler"},
    f"{_PATCHER}.remove_wrappers_with_key": {"attach/sampler"},
    f"{_PATCHER}Dynamic.is_dynamic": {"attach/sampler", "weights/pinning"},
    "comfy.model_base.BaseModel.get_dtype_inference": {"attach/sampler"},
    "comfy.model_base.BaseModel.memory_required": {"attach/sampler"},
    "comfy.model_management.loaded_models": {
        "attach/controlnet",
        "attach/kept_memory",
        "host/memory",
        "panel/lost",
    },
    "comfy.model_prefetch.cleanup_prefetched_modules": {"weights/uploads"},
    "comfy.ops.cast_bias_weight": {"lora/refill", "weights/uploads", "weights/casts"},
    "comfy.ops.linear_input_act": {"weights/formats"},
    "comfy.sd.VAE.vae_output_dtype": {"attach/vae"},
}
#: Without these, no block of the job can be compiled.
FOR_BLOCKS = ("uncast_bias_weight", "BasicTransformerBlock")
#: These jobs fit, so tests/nodes/dynamic_vram/test_division.py changes what only streaming uses.
FOR_STREAMING = {"weights/offloaded", "weights/patches", "weights/pins", "weights/slotted"}
_numbers = itertools.count()


def cases():
    """Each function is removed and changed. Of the classes of one module, the first is removed."""
    names, seen = {}, set()
    for path, files in sorted(host_names.used().items()):
        whole = re.fullmatch(r"(.*?\.[A-Z]\w*|.*\.manual_cast)(\..*)?", path)
        names.setdefault(whole[1] if whole else path, set()).update(files)
    for path, files in (names | METHODS).items():
        module, _, name = path.rpartition(".")
        if any(other.startswith(f"{path}.") for other in names) or name == "ops":
            continue  # a module
        if files <= FOR_STREAMING:
            continue
        of_a_model = ".ldm." in path and files <= FOR_VAES
        if not (of_a_model and module in seen) and files != {"weights/layers"}:
            yield pytest.param(path, "removed", files, id=f"{path} removed")
        if name.islower() and not of_a_model and name != "disable_weight_init":
            yield pytest.param(path, "changed", files, id=f"{path} changed")
        seen.add(module)


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request, tmp_path_factory, model_folder, store):
    base, flags = tmp_path_factory.mktemp("hosts"), ["--cpu"] * (request.param == "cpu")
    with Server(base, model_folder, *flags, env={"WARMSTART_CACHE_DIR": store}) as running:
        running.tolerance, running.expected = 1e-4 if flags else 3e-2, {}
        for everything in (False, True):  # a trace would take a change for another pack's patch
            running.run(job(True, everything, 1.0))
        yield running


def job(nodes, everything, strength):
    """Flux with a LoRA, or with `everything` a UNet with a LoRA, a ControlNet and a VAE."""
    model, name = ("small_sd15", "small_lora") if everything else ("small_flux", "small_flux_lora")
    patches = [switch(name, strength), COMPILE] if nodes else [lora(name, strength)]
    graph = text_to_image(
        model, patches, edit=with_controlnet if everything else None, decode=everything
    )
    if everything:
        decode = graph[graph.find("VAEDecode")]["inputs"]
        if nodes:
            decode["vae"] = graph.add("WarmstartVaeSpeedup", vae=decode["vae"], measure=False)
        image = graph.add("ImageAsLatent", image=[graph.find("VAEDecode"), 0])
        graph[graph.find("SaveLatent")]["inputs"]["samples"] = image
    for spec in [spec for spec in graph.values() if spec["class_type"].startswith("Warmstart")]:
        name, link = next(iter(spec["inputs"].items()))
        spec["inputs"][name] = graph.add("Fresh", value=link, number=next(_numbers))
    return graph


def change(server, path, how):
    graph = Workflow()
    graph.add("Nothing", image=graph.add("ChangeHost", path=path, how=how, number=next(_numbers)))
    server.run(graph)


def run_and_compare(server, everything):
    """Two LoRAs in a row, so that a load is skipped and a switch is made."""
    for strength in (0.4, 1.0)[everything:]:
        if (key := (everything, strength)) not in server.expected:
            server.expected[key] = server.run(job(False, *key)).latent
        result = server.run(job(True, *key))
        assert error(result.latent, server.expected[key]) < server.tolerance
    messages = server.status()["messages"]
    off = {it.name for it in Capability if any(m.startswith(it.value) for m in messages)}
    return result.counted, off, messages


@pytest.mark.parametrize("everything", [False, True])
def test_nothing_goes_off_on_the_real_host(server, everything):
    change(server, "", "")
    counted, off, messages = run_and_compare(server, everything)
    assert not off and counted["eager_calls"] == 0 < counted["compiled_calls"], messages
    assert counted["vae_calls"] == everything


@pytest.mark.parametrize(("path", "how", "files"), list(cases()))
def test_only_the_part_that_needs_a_name_goes_off(server, path, how, files):
    of_unets = any(part in path for part in ("cldm", "diffusionmodules", "Transformer"))
    everything = of_unets or bool(files & {"attach/controlnet", *FOR_VAES})
    change(server, path, how)
    counted, off, messages = run_and_compare(server, everything)
    assert off <= {name for file in files for name in NEEDS.get(file, "").split()}, messages
    if not off & {"SAMPLING", "BORROWING"} and not path.endswith(FOR_BLOCKS):
        assert counted["compiled_calls"] > 0, messages
    if counted["eager_calls"] or not counted["compiled_calls"] or counted["vae_calls"] < everything:
        assert messages


@pytest.mark.skipif("COMFYUI_OLD" not in os.environ, reason="COMFYUI_OLD names no old ComfyUI")
def test_host_that_is_too_old(tmp_path, model_folder):
    with Server(tmp_path, model_folder, "--cpu", comfyui=Path(os.environ["COMFYUI_OLD"])) as old:
        ours = old.run(text_to_image(nodes=[switch(), COMPILE], edit=with_controlnet))
        plain = old.run(text_to_image(nodes=stock([switch()]), edit=with_controlnet))
        assert error(ours.latent, plain.latent) == 0 == ours.counted["compiled_calls"]
        assert "is too old" in old.log()
