"""A batch's contact sheet, and its workflows beside what the real frontend makes of them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from support import PACK_FOLDER, comfyui_path
from support.comfyui import batches, exports, templates
from support.comfyui.browser import SCREENSHOTS, open_frontend
from support.comfyui.server import Server
from support.comfyui.workflows import lora, text_to_image
from warmstart import cli
from warmstart.batch.graph import files
from warmstart.batch.graph.workflow import Workflow

#: The folder `templates` of the package comfyui-workflow-templates-json.
OFFICIAL = os.environ.get("COMFYUI_TEMPLATES")
PACK = PACK_FOLDER / "rgthree-comfy"
HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {/* data */} &amp;'


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    base, packs = tmp_path_factory.mktemp("batches"), [PACK] * PACK.is_dir()
    with Server(base, model_folder, "--cpu", packs=packs, api_nodes=bool(OFFICIAL)) as running:
        yield running


@pytest.fixture(scope="module")
def frontend(server):
    with open_frontend(server) as opened:
        yield opened


@pytest.fixture(scope="module")
def types(server):
    return server.request("/object_info")


@pytest.fixture
def run(server):
    def run(*arguments, status=0):
        url = f"http://127.0.0.1:{server.port}"
        assert cli.main(["run", *map(str, arguments), "--server", url]) == status

    return run


@pytest.fixture
def visit(frontend, tmp_path):
    """Opens the sheet as a client does: from a copy of the folder, and offline."""
    context, problems = frontend.page.context.browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda it: it.url.startswith(("file:", "data:")) or problems.append(it.url))

    def visit():
        page.goto(Path(shutil.move(tmp_path / "out", tmp_path / "sent #1"), "index.html").as_uri())
        return page

    yield visit
    context.close()
    assert problems == []


def test_the_sheet_shows_a_grid_with_its_axes_values_and_failures(run, visit, tmp_path):
    jobs = [{"name": HOSTILE, "SKU": 2**64 - 1}, {"name": "tall", "height": 32}]
    axes = "--each", "color=16711680,255", "--each", "width=16,-1,24"
    run(*batches.files(tmp_path, batches.squares(), jobs), *axes, status=1)
    page = visit()
    expect(page.locator("#counts")).to_have_text("8 done, 4 failed")
    expect(page.locator("thead th div")).to_have_text(["16", "-1", "24"])
    expect(page.locator("tbody th").first.locator("div")).to_have_text([HOSTILE, "16711680"])
    expect(page.locator("dl").first).to_have_text(f"SKU{2**64 - 1}color16711680width16")
    expect(page.locator("td:nth-child(3) .failed")).to_have_count(4)
    expect(page.locator(".failed").first).to_contain_text("smaller than min")
    page.screenshot(path=SCREENSHOTS / "contact-sheet.png")
    sizes = "all => Promise.all(all.map(it => it.decode().then(() => it.naturalWidth)))"
    assert page.locator("tbody tr").first.locator("img").evaluate_all(sizes) == [16, 24]
    assert page.title() == "jobs" and page.locator("img").count() == 8

    page.get_by_label("Across").select_option("color")
    expect(page.locator("tbody tr").nth(5).locator("figcaption")).to_have_text(
        ["9 tall", "12 tall"]
    )
    page.get_by_label("Show").select_option("failed")
    page.get_by_label("Search").fill("TALL")
    expect(page.locator("figcaption")).to_have_text(["8 tall", "11 tall"])


def test_the_sheet_plays_videos_and_has_pages(run, visit, tmp_path):
    graph = batches.squares(64)
    graph["1"]["inputs"]["batch_size"] = 4
    video = {"images": ["1", 0], "filename_prefix": "", "codec": "vp9", "fps": 4, "crf": 30}
    graph["2"] = {"class_type": "SaveWEBM", "inputs": video}
    run(*batches.files(tmp_path, graph, [{}, *[{"color": "x"}] * 200]), status=1)
    page = visit()
    assert page.locator("video").evaluate("it => it.play().then(() => it.videoWidth)") == 64
    page.get_by_role("button", name="Next").click()
    expect(page.locator("figcaption")).to_have_text(["201"])


def drop(frontend, path):
    opening = (
        "bytes => app.handleFile(new File([new Uint8Array(bytes)], 'a.png', {type: 'image/png'}))"
    )
    frontend.page.evaluate(opening, list(path.read_bytes()))
    return frontend.prompt()


def test_a_result_can_be_dragged_back_in_and_run_again(run, frontend, tmp_path):
    graph = batches.squares()
    graph["1"]["inputs"]["width"] = graph.add("PrimitiveInt", value=16)
    graph.add("CLIPTextEncode", text="{a|b}")
    frontend.load(graph)
    saved = frontend.saved() | {"groups": [{"title": "Mine", "bounding": [0, 0, 99, 99]}]}
    job = {"color": 77, "1.width": 24, "4.text": '{"a": 1}'}
    run(*batches.files(tmp_path, saved, [job]))
    (picture,) = (tmp_path / "out").glob("*.png")
    prompt = drop(frontend, picture)
    assert prompt["1"]["inputs"] == {"width": 24, "height": 8, "batch_size": 1, "color": 77}
    assert prompt["4"]["inputs"]["text"] == job["4.text"]
    assert frontend.saved()["groups"][0]["title"] == "Mine"

    run(picture, "--set", "height=16", "--output", tmp_path / "again")
    assert batches.colors(tmp_path / "again") == [77]
    assert drop(frontend, next(tmp_path.glob("again/*.png")))["1"]["inputs"]["height"] == 16


@pytest.mark.skipif(not PACK.is_dir(), reason="COMFYUI_PACKS has no rgthree-comfy")
def test_power_lora_loader_is_converted_and_applies_its_slots(run, frontend, types, tmp_path):
    slot = {"on": True, "lora": "small_lora.safetensors", "strength": 1}
    frontend.load(text_to_image(nodes=[("Power Lora Loader (rgthree)", {"lora_1": slot})]))
    saved = frontend.saved()
    assert (
        exports.ours(saved, types)["2"]["inputs"]["lora_1"]
        == frontend.prompt()["2"]["inputs"]["lora_1"]
    )
    job = {"strength": 0.5, "lora_2": "small_lora_other"}
    run(*batches.files(tmp_path, saved, [job]))
    stock = text_to_image(nodes=[lora(strength=0.5), lora("small_lora_other")])
    (ours,) = (tmp_path / "out").glob("*.latent")
    assert load_file(ours)["latent_tensor"].equal(frontend.server.run(stock).latent)


def compared(frontend, types, paths):
    """The names of those that agree with the frontend's export. Others must be refused."""
    agreeing = []
    for path in paths:
        try:
            ours = exports.ours(layout := files.read(path).layout, types)
        except ValueError as refusal:
            assert "node " in str(refusal) or "is not a workflow" in str(refusal), path.name
            continue
        if all(spec["class_type"] in types for spec in ours.values()):
            real = exports.export(frontend, layout)
            assert exports.essence(ours, types) == exports.essence(real, types), path.name
            agreeing.append(path.stem)
    return agreeing


