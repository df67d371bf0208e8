"""One user's first session, in order, with the plugin installed from the registry's archive."""

import json
import re
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from support import installs, stores
from support.comfyui.browser import open_frontend
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, text_to_image
from warmstart.store import bundle
from warmstart.store.store import Store

MARKUP = "<img src=x onerror=console.error(1)><b>wan"
COMPILING = "Compiling 1 of 1"
PROMPT = "a secret prompt"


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
        re.compile("Peak.*Weights.*Warmstart.*Other reserved.*Other processes.*Free")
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
    ui.button("Speed up this workflow").focus()
    ui.page.keyboard.press("Tab")
    expect(ui.button("Cancel compiling")).to_be_focused()
    ui.page.keyboard.press("Enter")
    expect(model_state(ui)).to_have_text("Compiling stopped")
    expect(ui.panel.get_by_role("heading", name="Models")).to_be_focused()
    assert ui.toast("is compiled").count() == ui.server.status()["counters"]["compiles"] == 0


def test_panel_and_node_go_from_compiling_to_ready(ui, session):
    sample(ui)
    expect(model_state(ui)).to_have_text(COMPILING)
    expect(line(ui)).to_have_text(COMPILING)
    ui.screenshot("compiling")
    ui.show_panel(False)  # the toast and the line need no panel
    expect(ui.toast("WAN21_T2V is compiled")).to_be_visible(timeout=600_000)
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
    card.get_by_text("Compiles (1)").press("Enter")
    expect(card.get_by_text("Cause: first use").first).to_be_visible()
    expect(card).to_contain_text(f"{MARKUP}.safetensors")
    assert ui.panel.locator("img").count() == 0


def test_eager_has_no_time_until_it_is_measured_and_then_both_are_shown(ui, session):
    times = ui.panel.locator(".ws-times")
    expect(times).to_contain_text(re.compile(r"Warmstart[\d.]+ m?sEagernot measured"))
    files, counters = stores.files(session.base / "output"), ui.server.status()["counters"]
    ui.button("Measure eager").click()
    expect(times).to_contain_text(
        re.compile(r"Warmstart[\d.]+ m?sEager[\d.]+ m?s(.*as fast|About the same|Slower here)")
    )
    expect(ui.button("Measure again")).to_be_visible()
    assert ui.server.status()["counters"] == counters
    assert stores.files(session.base / "output") == files
    ui.screenshot("ready")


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
    ui.server = session.start(ui.server.port)
    expect(ui.panel).to_contain_text("Nothing is compiled")
    ui.errors = [e for e in ui.errors if "warmstart" in e or not re.search("WebSocket|ERR_CONN", e)]
    latent, compiled_calls = sample(ui)
    assert (torch.equal(latent, session.latents["compiled"]), compiled_calls > 0) == (True, True)
    expect(model_state(ui)).to_have_text("Loaded from cache")
    expect(ui.page.locator("[data-node-id] .ws-line")).to_have_text("Loaded from cache")


def test_entries_say_whether_they_fit_and_a_deleted_one_is_gone_after_a_reload(ui, session):
    foreign = stores.add(session.store, 1, GPU=MARKUP)
    entries = ui.panel.get_by_label("Store", exact=True).get_by_role("listitem")
    expect(entries).to_have_count(2)
    expect(entries.filter(has_text="Fits this machine")).to_have_count(1)
    misfit = entries.filter(has_text=f"Does not fit: built for the GPU {MARKUP}")
    misfit.get_by_role("button", name="Delete").click()
    expect(entries).to_have_count(1)
    assert not list(session.store.regions.glob(f"{foreign}*"))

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
