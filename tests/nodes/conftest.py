import pytest
import torch

import support
from warmstart.runtime.engine import Engine

support.import_comfyui()


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A new one, which VAE Speedup uses."""
    own = Engine(tmp_path)
    monkeypatch.setattr("plugin.nodes.vae.engine", lambda: own)
    with torch.no_grad():
        yield own