def test_subgraphs_and_custom_combos_are_converted_as_the_frontend_does(frontend, types):
    names = "Text to Image (Ernie Image)", "Image Edit (Bernini-R)", "Text to Audio (ACE-Step 1.5)"
    paths = [comfyui_path() / "blueprints" / f"{name}.json" for name in names]
    paths += [templates.FOLDER / "SDXL with ControlNet.json"]
    assert len(compared(frontend, types, paths)) == len(paths)


@pytest.mark.skipif(not OFFICIAL, reason="COMFYUI_TEMPLATES is not set")
def test_every_official_template_is_converted_as_the_frontend_does_or_refused(frontend, types):
    paths = [*Path(OFFICIAL).glob("*.json"), *comfyui_path().glob("blueprints/*.json")]
    frontend.page.evaluate("() => { app.canvas.pause_rendering = true }")
    agreeing = compared(frontend, types, paths)
    print(f"{len(agreeing)} agree")
    assert len(agreeing) > len(paths) / 2


@pytest.mark.skipif(not OFFICIAL, reason="COMFYUI_TEMPLATES is not set")
def test_the_short_names_work_on_nearly_all_official_templates(types):
    texts = ("text", "prompt", "tags", "positive_prompt", "prompt_text", "clip_l", "t5xxl")
    names = {
        "prompt": texts,
        "seed": ("seed", "noise_seed"),
        "width": ["width"],
        "height": ["height"],
    }
    works = {name: [] for name in names}
    for path in Path(OFFICIAL).glob("*.json"):
        try:
            workflow = Workflow(files.read(path), types)
        except ValueError:
            continue
        used = [it for it in workflow.inputs.all if not workflow.inputs.is_unused((it,))]
        used = [it for it in used if it.kind != "STRING" or it.settings.get("multiline")]
        for name, own in names.items():
            if any(target.name.rpartition(".")[2] in own for target in used):
                works[name].append(len(workflow.inputs.called(name)) == 1)
    print(json.dumps({name: f"{sum(found)} of {len(found)}" for name, found in works.items()}))
    assert all(sum(found) >= 0.95 * len(found) > 0 for found in works.values())
