"""One user's first session, in order, with the plugin installed from the registry's archive."""

import json
import math
import re
import time
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import load_file

from support import CHECKOUT, installs, stores
from support.comfyui.browser import open_frontend
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, text_to_image, with_controlnet
from support.marks import on_request
from warmstart.store import bundle
from warmstart.store.store import Store

MARKUP = "<img src=x onerror=console.error(1)><b>wan"
COMPILING = "Compiling 1 of 1"
PROMPT = "a secret prompt"
APPROXIMATE = "WarmstartApproximateModel"
LEVELS = ("Exact", "Light", "Medium", "Strong")
SECONDS = r"[\d.]+ s"


class Session:
    def __init__(self, base, models):
        self.base, self._models = base, models
        self.store = Store(base / "user" / "__warmstart")
        self.latents = {}
        installs.unpack_archive(base / "custom_nodes" / "warmstart", base / "scratch")
        link = base / "models" / "diffusion_models" / f"{MARKUP}.safetensors"
        link.parent.mkdir(parents=True)
        link.symlink_to(models / "diffusion_models" / "small_wan.safetensors")

    def start(self, port=None):
        env = {"WARMSTART_WHEN": "background"}
        self.server = Server(self.base, self._models, "--cpu", env=env, port=port).__enter__()
        return self.server


@pytest.fixture(scope="module")
def session(tmp_path_factory, model_folder):
    made = Session(tmp_path_factory.mktemp("Jane Doe"), model_folder)
    made.start()
    yield made
    made.server.stop()


@pytest.fixture(scope="module")
def frontend(session):
    with open_frontend(session.server) as opened:
        yield opened


def sample(ui):
    """Runs the open workflow anew. Returns its latent, and the compiled calls that it made."""
    ui.on_node("Uncached", "node.widgets[0].value += 1")
    before = ui.server.status()["counters"]["compiled_calls"]
    (file,) = ui.finish(ui.run())
    return load_file(file)["latent_tensor"], ui.server.status()["counters"][
        "compiled_calls"
    ] - before


def line(ui):
    return ui.page.locator(".ws-line:visible")


def model_state(ui):
    return ui.panel.locator("article").get_by_role("status")


def double_click(ui, button):
    """As slowly as a hand does it, so that the panel has changed before the second click."""
    button.hover()
    for count in (1, 2):
        ui.page.mouse.down(click_count=count)
        ui.page.mouse.up(click_count=count)
        yield


def set_widget(ui, class_type, name, value):
    ui.on_node(class_type, f"node.widgets.find(w => w.name === '{name}').value = {value!r}")


def press_for_job(ui, name):
    """Presses a button that queues a job, and returns the job's id."""
    with ui.page.expect_response("**/api/prompt") as answer:
        ui.button(name).click()
    return answer.value.json()["prompt_id"]


def run_is_answered_from_the_cache(ui):
    events = ui.server.history(ui.run())[1]
    return set(events["execution_cached"]["nodes"]) == ui.prompt().keys()


def test_open_panel_covers_no_part_of_a_template(ui):
    def is_uncovered():
        ui.page.wait_for_function("""() => {
            const { ds, canvas } = app.canvas, view = canvas.getBoundingClientRect();
            const at = x => view.left + (x + ds.offset[0]) * ds.scale;
            const edge = document.querySelector(".ws-panel").getBoundingClientRect().right;
            return app.rootGraph.nodes.every(
                ({ pos, size }) => at(pos[0]) > edge && at(pos[0] + size[0]) < view.right);
        }""")

    template = json.loads((CHECKOUT / "workflows" / "SD1.5.json").read_text(encoding="utf-8"))
    for _ in ("the panel opens over it", "it opens under the panel"):
        ui.page.evaluate("w => app.loadGraphData(w).then(() => {})", template)
        ui.show_panel()
        is_uncovered()
    ui.screenshot("template")
    ui.show_panel(False)


def test_without_our_nodes_the_panel_says_that_nothing_is_compiled(ui, session):
    workflow = text_to_image("small_wan", prompt=PROMPT, negative="no red fox", steps=3)
    workflow[workflow.find("UNETLoader")]["inputs"]["unet_name"] = f"{MARKUP}.safetensors"
    ui.load(workflow)
    ui.on_node("KSampler", "node.widgets[1].value = 'fixed'")
    session.latents["plain"], _ = sample(ui)
    ui.show_panel()
    expect(ui.panel).to_contain_text("Nothing is compiled")
    expect(ui.panel).to_contain_text("Press Speed up this workflow")
    expect(ui.panel.get_by_label("Store", exact=True)).to_contain_text("It is empty")
    expect(ui.panel.get_by_label("Checks")).to_contain_text(f"torch: {torch.__version__}")
    ui.screenshot("empty")


