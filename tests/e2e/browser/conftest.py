import pytest

from support.comfyui import exports

pytest.importorskip("playwright", reason="`python dev.py test` installs it")


@pytest.fixture
def ui(frontend):
    """The module's page. No test may leave an error of ours in its console."""
    yield frontend
    errors = frontend.take_errors()
    assert not errors, "\n".join(errors)


@pytest.fixture
def undrawn(ui):
    """The page with an empty graph that is not drawn, since drawing takes long without a GPU."""
    ui.page.evaluate("() => { app.canvas.pause_rendering = true }")
    exports.export(ui, {"nodes": [], "links": [], "version": 0.4})
    yield ui
    ui.page.evaluate("() => { app.canvas.pause_rendering = false }")
