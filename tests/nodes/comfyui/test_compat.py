import inspect

import pytest
from comfy_api.latest import io

from plugin.nodes.comfyui import compat
from plugin.nodes.compile_controlnet import CompileControlNet
from plugin.nodes.compile_model import CompileModel
from plugin.nodes.vae_speedup import VaeSpeedup


@pytest.mark.parametrize(
    ("version", "too_old"),
    [("0.3.64", True), ("0.29.9", True), ("0.30.0", False), ("0.100.0", False), ("fork", False)],
)
def test_only_an_earlier_release_is_too_old(monkeypatch, version, too_old):
    monkeypatch.setattr(compat, "version", lambda: version)
    assert (compat.problem() is not None) == too_old


def without(monkeypatch, kind, setting):
    own = kind.__init__
    assert setting in inspect.signature(own).parameters

    def init(self, *args, **settings):
        assert setting not in settings
        own(self, *args, **settings)

    monkeypatch.setattr(kind, "__init__", init)


@pytest.mark.parametrize("node", [CompileModel, CompileControlNet, VaeSpeedup])
def test_on_an_old_release_a_node_loads_says_so_and_changes_nothing(monkeypatch, caplog, node):
    monkeypatch.setattr(compat, "version", lambda: "0.3.64")
    without(monkeypatch, io.Schema, "search_aliases")
    without(monkeypatch, io.Combo.Input, "advanced")
    without(monkeypatch, io.Boolean.Input, "advanced")
    assert node.define_schema().inputs[1].advanced
    assert node.execute(given := object()).args == (given,)
    assert "ComfyUI 0.3.64 is too old. Update it to 0.30.0 or later" in caplog.text
