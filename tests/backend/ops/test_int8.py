"""The choice between our int8 kernels and the host's operator."""

import pytest
import torch

from support.comfyui.workflows import error
from support.toys import operator_context
from warmstart import kernels
from warmstart.kernels.quantised.rounding import Rows
from warmstart.ops import int8, tuning
from warmstart.torchutil.devices import stall

pytestmark = pytest.mark.gpu


def multiply(folder, host, product=None):
    """The result's error, and the step."""
    torch.manual_seed(0)
    x = torch.randn(2, 700, 1024, device="cuda", dtype=torch.bfloat16)
    weight = torch.randint(-127, 128, (512, 1024), device="cuda", dtype=torch.int8)
    scales = torch.rand(512, 1, device="cuda") / 1000
    exact = int8.LINEAR(x, weight, scales, None, 256)
    step = operator_context(folder, host_int8=host(exact))
    if product is not None:
        given = step.own_kernels(x.device)
        given.own = given.own._replace(int8_product=product)
    (result,) = int8.multiply(step, Rows(x), int8.Layers([weight], [scales], [], 256))
    return error(result, exact), step


def instant(result):
    return lambda x, *_: result.view(*x.shape[:-1], -1)


def slow(result):
    return lambda x, *_: stall(1) or instant(result)(x)


def test_the_faster_is_chosen_and_the_store_keeps_the_choice(tmp_path, monkeypatch):
    distance, step = multiply(tmp_path / "a", slow)
    assert 0 < distance < 2e-2 and step.host_calls == 0
    monkeypatch.setattr(int8, "_HEAD_START", 0)
    assert multiply(tmp_path / "b", instant)[1].host_calls == 1
    monkeypatch.delattr(tuning, "_microseconds")
    assert multiply(tmp_path / "a", instant)[1].host_calls == 0


def test_kernel_with_a_wrong_result_is_never_chosen(tmp_path):
    right = kernels.load(torch.device("cuda", 0)).int8_product
    distance, step = multiply(tmp_path, slow, lambda *args: -right(*args))
    assert (distance, step.host_calls) == (0, 1)
