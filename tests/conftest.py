import os

import pytest
import torch

import support
from support import models, quantised

support.load_plugin()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before a kernel is defined


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def model_folder():
    folder = support.CHECKOUT / ".dev" / "models"
    for name in models.SMALL:
        models.write(folder, name)
    quantised.write_all(folder)
    return folder