def test_memory_is_plotted_live_and_its_parts_add_up(ui):
    plot = ui.panel.locator(".ws-used")
    expect(plot).not_to_have_attribute("d", plot.get_attribute("d"))
    expect(ui.panel.get_by_label("RAM", exact=True)).to_contain_text(
        re.compile("Peak.*Models.*Warmstart.*rest of ComfyUI.*Other programs.*Free")
    )
    (ram,) = next(push["memory"] for push in reversed(ui.pushes) if "memory" in push)
    assert sum(ram["parts"].values()) == ram["total"] >= ram["peak"] >= max(ram["history"])
    assert ram["parts"]["weights"] > 0 < ram["parts"]["reserved"]


def test_speed_up_works_by_keyboard_and_a_compile_can_be_cancelled(ui, session):
    ui.button("Speed up this workflow").press("Space")
    ui.dismiss("Added Compile Model")
    expect(line(ui)).to_have_text("Waiting for a run")
    latent, compiled_calls = sample(ui)
    assert (error(latent, session.latents["plain"]) < 1e-4, compiled_calls) == (True, 0)
    expect(model_state(ui)).to_have_text(COMPILING)
    expect(ui.button("Measure")).to_be_disabled()
    ui.button("Measure").focus()
    ui.page.keyboard.press("Tab")
    expect(ui.button("Cancel compiling")).to_be_focused()
    ui.page.keyboard.press("Enter")
    expect(model_state(ui)).to_have_text("Compiling stopped")
    expect(ui.panel.get_by_role("heading", name="Models")).to_be_focused()
    assert ui.toast("is compiled").count() == ui.server.status()["counters"]["compiles"] == 0


def test_resume_needs_no_new_run_and_panel_and_node_go_from_compiling_to_ready(ui, session):
    files = stores.files(session.base / "output")
    ui.server.finished(press_for_job(ui, "Resume compiling"))
    expect(model_state(ui)).to_have_text(COMPILING)
    assert run_is_answered_from_the_cache(ui)
    assert stores.files(session.base / "output") == files
    expect(line(ui)).to_have_text(COMPILING)
    ui.screenshot("compiling")
    ui.show_panel(False)  # the toast and the line need no panel
    expect(ui.toast("WAN 2.1 T2V is compiled")).to_be_visible(timeout=600_000)
    expect(line(ui)).to_have_text("Compiled. The next run uses it")
    session.latents["compiled"], compiled_calls = sample(ui)
    assert error(session.latents["compiled"], session.latents["plain"]) < 1e-4 < compiled_calls
    expect(line(ui)).to_have_text("Ready")


def test_closed_panel_gets_nothing(ui):
    ui.page.wait_for_timeout(1000)
    ui.pushes.clear()
    ui.page.wait_for_timeout(1500)
    assert ui.pushes == []
    ui.show_panel()
    expect(model_state(ui)).to_have_text("Ready")


def test_history_names_the_cause_and_markup_stays_text(ui):
    card = ui.panel.locator("article")
    card.get_by_text("Finished compiles (1)").press("Enter")
    expect(card.get_by_text("Cause: first use").first).to_be_visible()
    expect(card).to_contain_text(f"{MARKUP}.safetensors")
    assert ui.panel.locator("img").count() == 0


