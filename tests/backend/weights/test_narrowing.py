import itertools

import pytest
import torch

from support import toys
from support.comfyui.workflows import error
from warmstart.host.weights import WeightSource
from warmstart.kernels.quantised import rounding
from warmstart.weights import narrowing
from warmstart.weights.formats import Fp8, Int8

CPU = torch.device("cpu")


class Patching(toys.ToyHost):
    changes = loans = 0

    def epoch(self):
        return self.changes

    def lend(self, slots):
        self.loans += 1
        return WeightSource().lend(slots)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_copies_follow_the_weights_and_give_the_same_bits_as_none(engine, monkeypatch, precision):
    monkeypatch.setattr(narrowing, "_LEAST_SIDE", toys.WIDTH)
    model, x, host = toys.Stack(), toys.tokens(), Patching(CPU, torch.float32)

    def checked(step, compiles=0):
        result = step(x)
        assert (step.counted["compiled_calls"], step.counted["compiles"]) == (2, compiles)
        assert 1e-4 < error(result, model(x)) < 0.03
        assert step.report.detail == f"4 layers in {precision}"
        assert getattr(step.report, f"{precision}_layers") == 4
        return result

    with toys.Session(engine, model, host=host, precision=precision) as step:
        first = checked(step, compiles=1)
        assert 0 < step.report.copy_bytes < sum(w.nbytes for w in model.parameters()) / 2
        assert torch.equal(checked(step), first) and host.loans == 2
        model.blocks[0].up.weight.neg_()
        host.changes += 1
        changed = checked(step)
        assert error(changed, first) > 0.05
        host.memory.free = lambda: 2**28
        assert torch.equal(checked(step), changed) and step.report.copy_bytes == 0


@pytest.mark.parametrize(("depth", "group"), [(512, 256), (640, 64), (528, 16)])
def test_rotation_keeps_int8_precise_beside_a_large_channel(depth, group):
    generator = torch.Generator().manual_seed(depth)
    x, weight = (torch.randn(rows, depth, generator=generator) for rows in (9, 32))
    x[:, 7], weight[:, 7], weight[3] = 100, 0, 0
    (narrowed,) = narrowing.narrowed([weight], [0], "int8")
    unrotated = Int8(
        narrowed.shape, x.dtype, *rounding.int8_rows(rounding.Rows(weight), 0), 0, True
    )
    ours, plain = (error(form.linear(x, None), x @ weight.T) for form in (narrowed, unrotated))
    assert narrowed.group == group and ours < plain / 3
    assert error(narrowed.dequantize(x.dtype), weight) < 0.01


def test_weights_that_were_stored_in_fp8_keep_their_values():
    stored = (torch.randn(32, 64) * torch.logspace(-2, 2, 32)[:, None]).to(rounding.FP8)
    stored = torch.cat([stored.bfloat16(), torch.zeros(1, 64, dtype=torch.bfloat16)])
    (narrowed,) = narrowing.narrowed([stored], [0], "fp8")
    assert torch.equal(narrowed.dequantize(torch.bfloat16), stored)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [3072, 12288, 15360])
def test_scaled_product_takes_any_number_of_rows(depth):
    if lack := narrowing.missing(torch.device("cuda", 0), "fp8"):
        pytest.skip(lack)
    for rows, width in itertools.product([1, 6, 77, 265, 271, 4173], [3072, 12288, 21504]):
        x, weight = (torch.randn(n, depth, device="cuda").bfloat16() for n in (rows, width))
        (by_row,), one = narrowing.narrowed([weight], [0], "fp8"), torch.ones((), device="cuda")
        whole = Fp8(by_row.shape, x.dtype, weight.to(rounding.FP8), one, True, one / 64)
        for form in (by_row, whole):
            result = form.linear(x, weight[:, 0].contiguous())
            assert error(result, x @ weight.T + weight[:, 0]) < 0.05


@pytest.mark.gpu
def test_card_says_whether_it_has_fp8():
    has_units = torch.cuda.get_device_capability() >= (8, 9)
    assert (narrowing.missing(torch.device("cuda", 0), "fp8") is None) == has_units
