from types import SimpleNamespace

import pytest
import torch

import support
from warmstart.runtime.engine import Engine

support.import_comfyui()


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A new one, which the nodes use."""
    own = Engine(tmp_path)
    monkeypatch.setattr("plugin.nodes.comfyui.services.services._engine", own)
    with torch.no_grad():
        yield own


@pytest.fixture
def queue(monkeypatch):
    """The empty job queue of a server that is not running."""
    import execution

    server = SimpleNamespace(prompt_queue=execution.PromptQueue(None))
    monkeypatch.setattr("server.PromptServer.instance", server, raising=False)
    return server.prompt_queue