@pytest.mark.parametrize(("steps", "width"), [(5, 64), (1, 96)])
def test_measure_gives_both_times_and_leaves_the_next_run_as_it_was(ui, session, steps, width):
    set_widget(ui, "KSampler", "steps", steps)
    set_widget(ui, "EmptyHunyuanLatentVideo", "width", width)
    sample(ui)
    job, total = ui.panel.get_by_label("This job"), ui.panel.get_by_label("So far")
    expect(ui.panel.locator(".ws-times")).to_contain_text(f"Sampling {width}\u00d764 video")
    expect(job).to_contain_text(re.compile(f"With Warmstart{SECONDS}Without Warmstartnot measured"))
    files = stores.files(session.base / "output")
    ui.server.finished(press_for_job(ui, "Measure"))
    expect(job).to_contain_text(
        re.compile(f"Without Warmstart{SECONDS}(.*as fast|About the same|.*slower)Measure again")
    )
    expect(total).to_contain_text(re.compile(f"(Saved|Lost) so far{SECONDS}"))
    assert run_is_answered_from_the_cache(ui)
    assert stores.files(session.base / "output") == files
    assert not re.search(r"(?i)eager|\d\u00d7\d+\u00d7\d", ui.panel.inner_text())
    ui.screenshot("ready")
    set_widget(ui, "KSampler", "steps", 3)
    set_widget(ui, "EmptyHunyuanLatentVideo", "width", 64)


