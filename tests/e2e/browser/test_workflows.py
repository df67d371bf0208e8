"""Nodes, templates and OneDiff's workflows, with the plugin installed as a clone."""

import json
import re
import shutil
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import load_file

from support import comfyui_path, installs
from support.comfyui import templates, wiring
from support.comfyui.browser import open_frontend
from support.comfyui.server import Server
from support.comfyui.workflows import (
    COMPILE,
    Workflow,
    error,
    switch,
    text_to_image,
    with_controlnet,
)

APPROXIMATE = "WarmstartApproximateModel"
NODES = {
    APPROXIMATE: ("Approximate Model", "skip steps"),
    "WarmstartCompileModel": ("Compile Model", "accelerate"),
    "WarmstartLoadCompiledCache": ("Load Compiled Cache", "load engine"),
    "WarmstartSwitchLora": ("Switch LoRA", "swap lora"),
    "WarmstartVaeSpeedup": ("VAE Speedup", "fast decode"),
    "WarmstartCompileControlNet": ("Compile ControlNet", "speed up controlnet"),
}
OLD_IDS = ("ModelSpeedup", "VaeSpeedup", "ControlnetSpeedup", "OneDiffCheckpointLoaderSimple")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder, store):
    base = tmp_path_factory.mktemp("clone")
    installs.clone(base / "custom_nodes" / "warmstart", base)
    templates.provide_models(base / "models", model_folder)
    shutil.copytree(comfyui_path() / "input", base / "input")
    with Server(base, model_folder, "--cpu", env={"WARMSTART_CACHE_DIR": store}) as running:
        running.keep_compiler()
        yield running


@pytest.fixture(scope="module")
def frontend(server):
    def shrink(route):
        body = route.request.post_data_json
        route.continue_(post_data=json.dumps(body | {"prompt": templates.shrunk(body["prompt"])}))

    with open_frontend(server) as opened:
        opened.page.route(
            "**/api/prompt", lambda r: shrink(r) if r.request.post_data else r.continue_()
        )
        yield opened


def types(prompt):
    return sorted(spec["class_type"] for spec in prompt.values())


@contextmanager
def counting(server):
    before, counted = server.status()["counters"], {}
    yield counted
    counted.update((name, n - before[name]) for name, n in server.status()["counters"].items())


def expect_live_lines(ui, count):
    """By the widgets, since the frontend draws none on a workflow that is zoomed far out."""
    live = """count => count === app.rootGraph.nodes.flatMap(node => node.widgets ?? []).filter(
        widget => widget.name === 'warmstart_status' && widget.element.dataset.state !== 'starting'
    ).length"""
    ui.page.wait_for_function(live, arg=count)


def comfy_run(server, workflow, folder):
    """Returns how the counters rose."""
    (folder / "job.json").write_text(json.dumps(workflow), encoding="utf-8")
    where = ["--host", "127.0.0.1", "--port", server.port, "--where", "local"]
    with counting(server) as counted:
        installs.comfy("run", "--workflow", "job.json", *where, "--wait", cwd=folder, home=folder)
    return counted


@pytest.mark.parametrize("node_id", [*NODES, *OLD_IDS])
def test_node_has_tooltips_and_a_help_page(server, node_id):
    info = server.request(f"/object_info/{node_id}")[node_id]
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    assert all([info["description"], *info["output_tooltips"]])
    assert all(settings["tooltip"] for _, settings in inputs.values())
    assert all(inputs[name][1]["advanced"] for name in inputs.keys() & {"when", "measure"})
    assert info["deprecated"] == (node_id in OLD_IDS)
    page = server.base / "custom_nodes" / "warmstart" / "web" / "docs" / node_id / "en.md"
    assert page.read_text(encoding="utf-8").startswith(f"# {info['display_name']}\n")


