"""Rewritten convolution blocks, and the repacked weights that they run on."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from support.seamless import tile, untile
from support.simulated import graphs
from support.toys import Session, ToyHost
from warmstart.model.families import Family, Rewrite
from warmstart.ops.channels_last import ChannelsLast, transposed

CPU = torch.device("cpu")
IMAGE = torch.randn(2, 8, 5, 7, generator=torch.Generator().manual_seed(0))


def family(forward=ChannelsLast.conv):
    rewrite = Rewrite(lambda layer: isinstance(layer, nn.Conv2d), forward)
    return Family("toy", (nn.Identity,), (rewrite,), replayable=True)


def model():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)).requires_grad_(False)


def assert_rewritten(step):
    result = step(IMAGE)
    assert_close(result, step.model(IMAGE))
    assert result.is_contiguous()
    assert step.counted["kernel_calls"] == 2


def test_repacked_weight_follows_its_source(engine):
    class Patching(ToyHost):
        changes = 0

        def hold(self):
            return nullcontext(self.changes)

    host, net = Patching(CPU), model()
    with Session(engine, net, host=host, family=family()) as step:
        assert_rewritten(step)
        assert step.report.copy_bytes == net[0].weight.nbytes
        net[0].weight.neg_()
        host.changes += 1
        assert_rewritten(step)
        net[0].weight.data = net[0].weight * 2
        assert_rewritten(step)
    assert net[0].weight.is_contiguous()


def test_repacked_weights_give_way_under_pressure(engine):
    host = ToyHost(CPU)
    with Session(engine, model(), host=host, family=family()) as step:
        assert_rewritten(step)
        assert step.report.copy_bytes > 0
        host.memory.free = lambda: 2**28
        assert_rewritten(step)
        assert step.report.copy_bytes == 0


def test_seamless_tiling_set_in_place_takes_effect_and_keeps_the_rewrites(engine):
    with Session(engine, model(), family=family()) as step:
        assert_rewritten(step)
        for axes in (None, "x", "y"):
            tile(step.model, axes)
            assert_rewritten(step)
            untile(step.model)
            assert_rewritten(step)


def test_step_with_seamless_tiling_on_one_axis_is_replayed(engine):
    tile(net := model(), "x")
    with graphs.simulated_graphs(), Session(engine, net, family=family()) as step:
        assert_close(graphs.warm_up(step, IMAGE), net(IMAGE))
        net[0].down_mode = "circular"
        assert_close(step(IMAGE), net(IMAGE))


@pytest.mark.parametrize("size", [None, (10, 14), (9, 13)])
@pytest.mark.parametrize("disabled", [(), ("copies",)])
def test_upsampling_follows_its_weight_with_or_without_a_copy(engine, size, disabled):
    class Upsample(nn.Sequential):
        def forward(self, x):
            return self[0](F.interpolate(x, size or (10, 14)))

    def forward(ops, block, x, derived=None):
        assert derived is None or derived.shape[2:] == (4, 4)
        return ops.upsample(block[0], x, size, derived)

    host, net = ToyHost(CPU), nn.Sequential(Upsample(model()[0]))
    rewrite = Rewrite(lambda block: isinstance(block, Upsample), forward, derive=transposed)
    kind = Family("toy", (nn.Identity,), (rewrite,), replayable=True)
    for _ in range(2):
        with Session(engine, net, host=host, family=kind, disabled=disabled) as step:
            assert_close(step(IMAGE), net(IMAGE))
            assert step.counted["kernel_calls"] == 1
            assert step.report.copy_bytes == (0 if disabled else 8 * 8 * 16 * 4)
        net[0][0].weight.neg_()


def test_hook_sees_the_usual_layout(engine):
    seen = []
    with Session(engine, model(), family=family()) as step:
        step.model[0].register_forward_hook(
            lambda layer, args, out: seen.append(out.is_contiguous())
        )
        assert_rewritten(step)
    assert seen == [True, True]


def test_layer_added_by_other_code_sees_the_usual_layout(engine):
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).view(x.shape)

    with Session(engine, model().insert(1, Viewing()), family=family()) as step:
        assert_rewritten(step)


def test_job_with_wrong_input_does_not_spoil_the_next(engine):
    with Session(engine, model(), family=family()) as step:
        with pytest.raises(RuntimeError, match="to have 8 channels"):
            step(IMAGE[:, :4])
        assert_rewritten(step)


def test_wrong_rewrite_is_dropped_and_reported(engine):
    wrong = family(lambda ops, layer, x: ops.conv(layer, x, with_bias=False))
    host = ToyHost(torch.device("cpu"))
    host.code.is_adapter = lambda name: name == __name__
    with Session(engine, model(), family=wrong, host=host) as step:
        assert_close(step(IMAGE), step.model(IMAGE))
    assert step.counted["kernel_calls"] == 0
    assert "its kernels were dropped" in engine.snapshot()["messages"][0]


def test_rewrite_is_judged_for_each_precision_apart(engine):
    class Casting(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight.to(x.dtype), self.bias.to(x.dtype))

    def wrong_in_bf16(ops, layer, x):
        return ops.conv(layer, x) * (2 if x.dtype == torch.bfloat16 else 1)

    net = nn.Sequential(Casting(8, 8, 3)).requires_grad_(False)
    for dtype, kernel_calls in [(torch.float32, 1), (torch.bfloat16, 0), (torch.float32, 1)]:
        with Session(engine, net, host=ToyHost(CPU, dtype), family=family(wrong_in_bf16)) as step:
            assert_close(step(IMAGE.to(dtype)), net(IMAGE.to(dtype)))
        assert step.counted["kernel_calls"] == kernel_calls
