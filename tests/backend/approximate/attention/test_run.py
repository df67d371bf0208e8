from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import toys
from support.comfyui.workflows import error
from support.simulated.graphs import REPLAYABLE
from support.toys import Session, Stack
from warmstart import kernels
from warmstart.approximate.attention import low_bit, run, sparse
from warmstart.approximate.attention.layout import Layout
from warmstart.base.options import Options
from warmstart.graphs.capture import Capturer
from warmstart.ops import attention, tuning
from warmstart.ops.attention_backends import Attention
from warmstart.ops.tuning import Tuner

TOKENS = 1024
LAYOUT = Layout((TOKENS,))


class Sampling:
    """Calling it is one step of a compiled model, at some point of the denoising."""

    def __init__(self, step, level="strong", **options):
        device = next(step.model.parameters()).device
        host = toys.ToyHost(device)
        self.attention = run.ApproximateAttention(
            level, step.engine, step.model, host, Options(**options)
        )
        self._step, self.x = step, toys.tokens(1, TOKENS, device=device) * 3
        self.x = self.x.to(next(step.model.parameters()).dtype)

    def __call__(self, progress):
        return self.attention.call(progress, LAYOUT, partial(self._step, self.x))


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(run, "LEAST_FOR_SPARSE", TOKENS)
    monkeypatch.setattr(run, "LEAST_FOR_LOW_BIT", TOKENS)


@pytest.fixture
def model(device_with_graphs):
    dtype = torch.float16 if device_with_graphs.type == "cuda" else torch.float32
    return Stack(toys.Attending).to(device_with_graphs, dtype)


def steady(sampling, progress):
    """The result of a step that has been taken often enough to be replayed."""
    first, *_, last = [sampling(progress) for _ in range(4)]
    assert first.equal(last)
    return last


def test_levels_share_the_exact_code_and_keep_their_graphs(quick_engine, model, monkeypatch):
    monkeypatch.setattr(low_bit, "installed", dict)
    if not next(model.parameters()).is_cuda:  # the reference reads its choice on the host
        monkeypatch.setattr(sparse.SparseAttention, "run", first_keys)
        monkeypatch.setattr(sparse.SparseAttention, "try_out", lambda *_: ((), ()))
    results = {}
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        exact = step(Sampling(step).x)
        for level in ("strong", "light"):
            sampling = Sampling(step, level)
            assert steady(sampling, 0.05).equal(exact) and sampling.attention.summary() is None
            results[level] = steady(sampling, 0.5)
            assert step.counted["replays"] == 1, step.report.replay
        assert error(results["strong"], exact) > error(results["light"], exact) > 1e-4
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        again = Sampling(step)
        assert again(0.9).equal(results["strong"]) and step.counted["replays"] == 1
        assert again.attention.summary() == "Attention was sparse in 1 of 1 model calls"
        assert step(again.x).equal(exact)
    assert quick_engine.snapshot()["counters"]["traces"] == 1


def first_keys(way, call):
    k, v = (x[:, :, : round(way.share * TOKENS)] for x in call[1:3])
    return F.scaled_dot_product_attention(call.q, k, v)


class Uncompilable(toys.Attending):
    def forward(self, x):
        return super().forward(x if x.sum().item() else -x)


def test_uncompiled_blocks_attend_as_compiled_ones_do(quick_engine):
    results = []
    for block in (toys.Attending, Uncompilable):
        with Session(quick_engine, Stack(block)) as step:
            results.append((sampling := Sampling(step))(0.5))
            assert step.counted["eager_calls"] == 2 * (block is Uncompilable)
    assert error(*results) < 1e-5 < 1e-3 < error(results[1], step.model(sampling.x))


def test_without_kernels_attention_stays_dense_and_the_status_says_why(quick_engine):
    with Session(quick_engine, Stack(toys.Attending)) as step:
        sampling = Sampling(step, disabled=frozenset({"kernels"}))
        assert sampling(0.5).equal(step(sampling.x))
    assert "not made sparse: WARMSTART_DISABLE" in quick_engine.snapshot()["messages"][-1]