@contextmanager
def slowed(server):
    """The server gets a tenth of its time, as on a machine that is busy with something else."""
    process, done = psutil.Process(server.process.pid), Event()

    def stutter():
        while not done.wait(0.002):
            process.suspend()
            time.sleep(0.02)
            process.resume()

    (thread := Thread(target=stutter)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_job_on_a_busy_machine_is_not_set_beside_the_old_time(ui):
    with slowed(ui.server):
        sample(ui)
    expect(ui.panel.get_by_label("This job")).to_contain_text("Without Warmstartout of date")
    expect(ui.button("Measure again")).to_be_enabled()
    assert not re.search("(?i)slower", ui.panel.inner_text())


def test_bypassed_node_gives_the_plain_latent_and_its_line_is_live_in_both_renderers(ui, session):
    def toggle_bypass():
        ui.on_node(COMPILE[0], "app.canvas.selectItems([node])")
        ui.page.locator("#graph-canvas").press("Control+b")

    ui.set("Comfy.VueNodes.Enabled", True)
    ui.set("Comfy.ColorPalette", "light")
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Ready")
    ui.screenshot("light")
    toggle_bypass()
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Bypassed")
    latent, compiled_calls = sample(ui)
    assert (torch.equal(latent, session.latents["plain"]), compiled_calls) == (True, 0)
    toggle_bypass()
    expect(line(ui)).to_have_text("Ready")


def test_page_outlives_a_restart_and_the_model_loads_from_the_cache(ui, session):
    session.server.stop()
    expect(ui.panel).to_contain_text("Waiting for the server")
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Waiting for the server")
    ui.server = session.start(ui.server.port)
    expect(ui.panel).to_contain_text("Nothing is compiled")
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Waiting for a run")
    ui.errors = [e for e in ui.errors if "warmstart" in e or not re.search("WebSocket|ERR_CONN", e)]
    latent, compiled_calls = sample(ui)
    assert (torch.equal(latent, session.latents["compiled"]), compiled_calls > 0) == (True, True)
    expect(model_state(ui)).to_have_text("Loaded from cache")
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Loaded from cache")


def test_entries_say_whether_they_fit_and_a_deleted_one_is_gone_after_a_reload(ui, session):
    foreign = [stores.add(session.store, number, GPU=MARKUP) for number in (1, 2)]
    entries = ui.panel.get_by_label("Store", exact=True).get_by_role("listitem")
    expect(entries).to_have_count(3)
    expect(entries.filter(has_text="Fits this machine")).to_have_count(1)
    misfit = entries.filter(has_text=f"Does not fit: built for the GPU {MARKUP}")
    for _ in double_click(ui, misfit.get_by_role("button", name="Delete").first):
        expect(entries).to_have_count(2)
    ui.page.wait_for_timeout(700)
    assert sum(bool(list(session.store.regions.glob(f"{it}*"))) for it in foreign) == 1
    misfit.get_by_role("button", name="Delete").click()
    expect(entries).to_have_count(1)
    assert not any(list(session.store.regions.glob(f"{it}*")) for it in foreign)

    ui.page.on("dialog", lambda dialog: dialog.accept())  # about the unsaved workflow
    ui.set("Comfy.VueNodes.Enabled", False)
    ui.visit()
    expect(line(ui)).to_have_text("Loaded from cache")
    ui.show_panel()
    expect(entries).to_have_count(1)


def test_report_has_no_prompt_path_or_file_name(ui):
    ui.button("Copy diagnostic report").click()
    expect(ui.toast("The report is copied")).to_be_visible()
    text = ui.page.evaluate("navigator.clipboard.readText()")
    report = json.loads(text)
    assert report["counters"]["cache_loads"] == len(report["store"]["entries"]) == 1
    assert {"name": "store", "state": "ok", "detail": "<path>"} in report["checks"]
    assert not re.search(f"{PROMPT}|Jane|Doe|onerror", text)


def test_page_on_another_port_cannot_clear_the_store(ui, session, tmp_path):
    before, route = stores.files(session.store.regions), "/warmstart/store/clear"
    (tmp_path / "index.html").write_text(
        '<meta name="referrer" content="no-referrer">'
        f'<form method="post" action="http://127.0.0.1:{ui.server.port}{route}"><button>Go'
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        Thread(target=site.serve_forever, daemon=True).start()
        with ui.page.context.browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{site.server_port}")
            page.get_by_role("button").click()
            expect(page.locator("body")).to_contain_text("another origin")
        site.shutdown()
    assert stores.files(session.store.regions) == before != {}


def test_export_gives_a_bundle_and_clear_asks_first(ui, session, tmp_path):
    before = stores.files(session.store.regions)
    with ui.page.expect_download() as download:
        ui.button("Export").click()
    assert zipfile.is_zipfile(download.value.path())
    bundle.import_trusted(Store(tmp_path), download.value.path(), 2**30)
    imported = stores.files(Store(tmp_path).regions)
    for (name, own), (other, copy) in zip(
        *(sorted(it.items()) for it in (before, imported)), strict=True
    ):
        assert name.partition("-")[0] == other.partition("-")[0]
        if name.endswith(".bin"):  # a CPU's binaries name folders, which an export masks
            assert {b for a, b in zip(own, copy, strict=True) if a != b} <= set(b"_")

    stores.add_kernel(session.store, 0)
    for answer, left in (("Cancel", before), ("Delete", {})):
        ui.button("Clear").click()
        ui.page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(ui.page.get_by_role("dialog")).to_have_count(0)
        expect(ui.button("Delete")).to_have_count(len(left) // 2)
        assert stores.files(session.store.regions) == left
    assert not stores.files(session.store.kernel_folder)


def video(**settings):
    workflow = text_to_image(
        "small_wan", [COMPILE], steps=20, negative="no red fox", width=48, height=48, **settings
    )
    vae = workflow.add("VAELoader", vae_name="small_wan_vae.safetensors")
    frames = workflow.add("VAEDecode", samples=[workflow.find("KSampler"), 0], vae=vae)
    workflow.add("SaveImage", images=frames, filename_prefix="frame")
    return workflow


def pixels(files):
    return np.stack([np.asarray(Image.open(file), float) for file in sorted(files)])


def compared(session, level):
    return pixels((session.base / "temp").glob(f"warmstart_compare/*/{level.lower()}-*.png"))


def test_compare_says_why_a_workflow_without_a_picture_will_not_do(ui):
    ui.button("Compare levels").click()
    ui.dismiss("makes no picture or video")
    assert all("409" in error for error in ui.take_errors())


def test_compare_shows_each_level_with_its_true_psnr_and_saves_nothing(ui, session):
    ui.load(video())
    ui.on_node("KSampler", "node.widgets[1].value = 'fixed'")
    own = pixels(file for file in ui.finish(ui.run()) if file.suffix == ".png")
    files, graph = stores.files(session.base / "output"), ui.prompt()
    outputs = ui.server.finished(press_for_job(ui, "Compare levels"))[0]
    cards = ui.panel.get_by_label("Compare", exact=True).get_by_role("listitem")
    expect(cards).to_have_text([re.compile(f"{level}{SECONDS}") for level in LEVELS])
    expect(cards.last).to_contain_text(re.compile("as fast|About the same|slower"))
    expect(model_state(ui).last).to_have_text("Loaded from cache")
    assert np.array_equal(compared(session, "Exact"), own)
    for number, level in enumerate(LEVELS[1:], 1):
        decibels = 10 * math.log10(255**2 / np.mean((compared(session, level) - own) ** 2))
        expect(cards.nth(number)).to_contain_text(f"PSNR {decibels:.1f} dB")
    assert (outputs, ui.prompt()) == ({}, graph)
    assert run_is_answered_from_the_cache(ui)
    assert stores.files(session.base / "output") == files
    ui.button("Compare again").scroll_into_view_if_needed()
    ui.screenshot("compared")


def test_sliders_wipe_and_go_through_frames_and_one_click_applies_a_level(ui, session):
    ui.button("Look at Medium").click()
    viewer = ui.page.get_by_role("dialog", name="Compare")
    exact, level = viewer.locator(".ws-wipe img").all()
    viewer.get_by_role("slider", name="Frame").press("End")
    expect(viewer).to_contain_text("Frame 5 of 5")
    expect(exact).to_have_attribute("src", re.compile("exact-4.png"))
    expect(level).to_have_attribute("src", re.compile("medium-4.png"))
    viewer.get_by_role("button", name="Look at Strong").click()
    expect(level).to_have_attribute("src", re.compile("strong-4.png"))
    expect(level).to_have_js_property("naturalWidth", 48)
    divider = viewer.get_by_role("slider", name="Divider")
    divider.click(position={"x": divider.bounding_box()["width"] * 0.4, "y": 50})
    expect(level).to_have_css("clip-path", re.compile(r"inset\(0px 0px 0px (39|40)%\)"))
    ui.screenshot("viewer")

    viewer.get_by_role("button", name="Use Strong").click()
    expect(viewer).to_have_count(0)
    ui.dismiss("set to strong")
    (added,) = (it for it in ui.prompt().values() if it["class_type"] == APPROXIMATE)
    assert added["inputs"]["level"] == "strong"
    own = pixels(file for file in ui.finish(ui.run()) if file.suffix == ".png")
    assert np.array_equal(own, compared(session, "Strong"))


def test_compare_can_be_cancelled_and_its_level_goes_to_no_other_workflow(ui, session):
    ui.load(video(seed=2))
    ui.button("Use Light").click()
    ui.dismiss("of another workflow")
    assert APPROXIMATE not in json.dumps(ui.prompt())

    set_widget(ui, "KSampler", "steps", 10_000)
    job, state = press_for_job(ui, "Compare again"), ui.panel.get_by_label("Compare", exact=True)
    expect(state).to_contain_text("Running 1 of 4: Exact")
    for _ in double_click(ui, ui.button("Cancel comparing")):
        expect(state).to_contain_text("It was cancelled")
    assert "execution_interrupted" in ui.server.history(job)[1]
    assert ui.server.request("/queue") == {"queue_running": [], "queue_pending": []}
    assert not list((session.base / "temp").rglob("*.png"))


def test_compare_says_why_no_level_changes_a_short_run(ui):
    set_widget(ui, "KSampler", "steps", 2)
    set_widget(ui, "EmptyHunyuanLatentVideo", "length", 1)
    ui.server.finished(press_for_job(ui, "Compare again"))
    expect(ui.panel.get_by_text("Same picture")).to_have_count(3)
    expect(ui.panel).to_contain_text(re.compile("Approximate Model says: .*8 steps"))


@on_request
def test_each_model_of_a_job_has_its_file_its_compiles_and_its_times(ui):
    workflow = text_to_image(nodes=[COMPILE], edit=with_controlnet, steps=12, decode="picture")
    ui.load(workflow)
    ui.on_node("KSampler", "node.widgets[1].value = 'fixed'")
    ui.show_panel()
    ui.finish(ui.run())
    files = {"SD 1.5": "small_sd15", "ControlNet": "small_controlnet"}
    cards = {title: ui.panel.get_by_role("article", name=title) for title in files}
    for title, card in cards.items():
        expect(card).to_contain_text(f"{files[title]}.safetensors")
        expect(card.get_by_role("status")).to_have_text(COMPILING)
    for card in cards.values():
        expect(card).to_contain_text("Finished compiles (1)", timeout=600_000)
    ui.server.wait_until(lambda: not ui.server.status()["compiling"], "the other compiles")
    ui.server.finished(press_for_job(ui, "Measure"))
    expect(ui.panel.get_by_label("This job")).to_contain_text("while Warmstart got ready")
    for card in cards.values():
        expect(card).to_contain_text(re.compile(f"64\u00d764{SECONDS}Without Warmstart{SECONDS}"))
    ui.server.finished(press_for_job(ui, re.compile("^Compare")))
    expect(ui.panel.get_by_text(re.compile(r"PSNR [\d.]+ dB"))).to_have_count(3)
    assert run_is_answered_from_the_cache(ui)
    ui.panel.get_by_role("heading", name="Warmstart").scroll_into_view_if_needed()
    ui.screenshot("overview")