@pytest.mark.parametrize("node_id", NODES)
def test_node_is_added_from_the_search_box_by_an_alias_and_shows_its_help(ui, node_id):
    title, alias = NODES[node_id]
    ui.page.evaluate("() => app.rootGraph.clear()")
    # With no delay both presses can get one timestamp, and then the frontend sees one click.
    ui.page.mouse.dblclick(500, 500, delay=20)
    ui.page.get_by_role("dialog").get_by_role("combobox").fill(alias)
    ui.page.get_by_test_id("result-item").filter(has_text=title).first.click()
    expect(ui.page.get_by_role("dialog")).to_have_count(0)
    ui.page.mouse.click(520, 520)
    expect(ui.page.locator(".ws-line:visible")).to_have_text("Waiting for a run")
    (added,) = ui.prompt().values()
    assert (added["class_type"], "warmstart_status" in added["inputs"]) == (node_id, False)
    ui.on_node(node_id, "app.canvas.selectItems([node])")
    ui.page.get_by_test_id("info-button").click()
    expect(ui.page.locator(".markdown-content h1")).to_have_text(title)
    ui.page.get_by_role("button", name="Toggle properties panel").click()


def test_workflow_saved_without_a_precision_gets_the_default(ui):
    workflow = templates.read("SD1.5")
    (node,) = (node for node in workflow["nodes"] if node["type"] == COMPILE[0])
    del node["inputs"][2:], node["widgets_values"][1:]
    ui.load(workflow)
    assert ui.prompt() == templates.read("SD1.5", templates.FOLDER / "api")


def test_templates_are_listed_with_their_pictures_and_open(ui):
    ui.page.locator(".templates-tab-button").click()
    ui.page.get_by_role("dialog").get_by_text("warmstart", exact=True).first.click()
    cards = ui.page.get_by_test_id(re.compile("^template-workflow-"))
    expect(cards).to_have_count(len(templates.NAMES))  # and so none of the API versions
    for name in templates.NAMES:
        card = ui.page.get_by_test_id(f"template-workflow-{name}")
        card.scroll_into_view_if_needed()
        expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)
    ui.screenshot("templates")
    ui.page.get_by_test_id("template-workflow-Wan 2.2").click()
    ui.page.wait_for_function("id => app.rootGraph.id === id", arg=templates.read("Wan 2.2")["id"])


@pytest.mark.parametrize("name", templates.NAMES)
def test_template_opens_and_runs_and_so_does_its_api_version(undrawn, name, tmp_path):
    ui = undrawn
    template = ui.server.request(f"/api/workflow_templates/warmstart/{quote(name)}.json")
    ui.load(template)
    assert ui.missing_nodes() == []

    api_version = templates.read(name, templates.FOLDER / "api")
    assert templates.comparable(ui.prompt()) == templates.comparable(api_version)
    (note,) = (n["widgets_values"][0] for n in template["nodes"] if n["type"] == "MarkdownNote")
    linked = {model["name"] for model in templates.models_of(template) if model["url"] in note}
    assert linked == set(re.findall(r'"([^"]+\.safetensors)"', json.dumps(api_version)))

    with counting(ui.server) as counted:
        (file,) = ui.finish(ui.run())
    assert file.stat().st_size > 0
    assert (counted["skipped_steps"] > 0) == (APPROXIMATE in types(api_version))
    expect_live_lines(ui, sum(kind in NODES for kind in types(api_version)))
    ui.page.evaluate("() => app.canvas.draw(true, true)")
    ui.screenshot(name)

    job = templates.shrunk(api_version)
    for inputs in (spec["inputs"] for spec in job.values()):
        inputs.update(dict.fromkeys(inputs.keys() & {"seed", "noise_seed"}, 2))
    is_first = name == templates.NAMES[0]
    again = comfy_run(ui.server, job, tmp_path) if is_first else ui.server.run(job).counted
    for run in (counted, again):
        # Without a compile, its blocks may still find code that another test has stored.
        uncompiled = 0 if templates.compiles(api_version) else run["eager_calls"]
        assert run["compiled_calls"] + uncompiled > 0


def plain_workflow():
    workflow = text_to_image(nodes=[switch()], edit=with_controlnet, decode=True)
    assert not {"WarmstartCompileControlNet", COMPILE[0]} & set(types(workflow))
    return workflow


