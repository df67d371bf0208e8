"""No copy of a weight outlives a write to that weight."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import Session, ToyHost
from warmstart.model.families import Family, Rewrite
from warmstart.ops.channels_last import ChannelsLast
from warmstart.weights.copies import WeightCopies

REWRITE = Rewrite(lambda layer: isinstance(layer, nn.Conv2d), ChannelsLast.conv)
FAMILY = Family("toy", (nn.Identity,), (REWRITE,), replayable=True)
IMAGE = torch.randn(2, 8, 5, 7, generator=torch.Generator().manual_seed(0))
WRITES = {
    "in place": lambda weight: weight.neg_(),
    "data": lambda weight: weight.data.mul_(2),
    "one element": lambda weight: weight.data.view(-1)[-1].fill_(9),
    "out": lambda weight: torch.sin(weight + 1, out=weight.data),
    "list": lambda weight: torch._foreach_mul_([weight.data], 0.5),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "other memory": lambda weight: setattr(weight, "data", weight + 1),
    "other strides": lambda weight: setattr(
        weight, "data", weight.data.transpose(weight.ndim // 2, -1)
    ),
}


class Moving(ToyHost):
    """As ComfyUI, whose small weights are read from buffers of ours."""

    def moves_between_runs(self, slot, tensor):
        return tensor.ndim == 1


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.empty(0, device=request.param).device


@pytest.fixture
def copied(monkeypatch):
    """Gets an item for each copy that is made."""
    own, places = WeightCopies.copy, []
    monkeypatch.setattr(WeightCopies, "copy", lambda *a: places.append(a[1]) or own(*a))
    return places


def model(device="cpu"):
    layers = (nn.Conv2d(8, 8, 3, padding=1, device=device) for _ in range(2))
    return nn.Sequential(*layers).requires_grad_(False)


def assert_right(step, times=1):
    x = IMAGE.to(step.model[0].weight.device)
    for _ in range(times):
        result = step(x)
        with torch.inference_mode():
            weights = {name: w.clone() for name, w in step.model.named_parameters()}
            expected = torch.func.functional_call(step.model, weights, x)
        assert_close(result, expected, rtol=1e-3, atol=1e-3)
        assert step.counted["kernel_calls"] == 2 or step.counted["replays"] == 1


@pytest.mark.parametrize("precision", ["default", "fp8"])
@pytest.mark.parametrize("inference", [False, True])
def test_every_write_takes_effect_and_nothing_else_makes_a_copy(
    engine, device, copied, inference, precision
):
    with torch.inference_mode(inference):
        net = model(device)
    with Session(engine, net, host=Moving(device), family=FAMILY, precision=precision) as step:
        assert_right(step, times=5)
        assert len(set(copied)) == 4 and step.counted["replays"] == (device.type == "cuda")
        for name, write in WRITES.items():
            for weight in (net[0].weight, net[1].bias):
                with torch.inference_mode():
                    write(weight)
                assert_right(step)
                copied.clear()
                assert_right(step, times=2)
                assert not copied, name


def test_hook_can_change_a_weight_for_one_call(engine):
    def negate(layer, *_):
        layer.weight.data.neg_()

    with Session(engine, model(), family=FAMILY) as step:
        step.model[1].register_forward_pre_hook(negate)
        step.model[1].register_forward_hook(negate)
        assert_right(step, times=3)


def test_models_that_share_a_weight_both_see_a_write(engine):
    first, second = model(), model()
    second[0].weight = first[0].weight
    with (
        Session(engine, first, family=FAMILY) as one,
        Session(engine, second, family=FAMILY) as two,
    ):
        for _ in range(2):
            assert_right(one)
            assert_right(two)
            first[0].weight.data.neg_()


def test_weight_in_memory_that_cannot_be_watched_is_not_copied(engine):
    net = model()
    values = net[0].weight.numpy().copy()
    net[0].weight.data = torch.from_numpy(values)
    with Session(engine, net, family=FAMILY) as step:
        assert_right(step)
        values *= 2
        assert_right(step)
        assert step.report.copy_bytes == net[1].weight.nbytes


def test_watched_model_can_be_saved_and_copied(engine):
    net = model()
    addresses = [weight.data_ptr() for weight in net.parameters()]
    with Session(engine, net, family=FAMILY) as step:
        assert_right(step)
        for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
            assert_close(other.state_dict(), net.state_dict(), check_stride=True)
            other[0].weight.neg_()
            assert not torch.equal(other[0].weight, net[0].weight)
        assert_right(step)
    assert addresses == [weight.data_ptr() for weight in net.parameters()]


def test_region_follows_a_weight_with_gaps(warm_engine):
    net = toys.Stack()
    net.blocks[0].up.weight.data = net.blocks[0].up.weight.repeat(1, 2)[:, ::2]
    with Session(warm_engine, net) as step:
        for _ in range(2):
            assert_close(step(toys.tokens()), net(toys.tokens()))
            assert (step.counted["compiled_calls"], step.counted["compiles"]) == (2, 0)
            net.blocks[0].up.weight.data.neg_()