def test_kernels_that_are_wrong_on_this_card_are_not_used(quick_engine, monkeypatch):
    wrong = kernels.references()._replace(attend_blocks=lambda *args: args[5].zero_())
    monkeypatch.setattr(kernels, "references", lambda: wrong)
    with Session(quick_engine, Stack(toys.Attending)) as step:
        sampling = Sampling(step)
        assert sampling(0.5).equal(step(sampling.x))
    assert "its kernels fail on this card" in quick_engine.snapshot()["messages"][-1]


def test_without_room_the_step_ends_with_dense_attention(quick_engine, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sparse.SparseAttention, "run", run_out)
    with Session(quick_engine, Stack(toys.Attending)) as step:
        sampling = Sampling(step)
        assert error(sampling(0.5), step.model(sampling.x)) < 1e-5


def test_a_unet_whose_attention_is_short_needs_one_graph_and_no_note(quick_engine, model):
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        sampling = Sampling(step)
        sampling.x = sampling.x[:, : TOKENS // 4]
        assert steady(sampling, 0).equal(sampling(0.5)) and step.counted["replays"] == 1
        assert sampling.attention.summary() is None


class Rounding:
    """Stands in for a library, and for the clock that finds it `faster`."""

    def __init__(self, monkeypatch, faster=1.5, capturable=True):
        self.spoil, self.timings = lambda result: result, 0
        libraries = {"a library": low_bit.Library(self.attend, capturable)}
        monkeypatch.setattr(low_bit, "installed", lambda: libraries)
        monkeypatch.setattr(low_bit, "can_be_timed", lambda device: True)

        def measure(candidates):
            self.timings += 1
            times = {name: 1 / faster if name in libraries else 1.0 for name in candidates}
            return tuning.Answer("", times)

        monkeypatch.setattr(tuning, "measure", measure)

    def attend(self, call):
        rounded = (x.to(torch.bfloat16).to(x.dtype) for x in call[:3])
        return self.spoil(F.scaled_dot_product_attention(*rounded))


@pytest.mark.parametrize(
    ("faster", "ways"),
    [
        (1.05, "sparse in 1"),
        (1.5, "in 8 bits by a library in 1, and sparse in 1"),
        (4, "in 8 bits by a library in 2"),
    ],
)
def test_the_fastest_way_is_taken_and_timed_only_once(quick_engine, monkeypatch, faster, ways):
    library = Rounding(monkeypatch, faster)
    for _ in range(2):
        with Session(quick_engine, Stack(toys.Attending)) as step:
            sampling = Sampling(step)
            assert sampling(0).equal(step(sampling.x)) == (faster < 1.1)
            sampling(0.5)
        assert sampling.attention.summary() == f"Attention was {ways} of 2 model calls"
        quick_engine.tuner = Tuner(quick_engine.store)  # as after a restart
    assert library.timings == 1


def one_nan(result):
    return result.index_fill(2, torch.tensor([1]), torch.nan)


def raising(result):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("spoil", [one_nan, torch.zeros_like, raising])
def test_a_step_that_low_bit_attention_spoils_is_repeated(quick_engine, monkeypatch, spoil):
    library = Rounding(monkeypatch)
    with Session(quick_engine, Stack(toys.Attending)) as step:
        sampling = Sampling(step)
        exact = step(sampling.x)
        assert 0 < error(sampling(0), exact) < 1e-2
        library.spoil = spoil
        assert sampling(0).equal(exact)
        library.spoil = pytest.fail
        assert Sampling(step)(0).equal(exact)
    assert "by a library gave wrong values" in quick_engine.snapshot()["messages"][-1]


def test_a_replayed_step_is_checked_too(quick_engine, model, monkeypatch):
    factor = torch.ones((), device=next(model.parameters()).device)
    Rounding(monkeypatch).spoil = partial(torch.mul, other=factor)
    count, real = low_bit.failures(factor.device), Capturer.capture

    def capture(*args):  # a simulated one computes, on inputs that are yet to be written
        before, graphs = int(count), real(*args)
        count.fill_(before)
        return graphs

    monkeypatch.setattr(Capturer, "capture", capture)
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        sampling = Sampling(step)
        exact = step(sampling.x)
        assert not steady(sampling, 0).equal(exact)
        assert step.counted["replays"] == 1, step.report.replay
        factor.fill_(torch.inf)
        assert sampling(0).equal(exact)


def test_no_graph_is_made_of_a_library_that_it_cannot_hold(quick_engine, model, monkeypatch):
    Rounding(monkeypatch, capturable=False)
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        steady(Sampling(step), 0)
        assert step.report.replay == "off: no CUDA graph can hold a library attention"


@pytest.mark.parametrize("kind", ["masked", "causal", "to a prompt", "short"])
def test_other_attention_is_left_alone(quick_engine, monkeypatch, kind):
    Rounding(monkeypatch)
    x = toys.tokens(1, 2, TOKENS)
    call = {
        "masked": Attention(x, x, x, torch.zeros(1, TOKENS)),
        "causal": Attention(x, x, x, None, True),
        "to a prompt": Attention(x, *[x[:, :, :77]] * 2),
        "short": Attention(*[x[:, :, :999]] * 3),
    }[kind]
    with Session(quick_engine, Stack()) as step:
        offer = partial(Sampling(step).attention.call, 0.5, LAYOUT)
        assert offer(partial(attention.as_chosen, call)) is None
        assert offer(partial(attention.as_chosen, Attention(x, x, x))) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_installed_libraries_are_timed_and_pass_their_check(engine, dtype):
    if not low_bit.installed():
        pytest.skip("neither comfy-kitchen's int8 attention nor SageAttention is installed")
    call = Attention(*torch.randn(3, 2, 4200, 4, 128, device="cuda", dtype=dtype).transpose(2, 3))
    low_bit.fastest(engine.tuner, call)
    (question,) = engine.tuner.choices
    before = int(low_bit.failures(call.q.device))
    for name in low_bit.installed():
        assert engine.tuner.microseconds(question)[name] < 1e6
        result = low_bit.LowBitAttention(name).run(call)
        assert 1e-3 < error(result, F.scaled_dot_product_attention(*call[:3])) < 0.05
    assert int(low_bit.failures(call.q.device)) == before


@pytest.mark.gpu
def test_comfy_kitchens_attention_and_its_check_are_replayed(quick_engine, monkeypatch):
    if (kitchen := low_bit.installed().get("comfy-kitchen")) is None:
        pytest.skip("this comfy-kitchen has no int8 attention")
    monkeypatch.setattr(Rounding, "attend", staticmethod(kitchen.attend))
    Rounding(monkeypatch)  # it loses on some cards
    model = Stack(toys.Attending).to("cuda:0", torch.bfloat16)
    with Session(quick_engine, model, family=REPLAYABLE) as step:
        sampling = Sampling(step)
        exact = step(sampling.x)
        assert 0 < error(steady(sampling, 0), exact) < 0.03
        assert step.counted["replays"] == 1, step.report.replay
    assert sampling.attention.summary().endswith("a library in 4 of 4 model calls")


@pytest.mark.gpu
def test_a_worker_builds_the_kernels_while_the_first_steps_run(engine, monkeypatch):
    monkeypatch.setattr("warmstart.kernels.build.build", pytest.fail)
    monkeypatch.setattr(low_bit, "installed", dict)
    x = torch.randn(1, 2, TOKENS, 128, device="cuda:0", dtype=torch.bfloat16)
    model, host = Stack(), toys.ToyHost(x.device)
    ours = run.ApproximateAttention("strong", engine, model, host, Options(background=True))
    attend = partial(attention.as_chosen, Attention(x, x, x))
    assert ours.call(0, LAYOUT, attend) is None
    (job,) = set(engine.kernel_builds.jobs.values())
    job.result.result(timeout=120)
    assert error(ours.call(0.5, LAYOUT, attend), F.scaled_dot_product_attention(x, x, x)) < 0.05