@pytest.mark.parametrize("vue_nodes", [True, False])
def test_speed_up_adds_each_node_once_as_one_undo_step(ui, vue_nodes):
    ui.set("Comfy.VueNodes.Enabled", vue_nodes)
    ui.load(plain_workflow())
    before = ui.prompt()
    ui.show_panel()
    ui.button("Speed up this workflow").click()
    ui.dismiss("Added Compile Model, VAE Speedup, Compile ControlNet")
    after = ui.prompt()
    ui.screenshot(f"speed-up-{'vue' if vue_nodes else 'canvas'}")

    def source(class_type, name):
        inputs = next(s["inputs"] for s in after.values() if s["class_type"] == class_type)
        return after[inputs[name][0]]["class_type"]

    assert source("WarmstartSwitchLora", "model") == COMPILE[0]
    assert source("VAEDecode", "vae") == "WarmstartVaeSpeedup"
    assert source("ControlNetApplyAdvanced", "control_net") == "WarmstartCompileControlNet"
    assert source(COMPILE[0], "model") == "CheckpointLoaderSimple"

    ui.button("Speed up this workflow").click()
    ui.dismiss("Nothing to add")
    assert ui.prompt() == after
    ui.page.keyboard.press("Control+z")
    ui.page.wait_for_function("n => app.rootGraph.nodes.length === n", arg=len(before))
    assert ui.prompt() == before


