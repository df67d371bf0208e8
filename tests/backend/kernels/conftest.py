import os

import pytest
import torch

from support import launchers


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    pytest.importorskip("triton")
    if request.param == "gpu":
        return "cuda"
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton's interpreter is only used where there is no GPU")
    return "cpu"


@pytest.fixture
def launcher(device):
    return launchers.interpreted if device == "cpu" else launchers.on_gpu()


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter does not compute in bf16")
    return request.param


@pytest.fixture
def loops(device):
    if device == "cpu" and pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("this Triton's interpreter cannot run `range` over a value")
