"""Rewrites small functions, most of them made so that a careless rewrite changes the result."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from warmstart.base.options import FUSIONS
from warmstart.compiler import prebuild
from warmstart.compiler.passes.marks import marking
from warmstart.compiler.passes.patterns import fuse
from warmstart.ops import attention, feed_forward, int8
from warmstart.ops.fused import ROPE


def rewritten(function, *shapes, more=()):
    """How often the new graph calls each function. Its results and writes must be the old ones."""
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) for shape in shapes] + list(more)

    def marked(*inputs):
        with attention.redirected(), marking():
            return function(*inputs)

    module = make_fx(marked, tracing_mode="fake")(*given)
    fuse(module.graph, FUSIONS)
    copies = [x.clone() for x in given]
    result = torch.fx.Interpreter(module).run(*copies)
    assert_close((result, copies), (function(*given), given), atol=1e-4, rtol=1e-4)
    names = (node.target.__name__ for node in module.graph.nodes if callable(node.target))
    return Counter(name.partition(".")[0] for name in names)


def unseen(x):
    return x.sin().mul_(x).add_(1)


def piece(x):
    first, second = x.sin().chunk(2, -1)
    return first.copy_(first.cos()) + second


def to_an_input(x):
    return x.mul_(2) + 1


def seen_in_the_whole(x):
    whole = x.sin()
    whole[:2].mul_(2)
    return whole


def seen_in_an_earlier_view(x):
    whole = x.sin()
    view = whole.T
    return whole.mul_(2), view + 1


def seen_in_a_second_split(x):
    whole = x.sin()
    first, again = whole.chunk(2)[0], whole.chunk(2)[0]
    return first.mul_(2) + again


def source_is_written_later(x):
    target, source = x.sin(), x.cos()
    target.copy_(source)
    return target + source.mul_(x.double())


def written_as_out(x):
    return torch.sin(x.cos(), out=x).mul_(2) + 1


def of_a_wider_type(x):
    return x.sin().mul_(x.double())


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (unseen, 0), (piece, 0), (to_an_input, 1), (seen_in_the_whole, 1),
        (seen_in_an_earlier_view, 1), (seen_in_a_second_split, 1), (source_is_written_later, 2),
        (written_as_out, 1), (of_a_wider_type, 1),
    ],
)  # fmt: skip
def test_write_becomes_a_new_tensor_only_if_nothing_else_sees_it(function, left):
    calls = rewritten(function, (4, 6))
    assert calls["mul_"] + calls["add_"] + calls["copy_"] == left


def test_norm_needs_no_casts_to_compute_in_fp32():
    def norm(x, weight):
        return F.rms_norm(x.half().float(), [6], weight, 1e-5).half()

    assert rewritten(norm, (4, 6), (6,))["_to_copy"] == 1


def in_groups(k):
    return k.repeat_interleave(2, 1)


def in_turns(k):
    return k[:, None].repeat(1, 2, 1, 1, 1).flatten(1, 2)


def tokens_twice(k):
    return in_groups(k).repeat_interleave(2, 2)


@pytest.mark.parametrize(
    ("keys", "values", "copies"),
    [
        (in_groups, in_groups, 0), (in_turns, in_turns, 2), (in_groups, in_turns, 2),
        (tokens_twice, tokens_twice, 4),
    ],
)  # fmt: skip
def test_attention_shares_key_heads_only_where_the_model_repeats_each_in_a_row(
    keys, values, copies
):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.transpose(1, 2), keys(k), values(v))

    calls = rewritten(attend, (2, 5, 4, 8), (2, 2, 5, 8), (2, 2, 5, 8))
    assert calls["clone"] + calls["repeat"] == copies


def test_attention_keeps_a_copy_whose_source_is_written():
    def attend(q, k):
        copy = k.clone()
        k.mul_(2)
        return F.scaled_dot_product_attention(q.transpose(1, 2), copy, k)

    assert rewritten(attend, (2, 5, 2, 8), (2, 2, 5, 8))["clone"] == 1


@pytest.mark.parametrize(
    ("case", "in_place"),
    [("plain", 2), ("an input", 0), ("keys are returned", 1), ("keys are the values", 1),
     ("rotated keys are returned", 1), ("all is returned", 0), ("values lie apart", 0)],
)  # fmt: skip
def test_queries_and_keys_are_rotated_in_place_only_where_nothing_sees_it(case, in_place):
    def function(x, matrices):
        whole = x if case == "an input" else x.sin()
        q, k, v = (part.view(2, 5, 2, 8) for part in whole.split(16, -1))
        v = {"keys are the values": k, "values lie apart": v.cos()}.get(case, v)
        rotated = [ROPE([part], [], 0.0, matrices, False) for part in (q, k)]
        result = F.scaled_dot_product_attention(*(it.transpose(1, 2) for it in (*rotated, v)))
        seen = {"keys": k, "rotated": rotated[1], "all": whole}
        return result, seen[case.split()[0]] if "returned" in case else x

    assert rewritten(function, (2, 5, 48), (1, 5, 1, 4, 2, 2))["rotated_in_place"] == in_place


def gelu(x):
    return F.gelu(x, approximate="tanh")


def gated(gate, factor):
    return F.silu(gate) * factor


FEED_FORWARDS = {
    "halves": (1, lambda x, wide, a, b, last: last(gated(*wide(x).chunk(2, -1)))),
    "turned": (1, lambda x, wide, a, b, last: last(gated(*wide(x).chunk(2, -1)[::-1]))),
    "two layers": (1, lambda x, wide, a, b, last: last(gated(a(x), b(x)))),
    "GELU": (1, lambda x, wide, a, b, last: last(gelu(a(F.layer_norm(x, [16]))))),
    "one half": (0, lambda x, wide, a, b, last: last(gelu(wide(x).chunk(2, -1)[1]))),
    "two inputs": (0, lambda x, wide, a, b, last: last(gated(a(x), b(x + 1)))),
    "seen": (0, lambda x, wide, a, b, last: (last(gated(hidden := a(x), b(x))), hidden)),
    "a third layer": (0, lambda x, wide, a, b, last: (last(gated(a(x), b(x))), wide(x))),
    "written": (0, lambda x, wide, a, b, last: last(gated(*[a(x), b(x), x.mul_(2)][:2]))),
}


@pytest.mark.parametrize("most", [2**29, 1000, 1], ids=["whole", "in pieces", "by token"])
@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_int8_feed_forward_is_joined_only_if_nothing_else_reads_between(name, most, monkeypatch):
    monkeypatch.setattr(feed_forward, "_MOST_HIDDEN", most)
    joined, block = FEED_FORWARDS[name]
    sizes, generator = [(48, 16), (24, 16), (24, 16), (16, 24)], torch.Generator().manual_seed(1)
    weights = [torch.randint(-127, 128, it, generator=generator, dtype=torch.int8) for it in sizes]

    def function(x, scales, *weights):
        return block(x, *(lambda y, w=w: int8.LINEAR(y, w, scales, None, 4) for w in weights))

    calls = rewritten(function, (2, 7, 16), more=[torch.full((1,), 0.002), *weights])
    assert calls["int8_feed_forward"] == joined


def test_worker_knows_the_kernels_of_a_joined_feed_forward(monkeypatch):
    def function(x, wide, last, scales):
        first = x, "nothing", None, None, None, None, 0.0, [wide], [scales], [], 4
        return feed_forward.OPERATOR(*first, "SwiGLU", [0, 1], [last], [scales], [], 4)

    weights = (torch.ones(size, dtype=torch.int8) for size in ((48, 16), (16, 24)))
    graph = make_fx(function, tracing_mode="fake")(torch.ones(7, 16), *weights, torch.ones(1)).graph
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    calls = [call for node in graph.nodes for call in prebuild._calls(node, torch.device("cpu"))]
    rows = [(given[0].step.value, given[0].width) for name, given in calls if name == "int8_rows"]
    assert rows == [("nothing", 16), ("SwiGLU", 24)]
    assert {given[2].shape for name, given in calls if name == "int8_product"} == {
        (48, 16),
        (16, 24),
    }