#: By name: the arguments of `wiring.check`.
WIRINGS = {
    "a bypassed loader at an optional input": (
        "Net>Apply Vae>Apply", "bypass(Vae)", "Net>FastNet>Apply", "Added Compile ControlNet.",
    ),
    "a muted loader, and one in a bypassed subgraph": (
        "Vae1>Apply1 Vae2>Apply2", "mute(Vae1); bypass(fold(Vae2))", "Apply1 Apply2", "Nothing",
    ),
    "the loader inside, and our nodes outside": (
        "Checkpoint>Compile>Sampler Checkpoint>FastVae>Decode", "fold(fold(Checkpoint))",
        "Checkpoint>Compile>Sampler Checkpoint>FastVae>Decode", "Nothing to add",
    ),
    "the loader inside, and another compiler outside": (
        "Checkpoint>Torch>Sampler Checkpoint>Decode", "fold(Checkpoint)",
        "Checkpoint>Torch>Sampler Checkpoint>FastVae>Decode", "TorchCompileModel was left alone",
    ),
    "one of two samplers behind a LoRA": (
        "Unet>Lora>Cache>Sampler1 Lora>Sampler2", "",
        "Unet>Lora>Cache>Sampler1 Unet>Lora>Compile>Sampler2", "Added Compile Model.",
    ),
    "one of two samplers behind a subgraph's input": (
        "Unet>Reroute>Compile>Sampler1 Reroute>Sampler2", "fold(Compile, Sampler1, Sampler2)",
        "Unet>Compile>Sampler1 Unet>Compile>Sampler2", "Added Compile Model.",
    ),
    "a subgraph that is used with our node and without": (
        "Unet>Lora>Compile>Sampler1 Sampler2", "wire(twin(fold(Unet, Lora)), Sampler2)",
        "Unet>Lora>Compile>Sampler1 Unet>Lora>Compile>Sampler2", "Added Compile Model.",
        "Unet>Lora>Compile>Sampler1 Unet>Compile>Lora>Sampler2",
    ),
    "a subgraph with our node for another model": (
        "Unet1>Compile>Sampler1 Unet2>Sampler2", "fold(Compile, Sampler1, Sampler2)",
        "Unet1>Compile>Sampler1 Unet2>Compile>Sampler2", "Added Compile Model.",
    ),
    "a switch, with our node on one side": (
        "Unet1>Compile>Switch>Sampler Unet2>Lora>Switch", "bypass(Lora)",
        "Unet1>Compile>Switch>Sampler Unet2>Compile>Switch>Sampler", "Added Compile Model.",
    ),
    "a scheduler beside our node": (
        "Unet>Lora>Switch>Compile>Guider>Custom Unet>Switch>Scheduler", "",
        "Unet>Lora>Switch>Compile>Guider>Custom Unet>Switch>Compile>Guider>Custom "
        "Unet>Lora>Switch>Scheduler Unet>Switch>Scheduler", "Nothing to add",
    ),
    "OneDiff's loader": (
        "OneDiff1>Sampler OneDiff1>Decode1 OneDiff2>Decode2",
        "set(OneDiff1, 'vae_speedup', 'enable'); set(OneDiff2, 'vae_speedup', 'disable')",
        "OneDiff1>Sampler OneDiff1>Decode1 OneDiff2>FastVae>Decode2", "Added VAE Speedup.",
    ),
    "a file that understates its last link's id": (
        "Unet>Sampler Vae>Decode", "app.rootGraph.state.lastLinkId -= 1",
        "Unet>Compile>Sampler Vae>FastVae>Decode", "Added Compile Model, VAE Speedup.",
    ),
    "our node muted": (
        "Unet>Compile>Sampler", "mute(Compile)", "Unet Sampler", "behind the muted Compile Model",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", WIRINGS)
def test_each_model_is_sped_up_once_by_the_button_and_by_the_setting(undrawn, name):
    wiring.check(undrawn, *WIRINGS[name])


def test_button_turns_on_our_bypassed_nodes_and_the_setting_respects_them(undrawn):
    wiring.check(
        undrawn, "Unet>Compile1>Torch>Compile2>Sampler1 Unet>Sampler2 Vae>FastVae>Decode",
        "bypass(Compile1, Torch, Compile2, FastVae)",
        "Unet>Compile1>Sampler1 Unet>Compile>Sampler2 Vae>FastVae>Decode",
        "Added Compile Model. Turned on the bypassed Compile Model, VAE Speedup.",
        every_run="Unet>Sampler1 Unet>Compile>Sampler2 Vae>Decode",
    )  # fmt: skip


def test_new_node_is_in_no_other_group_and_serves_a_sampler_that_is_turned_on_later(undrawn):
    group = "const group = new LiteGraph.LGraphGroup(); app.rootGraph.add(group)"
    beside = "group.pos = [Unet.size[0] + 20, -1000]; group.size = [2000, 3000]"
    wiring.draw(undrawn, "Unet>Sampler1 Unet>Sampler2", f"mute(Sampler2); {group}; {beside}")
    wiring.press(undrawn)
    assert undrawn.on_node(COMPILE[0], "return node.pos[0]") == 0
    undrawn.page.evaluate("() => app.rootGraph.nodes.forEach(node => node.mode = 0)")
    assert wiring.ways(undrawn.prompt()) == ["Unet>Compile>Sampler1", "Unet>Compile>Sampler2"]


def test_level_is_given_to_each_sampler_once_in_the_graph_and_in_a_prompt(undrawn):
    ui, drawing = undrawn, "Unet1>Lora1>Sampler1 Unet2>Approximate>Lora2>Guider>Custom"
    wiring.draw(ui, drawing, "bypass(Approximate); fold(Lora1, Sampler1)")
    exact = ui.prompt()

    def levels(prompt):
        return [spec["inputs"]["level"] for spec in prompt.values() if "level" in spec["inputs"]]

    light = wiring.call(ui, "prompts", "withApproximation", exact, "light")
    late = ["Unet1>Lora1>Approximate>Sampler1", "Unet2>Lora2>Approximate>Guider>Custom"]
    assert (wiring.ways(light), levels(light)) == (late, ["light"] * 2)
    assert wiring.call(ui, "prompts", "withApproximation", light, None) == exact
    for level in ("light", "strong"):
        assert f"set to {level}" in wiring.call(ui, "speed_up", "setApproximation", level)
        assert wiring.ways(ui.prompt()) == [late[0], drawing.split()[1]]
        assert levels(ui.prompt()) == [level] * 2
    wiring.undo(ui)
    assert levels(ui.prompt()) == ["light"] * 2
    wiring.call(ui, "speed_up", "setApproximation", None)
    assert ui.prompt() == exact


def test_setting_speeds_up_runs_and_leaves_the_workflow_and_its_pictures_plain(ui):
    ui.load(text_to_image(seed=21, decode="shared"))
    ui.on_node("KSampler", "node.widgets[1].value = 'fixed'")
    plain = Workflow(ui.prompt())

    def run(message=None):
        with counting(ui.server) as counted:
            job = ui.run()
            if message:
                ui.dismiss(message)
            files = ui.finish(job)
        cached = ui.server.history(job)[1]["execution_cached"]["nodes"]
        return files, counted["compiled_calls"], cached

    stock, calls, _ = run()
    assert calls == 0
    ui.page.evaluate("() => app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    ui.page.get_by_role("dialog").get_by_text("Warmstart", exact=True).click()
    ui.page.get_by_role("dialog").get_by_role("switch").click()
    ui.screenshot("every-run-setting")
    ui.page.keyboard.press("Escape")
    try:
        files, calls, cached = run("This run gets Compile Model, VAE Speedup")
        assert calls > 0
        assert plain.find("CheckpointLoaderSimple") in cached
        assert ui.prompt() == plain
        assert "Warmstart" not in json.dumps(ui.saved())
        by_kind = [{file.suffix: file for file in side} for side in (files, stock)]
        assert error(*(load_file(side[".latent"])["latent_tensor"] for side in by_kind)) < 1e-4
        with Image.open(by_kind[0][".png"]) as picture:
            assert "Warmstart" not in picture.text["workflow"]  # which is what ComfyUI opens
            assert COMPILE[0] in picture.text["prompt"]  # the record of what ran
        _, calls, cached = run()
        assert (calls, len(cached), ui.toast("This run").count()) == (0, len(plain) + 2, 0)
        ui.show_panel()
        expect(ui.panel.get_by_label("Speed up every run")).to_be_checked()
        ui.panel.get_by_label("Speed up every run").click()
        ui.on_node("KSampler", "node.widgets[0].value += 1")
        assert run()[1] == 0
    finally:
        ui.set("Warmstart.SpeedUpEveryRun", False)


def test_speed_up_reaches_into_a_subgraph_and_the_line_follows(ui):
    ui.load(text_to_image(seed=5))
    ui.on_node("CheckpointLoaderSimple", "app.rootGraph.convertToSubgraph(new Set([node]))")
    ui.page.evaluate("() => app.extensionManager.command.execute('Warmstart.SpeedUp')")
    (inner,) = (node for node, spec in ui.prompt().items() if spec["class_type"] == COMPILE[0])
    assert ":" in inner
    with counting(ui.server) as counted:
        ui.finish(ui.run())
    assert counted["compiled_calls"] > 0
    ui.page.evaluate("() => app.canvas.setGraph([...app.rootGraph.subgraphs.values()][0])")
    ui.fit_view()
    expect(ui.page.locator(".ws-line:visible")).to_have_text(re.compile("Ready|Loaded from cache"))
    ui.page.evaluate("() => app.canvas.setGraph(app.rootGraph)")


@pytest.mark.parametrize(("mode", "outputs"), [(4, 1), (2, 0)], ids=["bypassed", "muted"])
def test_nodes_can_be_bypassed_or_muted(ui, mode, outputs):
    """A muted node's branch does not run, as with any node. The workflow's other branch does."""
    others = [("WarmstartLoadCompiledCache", {}), (APPROXIMATE, {"level": "light"})]
    workflow = text_to_image(nodes=[switch(), COMPILE, *others], edit=with_controlnet)
    vae = workflow.add("WarmstartVaeSpeedup", vae=[workflow.find("CheckpointLoaderSimple"), 2])
    image = workflow.add("VAEDecode", samples=[workflow.find("KSampler"), 0], vae=vae)
    workflow.add("Nothing", image=image)
    workflow.add("Nothing")
    ui.load(workflow)
    for node_id in NODES:
        ui.on_node(node_id, f"node.mode = {mode}")
    assert not NODES.keys() & set(types(ui.prompt()))
    with counting(ui.server) as counted:
        files = ui.finish(ui.run(whole=bool(outputs)))
    assert (len(files), any(counted.values())) == (outputs, False)
    for file in files:
        plain = ui.server.run(text_to_image(edit=with_controlnet))
        assert error(load_file(file)["latent_tensor"], plain.latent) == 0


def test_cancel_stops_a_compiled_video_step_within_a_block(server):
    server.run(text_to_image("small_wan", [COMPILE]))
    slow = ("Meddle", {"kind": "slow_blocks", "amount": 3.0, "from_step": 0})
    with counting(server) as counted:
        job = server.queue(text_to_image("small_wan", [slow, COMPILE]))
        server.wait_until(lambda: server.log().count("block started") == 2, "a second block")
        server.request("/interrupt", {})
        assert "execution_interrupted" in server.history(job)[1]
    assert (server.log().count("block started"), counted["compiled_calls"]) == (2, 1)  # of 3


def test_markup_in_a_name_stays_text_on_a_node_and_the_lora_can_be_freed(ui):
    name, loras = "<img src=x onerror=console.error(1)>", ui.server.base / "models" / "loras"
    (loras / f"{name}.safetensors").symlink_to(loras / "pixel-art-xl.safetensors")
    ui.load(text_to_image(nodes=[switch(name)], steps=1))
    ui.finish(ui.run())
    expect(ui.page.locator(".ws-line:visible")).to_have_text(f"Applied {name}.safetensors")
    ui.show_panel()
    ui.button("Free Warmstart's RAM").click()
    ui.dismiss("Freed")
    assert ui.server.status()["loras"]["ready"] == []
    assert ui.page.locator(".ws-line img").count() == 0


def onediff_workflow(seed, loader):
    """With `loader`, by OneDiff's checkpoint loader, and otherwise by its three other nodes."""
    nodes = [] if loader else [("ModelSpeedup", {"inplace": True})]
    workflow = text_to_image(nodes=nodes, edit=with_controlnet, decode=True, seed=seed)
    if loader:
        spec = workflow[workflow.find("CheckpointLoaderSimple")]
        spec["class_type"], spec["inputs"]["vae_speedup"] = OLD_IDS[3], "enable"
        return workflow
    for user, name, old_id in (
        ("VAEDecode", "vae", "VaeSpeedup"),
        ("ControlNetApplyAdvanced", "control_net", "ControlnetSpeedup"),
    ):
        inputs = workflow[workflow.find(user)]["inputs"]
        inputs[name] = workflow.add(old_id, **{name: inputs[name]}, static_mode="enable")
    return workflow


@pytest.mark.parametrize("loader", [False, True], ids=["speedup nodes", "loader"])
def test_onediff_workflow_runs_in_the_page_and_through_the_api(ui, loader, tmp_path):
    through_api = ui.server.run(onediff_workflow(11, loader))
    plain = ui.server.run(text_to_image(edit=with_controlnet, seed=11))
    assert error(through_api.latent, plain.latent) < 1e-4
    assert through_api.counted["compiled_calls"] > 0

    ui.load(onediff_workflow(12, loader))
    saved = ui.saved()
    assert comfy_run(ui.server, saved, tmp_path)["compiled_calls"] > 0
    for node in saved["nodes"]:
        if node["type"] in OLD_IDS[:3]:
            node["widgets_values"] = ["enable"]  # of `static_mode`, which OneDiff had at first
        elif node["type"] == "KSampler":
            node["widgets_values"][0] = 13
    ui.load(saved)
    assert ui.missing_nodes() == []
    with counting(ui.server) as counted:
        ui.finish(ui.run())
    assert counted["compiled_calls"] > 0
    expect_live_lines(ui, 1 if loader else 3)
