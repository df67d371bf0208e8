import os

import pytest

import support
from support.startup import sitecustomize

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")])
)
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # importing bitsandbytes would look for a kernel there

import torch

from support.seeded import models

support.load_plugin()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before a kernel is defined


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some GPU tests fill the card. On a CPU, compiles take most of the time and use one core."""
    if torch.cuda.is_available():
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return min(os.cpu_count() or 1, 2)


def pytest_collection_modifyitems(items):
    # The long files go first, so that parallel processes finish together.
    items.sort(key=lambda item: "e2e" not in item.path.parts)
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def model_folder():
    folder = support.CHECKOUT / ".dev" / "models"
    for name in models.SMALL:
        models.write(folder, name)
    return folder


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Test processes share it, so that each variant compiles once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-store"
