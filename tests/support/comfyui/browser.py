"""Drives ComfyUI's real frontend in Chromium."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from .. import CHECKOUT

SCREENSHOTS = CHECKOUT / ".dev" / "screenshots"
_TAB = ".warmstart-tab-button, [data-testid=warmstart-tab-button]"  # in older frontends, and newer
_PATIENCE = 120_000 if os.environ.get("CI") else 20_000  # milliseconds
_FLAGS = (
    "--disable-gpu", "--disable-quic", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--no-first-run",
    "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip
# Drawing without a GPU would take a core from the server.
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 10,
    "Comfy.Pointer.DoubleClickTime": 10_000,  # a busy machine can part two presses by its 300 ms
}
# What the frontend logs without us, on a new and offline install.
_HOSTS_OWN = re.compile(
    r"404 .*/(user\.css|api/userdata|api/default_workflow|templates/)"
    r"|graph accessed before initialization"
    r"|Content Security Policy|Failed to fetch|Error loading (fuse options|core workflow templates)"
)


@contextmanager
def open_frontend(server):
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    server.request("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        page = browser.new_page(
            viewport={"width": 1500, "height": 1000},
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",
        )
        page.set_default_timeout(_PATIENCE)
        expect.set_options(timeout=_PATIENCE)
        frontend = Frontend(page, server)
        frontend.visit()
        yield frontend
        browser.close()


class Frontend:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.errors, self.pushes = [], []
        self.panel = page.locator(".ws-panel")
        page.on("console", self._note_console)
        page.on("pageerror", lambda error: self.errors.append(f"{error.message} {error.stack}"))
        page.on("websocket", lambda socket: socket.on("framereceived", self._note_frame))

    def _note_console(self, message):
        text = f"{message.text} {message.location['url']}"
        if message.type == "error" and ("warmstart" in text.lower() or not _HOSTS_OWN.search(text)):
            self.errors.append(text)

    def _note_frame(self, frame):
        if isinstance(frame, str) and (message := json.loads(frame))["type"] == "warmstart":
            self.pushes.append(message["data"])

    def take_errors(self):
        errors, self.errors = self.errors, []
        return errors

    def visit(self):
        self.page.goto(f"http://127.0.0.1:{self.server.port}")
        self.page.locator(_TAB).wait_for(timeout=120_000)
        self.page.wait_for_function("() => app.extensionManager.workflow.activeWorkflow")
        self.page.locator("#splash-loader").wait_for(state="detached")

    def set(self, setting, value):
        self.page.evaluate("([k, v]) => app.extensionManager.setting.set(k, v)", [setting, value])

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.page.locator(_TAB).click()
        self.panel.wait_for(state="visible" if shown else "detached")

    def button(self, name):
        return self.panel.get_by_role("button", name=name)

    def toast(self, text):
        return self.page.locator(".p-toast-message").filter(has_text=text)

    def dismiss(self, text):
        """Waits for a toast, and closes it."""
        self.toast(text).get_by_role("button").dispatch_event("click")
        self.toast(text).wait_for(state="detached")

    def load(self, workflow):
        """Opens a workflow of either format, and brings all of it into view."""
        if "nodes" not in workflow:  # only a saved workflow has an id that outlives a reload
            self.page.evaluate("w => app.loadApiJson(w, 'test')", dict(workflow))
            workflow = self.saved()
        self.page.evaluate("w => app.loadGraphData(w).then(() => {})", workflow)
        self.fit_view()

    def saved(self):
        return json.loads(self.page.evaluate("() => JSON.stringify(app.rootGraph.serialize())"))

    def fit_view(self):
        self.page.evaluate("() => app.canvas.draw(true, true)")  # nodes have no bounds until then
        self.page.evaluate("() => app.extensionManager.command.execute('Comfy.Canvas.FitView')")

    def missing_nodes(self):
        types = "app.rootGraph.nodes.map(node => node.type)"
        return self.page.evaluate(f"() => {types}.filter(t => !LiteGraph.registered_node_types[t])")

    def on_node(self, class_type, script):
        """Runs `script` with the first node of a class as `node`."""
        find = "const node = app.rootGraph.nodes.find(n => n.type === type)"
        return self.page.evaluate(f"type => {{ {find}; {script} }}", class_type)

    def prompt(self):
        """The open workflow as the Run button would send it."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def run(self, whole=True):
        """Presses Run, and returns the job's id. `whole` says whether every output can run."""
        with self.page.expect_response("**/api/prompt") as answer:
            self.page.get_by_test_id("queue-button").click()
        assert answer.value.ok, answer.value.text()
        assert bool(answer.value.json()["node_errors"]) != whole, answer.value.text()
        return answer.value.json()["prompt_id"]

    def finish(self, job):
        """Waits for a job to succeed. Returns the files that it saved."""
        outputs, events = self.server.history(job)
        assert "execution_success" in events, events
        return [
            self.server.base / item["type"] / item["subfolder"] / item["filename"]
            for output in outputs.values()
            for item in (*output.get("latents", ()), *output.get("images", ()))
        ]

    def screenshot(self, name):
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")
