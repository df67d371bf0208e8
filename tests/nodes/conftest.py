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
