"""The choice between our int8 kernels and the host's operator."""

import shutil

import pytest
import torch

from support.comfyui.workflows import error
from support.processes import wait_until
from support.toys import ToyHost, operator_context
from warmstart import kernels
from warmstart.base.options import Options
from warmstart.kernels.quantised.rounding import Rows
from warmstart.ops import feed_forward, int8, tuning
from warmstart.torchutil.devices import stall

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def multiply(folder, host, product=None, **settings):
    """The result's error, and the step."""
    torch.manual_seed(0)
    x = torch.randn(2, 700, 1024, device="cuda", dtype=torch.bfloat16)
    weight = torch.randint(-127, 128, (512, 1024), device="cuda", dtype=torch.int8)
    scales = torch.rand(512, 1, device="cuda") / 1000
    exact = int8.LINEAR(x, weight, scales, None, 256)
    step = operator_context(folder, host_int8=host(exact), **settings)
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
    right = kernels.load(GPU).int8_product
    distance, step = multiply(tmp_path, slow, lambda *args: -right(*args))
    assert (distance, step.host_calls) == (0, 1)


def test_run_that_does_not_wait_uses_the_hosts_until_ours_are_built_and_timed(engine, monkeypatch):
    def in_background():
        orders = engine.kernel_builds.for_run(ToyHost(GPU), Options(background=True))
        distance, step = multiply(engine.store.root, slow, orders=orders)
        wait_until(lambda: not engine.queue.pending)
        return distance < 2e-2, step.host_calls, step.uncapturable is None

    with monkeypatch.context() as patch:
        patch.setattr(int8, "_MOST_TIMING", 0)
        assert in_background() == (True, 1, False) and not engine.kernel_builds.jobs
    outcomes = [in_background() for _ in range(6)]  # one for each form that no compile has built
    assert outcomes[0] == (True, 1, False) and outcomes[-1] == (True, 0, True)


def test_run_that_never_compiles_uses_the_hosts_for_a_form_that_the_store_lacks(engine):
    orders = engine.kernel_builds.for_run(ToyHost(GPU), Options(background=True, on_miss="eager"))
    assert multiply(engine.store.root, slow, orders=orders)[1].host_calls == 1
    assert multiply(engine.store.root, slow)[1].host_calls == 0
    shutil.rmtree(engine.store.kernel_folder)
    assert multiply(engine.store.root, slow, orders=orders)[1].host_calls == 1


@pytest.mark.parametrize("step", ["nothing", "layer norm"])
def test_feed_forward_in_pieces_has_the_bits_of_the_whole(tmp_path, monkeypatch, step):
    torch.manual_seed(0)
    x = torch.randn(2, 3001, 512, device="cuda", dtype=torch.bfloat16)
    gain = None if step == "nothing" else torch.randn(2, 512, device="cuda")
    first, last = (
        ([torch.randint(-127, 128, size, device="cuda", dtype=torch.int8)], [scales], [], 256)
        for size in ((2048, 512), (512, 1024))
        for scales in [torch.rand(size[0], 1, device="cuda") / 1000]
    )
    arguments = x, step, None, None, gain, gain, 1e-6, *first, "SwiGLU", [0, 1], *last
    (exact,) = feed_forward.OPERATOR(*arguments)
    with operator_context(tmp_path).active():
        (whole,) = feed_forward.OPERATOR(*arguments)
        monkeypatch.setattr(feed_forward, "_MOST_HIDDEN", 2**23)
        assert torch.equal(feed_forward.OPERATOR(*arguments)[0], whole)
    assert 0 < error(whole, exact) < 5e-2
