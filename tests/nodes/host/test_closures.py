"""Blocks that are handed a function: as in Qwen-Image 2.1 with its cache, and in other ways."""

from types import FunctionType

import comfy.ops
import pytest
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_patcher import ModelPatcher
from torch.testing import assert_close

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support import toys
from support.seeded import cached_prefix
from support.simulated import interpreted
from support.simulated.graphs import simulated_graphs
from warmstart.compiler.tracing import places
from warmstart.runtime.engine import Engine

CPU, OPS = torch.device("cpu"), comfy.ops.disable_weight_init
SETTINGS = {"depth": 3, "text": 8, "dtype": torch.float32}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        yield interpreted.engine(tmp_path_factory.mktemp("closures"), patch)


def session(engine, model, **options):
    patcher = ModelPatcher(model, CPU, CPU)
    host = ComfyHost(patcher, torch.float32, Progress(None))
    host.code.packages |= {"support"}
    step = toys.Session(engine, model, host=host, **options)
    step.patcher = patcher  # the host does not keep it alive
    return step


def denoiser(cached=True):
    model = cached_prefix.Model(OPS, **SETTINGS).requires_grad_(False)
    model.load_state_dict(cached_prefix.weights(**SETTINGS))
    model.caches = [] if cached else None
    return model


def sample(step, prompts, size=4, batch=1, **options):
    """One step for each prompt, beside a model that has no cache. Returns their counters."""
    plain, counted = denoiser(cached=False), []
    for number, (words, seed) in enumerate(prompts):
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(batch, words, 8, generator=generator)
        x = torch.randn(batch, 16, size, size + 1, generator=generator.manual_seed(100 + number))
        given = x, torch.full([batch], 1 / (number + 1)), context
        result = step(*given, {"prefetch_dynamic_vbars": False, "sigmas": given[1], **options})
        assert_close(result, plain(*given, dict(options)), atol=2e-4, rtol=1e-3)
        assert step.counted["eager_calls"] == 0, step.report.uncompiled
        counted.append(step.counted)
    return counted


def column(counted, name):
    return [it[name] for it in counted]


def test_cache_is_filled_through_a_callout_and_read_by_compiled_code(quick):
    with session(quick, denoiser()) as step:
        counted = sample(step, [(6, 0), (6, 0), (9, 1), (6, 2), (6, 0)])
        assert column(counted, "compiled_calls") == [6, 3, 6, 6, 3]
        assert column(counted, "callouts") == [3, 0, 3, 3, 0]
        assert column(counted, "traces")[1:] == [0] * 4 and counted[0]["traces"] <= 2
    with session(quick, denoiser()) as step:
        assert column(sample(step, [(13, 3)] * 2, size=7), "traces") == [0, 0]


def test_replayed_blocks_read_each_prompts_own_keys(quick):
    with simulated_graphs(), session(quick, denoiser()) as step:
        counted = sample(step, [(6, 0), (6, 1)] * 3 + [(6, 2), (6, 0)])
    assert column(counted, "block_replays")[-4:] == [3] * 4, step.report.replay


def test_override_reaches_the_attention_through_the_closure(quick):
    def doubled(function, *args, **kwargs):
        return function(*args, **kwargs) * 2

    with session(quick, denoiser()) as step:
        counted = sample(step, [(6, 0)] * 2, batch=2, optimized_attention_override=doubled)
    assert column(counted, "callouts") == [6, 3]


class Calling(toys.Block):
    def forward(self, x, function):
        y = super().forward(x)
        return x + function(y, y.sin(), y.cos(), 2)


class Comparing(Calling):
    def forward(self, x, function):
        return super().forward(x, function) * (2 if function is plain else 1)


def plain(q, k, v, heads, *, gain=1.5):
    return attention_pytorch(q, k, v, heads) * gain


def nested():
    inner, offset = scaled(), toys.tokens(seed=1)
    return lambda *given: inner(*given) + offset


def scaled(gain=0.5):
    return lambda *given: plain(*given, gain=gain)


def writing():
    total = torch.zeros(2, 6, toys.WIDTH)
    return lambda q, k, *_: q + total.add_(k)


def listing():
    keys = []

    def attention(q, k, v, heads):
        keys.append(k)
        return q + sum(keys)

    return attention


def reshaping():
    state = []
    return lambda q, k, v, heads: state.append(q) or q[:, :1] * len(state)


def counting():
    calls = 0

    def attention(q, k, v, heads):
        nonlocal calls
        calls += 1
        return q * calls

    return attention


def foreign():
    return FunctionType((lambda q, k, v, heads: q * k - v).__code__, {"__name__": "a_pack"})


@pytest.mark.parametrize(
    ("block", "make", "compiled", "callouts"),
    [
        (Calling, lambda: plain, 2, 0),
        (Calling, nested, 2, 0),
        (Calling, writing, 2, 0),
        (Calling, listing, 2, 2),
        (Calling, foreign, 2, 2),
        (Calling, reshaping, 0, 0),
        (Calling, counting, 0, 0),
        (Comparing, lambda: plain, 0, 0),
    ],
)
def test_function_has_its_effect_once_whatever_it_does(quick, block, make, compiled, callouts):
    model, ours, theirs = toys.Stack(block), make(), make()
    with session(quick, model) as step:
        for seed in range(2):
            x = toys.tokens(seed=seed)
            assert_close(step(x, ours), model(x, theirs), atol=1e-4, rtol=1e-4)
    counted = [step.counted[name] for name in ("compiled_calls", "eager_calls", "callouts")]
    assert counted == [compiled, 2 - compiled, callouts], step.report.uncompiled


def test_other_value_in_a_closure_gets_other_code(quick):
    model, x = toys.Stack(Calling), toys.tokens()
    with session(quick, model) as step:
        for gain in (0.5, 3.0):
            assert_close(step(x, scaled(gain)), model(x, scaled(gain)), atol=1e-4, rtol=1e-4)
            assert step.counted["compiled_calls"] == 2


def test_both_of_the_models_blocks_can_be_traced_by_a_worker(tmp_path):
    """As they travel there, though this process is the one to read them again."""
    engine, x = Engine(tmp_path), torch.randn(1, 16, 4, 4)
    engine.queue._serve = lambda: None
    with session(engine, denoiser(), background=True) as step:
        step(x, torch.ones(1), torch.randn(1, 6, 8), {"prefetch_dynamic_vbars": False})
    assert len(engine.queue.jobs) == 2
    for job in engine.queue.jobs:
        assert job.remote.accept(places.serve(job.remote.task)[0])["nodes"]
