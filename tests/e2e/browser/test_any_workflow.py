"""Speed up this workflow, on every official template and with other packs' ways of wiring."""

import json
import os
import re
import urllib.error
from pathlib import Path

import pytest

from support import PACK_FOLDER
from support.comfyui import exports, wiring
from support.comfyui.browser import open_frontend
from support.comfyui.server import Server
from warmstart.batch.graph.node_types import is_link

#: The folder `templates` of the package comfyui-workflow-templates-json.
OFFICIAL = os.environ.get("COMFYUI_TEMPLATES")
PACKS = [PACK_FOLDER / name for name in ("ComfyUI-KJNodes", "rgthree-comfy")]
HAS_PACKS = all(pack.is_dir() for pack in PACKS)
#: By our node: the names of the inputs that take its kind.
INPUTS = {
    "WarmstartCompileModel": r"model(_negative)?",
    "WarmstartVaeSpeedup": r"(\w+_)?vae",
    "WarmstartCompileControlNet": "control_net",
}
# The export has no class for a node that this ComfyUI is too old to have.
_PROMPT = """async () => {
    const random = Math.random
    Math.random = () => 0
    const {output} = await app.graphToPrompt().finally(() => Math.random = random)
    for (const [id, spec] of Object.entries(output)) {
        const enter = ({subgraph}, part) => subgraph.getNodeById(part)
        spec.class_type ??= id.split(':').reduce(enter, {subgraph: app.rootGraph}).type
    }
    return JSON.stringify(output)
}"""


def local_templates():
    """Those with a model, a VAE or a ControlNet."""
    paths = sorted(Path(OFFICIAL).glob("*.json")) if OFFICIAL else []
    wired = re.compile(rb'"type":\s*"(MODEL|VAE|CONTROL_NET)"')
    return [path for path in paths if wired.search(path.read_bytes())]


@pytest.fixture(scope="module")
def frontend(tmp_path_factory, model_folder):
    base = tmp_path_factory.mktemp("any")
    with (
        Server(base, model_folder, "--cpu", packs=PACKS * HAS_PACKS) as server,
        open_frontend(server) as opened,
    ):
        yield opened


_NAME = "for (const it of [Set, Get1, Get2]) it.widgets[0].value = 'm'"
WIRINGS = {
    "Set and Get": (
        "Unet>Set Get1>Compile>Sampler1 Get2>Sampler2", _NAME,
        "Unet>Compile>Sampler1 Unet>Compile>Sampler2", "Added Compile Model.",
    ),
    "Get in a subgraph": (
        "Unet>Set Get1>Compile>Sampler1 Get2>Sampler2 Unet>Sampler3",
        f"{_NAME}; fold(Get1, Compile, Sampler1, Get2, Sampler2)",
        "Unet>Compile>Sampler1 Unet>Compile>Sampler2 Unet>Compile>Sampler3",
        "Added Compile Model (2).",
    ),
    "a pipe": (
        "Unet>Context1>Context2>Sampler", "", "Unet>Compile>Context1>Context2>Sampler",
        "Added Compile Model.",
    ),
    "our node behind a pipe": (
        "Unet>Context1>Context2>Compile>Sampler1 Context2>Sampler2", "",
        "Unet>Context1>Context2>Compile>Sampler1 Unet>Context1>Context2>Compile>Sampler2",
        "Added Compile Model.",
    ),
    "another pack's compiler": ("Unet>TorchKJ>Sampler", "", "Unet>TorchKJ>Sampler", "left alone"),
}  # fmt: skip


@pytest.mark.skipif(not HAS_PACKS, reason="COMFYUI_PACKS lacks KJNodes or rgthree-comfy")
@pytest.mark.parametrize("name", WIRINGS)
def test_model_is_followed_through_the_nodes_of_other_packs(undrawn, name):
    wiring.check(undrawn, *WIRINGS[name])


@pytest.fixture(scope="module")
def sweeping(frontend):
    frontend.page.evaluate("() => { app.canvas.pause_rendering = true }")
    frontend.page.evaluate("() => { document.body.style.contentVisibility = 'hidden' }")
    frontend.set("Warmstart.SpeedUpEveryRun", True)
    return frontend


def prompt_of(ui):
    """Without the state of video players and 3D views, which changes as they load."""
    prompt = json.loads(ui.page.evaluate(_PROMPT))
    for spec in prompt.values():
        spec["inputs"] = {
            name: value
            for name, value in spec["inputs"].items()
            if name not in ("video-preview", "viewport_state") and type(value) is not dict
        }
    return prompt


def wires(prompt):
    """Each node's class and wires, as they would be if our nodes were taken out."""

    def source(link):
        spec = prompt[link[0]]
        if spec["class_type"] not in INPUTS:
            return link
        (earlier,) = filter(is_link, spec["inputs"].values())
        return source(earlier)

    return {
        node: (spec["class_type"], {k: source(v) for k, v in spec["inputs"].items() if is_link(v)})
        for node, spec in prompt.items()
        if spec["class_type"] not in INPUTS
    }


def passes(prompt, ours):
    """For each use of a model, how often each way from a loader to it passes our node."""

    def sources(spec, names):
        return [v[0] for k, v in spec["inputs"].items() if is_link(v) and re.fullmatch(names, k)]

    def counts(node):
        spec, kind = prompt[node], prompt[node]["class_type"]
        earlier = sources(spec, f"{INPUTS[ours]}|on_true|on_false")
        return {n + (kind == ours) for source in earlier for n in counts(source)} or {0}

    users = "Sampler(Advanced|Custom)?$|Guider$" if ours == "WarmstartCompileModel" else ""
    return {
        f"{node} from {source}": counts(source)
        for node, spec in prompt.items()
        if spec["class_type"] != ours and re.search(users, spec["class_type"])
        for source in sources(spec, INPUTS[ours])
    }


def complaints(server, prompt):
    """What ComfyUI has against a prompt. It lacks the model files, and so always has something."""
    try:
        answer = server.request("/prompt", {"prompt": prompt})
    except urllib.error.HTTPError as refusal:
        answer = json.load(refusal)
    errors = {node: it["errors"] for node, it in answer["node_errors"].items()}
    found = {(node, it["type"]) for node, all_of_them in errors.items() for it in all_of_them}
    return answer.get("error", {}).get("type"), found


@pytest.mark.skipif(not OFFICIAL, reason="COMFYUI_TEMPLATES is not set")
@pytest.mark.parametrize("path", local_templates(), ids=lambda path: path.stem)
def test_official_template_is_sped_up_once_stays_valid_and_is_restored(sweeping, path):
    ui = sweeping
    exports.export(ui, json.loads(path.read_text(encoding="utf-8")))
    before = prompt_of(ui)
    as_run = wiring.call(ui, "every_run", "asRun", before)
    assert wiring.press(ui).startswith("Added") == (as_run != before)
    after = prompt_of(ui)
    if after != before:
        wiring.undo(ui)  # at once, or a 3D view that has loaded would be a step of its own
        assert prompt_of(ui) == before
    assert wiring.call(ui, "every_run", "asRun", after) == after  # so nothing is left to add
    refused = complaints(ui.server, before)
    for changed in (after, as_run):
        assert wires(changed) == wires(before)
        for ours in INPUTS:
            assert {use: n for use, n in passes(changed, ours).items() if n != {1}} == {}
        assert complaints(ui.server, changed) == refused
    assert [error for error in ui.take_errors() if "extensions/warmstart" in error] == []
