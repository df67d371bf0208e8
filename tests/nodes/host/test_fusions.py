"""Traces ComfyUI's own blocks, and runs each rewritten graph as it is, without the compiler."""

from collections import Counter

import comfy.ops
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
from comfy.ldm.lumina.model import JointTransformerBlock
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.ldm.qwen_image.model import QwenImageTransformerBlock
from comfy.ldm.wan.model import WanAttentionBlock
from torch import nn

from support.comfyui.tracing import request_for
from support.comfyui.workflows import error
from support.seeded import blocks, quantised
from support.toys import operator_context
from warmstart.base.options import FUSIONS
from warmstart.compiler import serialize
from warmstart.compiler.passes.marks import marking
from warmstart.compiler.tracing.trace import trace
from warmstart.ops import fused
from warmstart.torchutil.arguments import Call
from warmstart.weights import narrowing

OPS, WIDTH = comfy.ops.disable_weight_init, 64


def tokens(count, width=WIDTH):
    return torch.randn(2, count, width)


def rotations(*shape):
    return torch.randn(*shape, 16, 2, 2) * 0.7


class Overwriting(nn.Module):
    """Each pattern, with a write to its input between its first node and its last."""

    def __init__(self):
        super().__init__()
        self.gated, self.last = OPS.Linear(WIDTH, 2 * WIDTH), OPS.Linear(2 * WIDTH, WIDTH)
        self.qkv = nn.ModuleList(OPS.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.norm = OPS.RMSNorm(32, eps=1e-6)

    def forward(self, x, matrices):
        x = x + 1
        value, gate = self.gated(x).chunk(2, -1)
        q, k, v = (layer(x).unflatten(2, (2, 32)).transpose(1, 2) for layer in self.qkv)
        normed, both = self.norm(x.unflatten(2, (2, 32))), torch.cat([x, x * x], -1)
        x[:, 1:].mul_(3)
        last = self.last(both)
        both.div_(2)
        rotated = torch.ops.comfy_kitchen.apply_rope1(normed, matrices)
        return value * F.gelu(gate), F.scaled_dot_product_attention(q, k, v), rotated, x + last


# The block, its arguments, and what its graph must then call.
BLOCKS = {
    "unet": (
        lambda: BasicTransformerBlock(WIDTH, 2, 32, context_dim=48, operations=OPS),
        lambda: dict(x=tokens(9), context=tokens(5, 48)),
        {"project_and_attend": 2, "geglu": 1, "add_linear": 1},
    ),
    "flux double": (
        lambda: DoubleStreamBlock(WIDTH, 2, 4, qkv_bias=True, operations=OPS),
        lambda: dict(img=tokens(9), txt=tokens(5), vec=tokens(1), pe=rotations(2, 1, 14)),
        {"linear_gelu": 2, "rope": 2, "_rms_norm": 0, "rsqrt": 0},
    ),
    "flux single": (
        lambda: SingleStreamBlock(WIDTH, 2, operations=OPS),
        lambda: dict(x=tokens(9), vec=tokens(1), pe=rotations(2, 1, 9)),
        {"linear_gelu": 1, "linear_of_both": 1, "_rms_norm": 0, "_linear": 2, "rsqrt": 0},
    ),
    "wan": (
        lambda: WanAttentionBlock(
            "t2v_cross_attn", WIDTH, 128, 2, operation_settings={"operations": OPS}
        ),
        lambda: dict(
            x=tokens(9), e=tokens(6)[:, None], freqs=rotations(1, 9, 1), context=tokens(5)
        ),
        {"linear_gelu": 1, "rope": 2, "_rms_norm": 2},
    ),
    "qwen": (
        lambda: QwenImageTransformerBlock(WIDTH, 2, 32, operations=OPS),
        lambda: dict(
            hidden_states=tokens(9), encoder_hidden_states=tokens(5), temb=tokens(1)[:, 0],
            encoder_hidden_states_mask=None, image_rotary_emb=rotations(2, 1, 14),
        ),
        {"linear_gelu": 2, "rope": 2, "_rms_norm": 0, "rsqrt": 0, "clone": 0},
    ),
    "z-image": (
        lambda: JointTransformerBlock(
            0, WIDTH, 2, 2, 32, 2.0, 1e-5, True, z_image_modulation=True,
            operation_settings={"operations": OPS},
        ),
        lambda: dict(
            x=tokens(9), x_mask=None, freqs_cis=rotations(2, 9, 1), adaln_input=tokens(1)[:, 0]
        ),
        {"rotated_in_place": 2},
    ),
    "overwriting": (
        Overwriting,
        lambda: dict(x=tokens(9), matrices=rotations(1, 9, 1)),
        {"geglu": 0, "project_and_attend": 0, "linear_of_both": 0, "add_linear": 0, "_rms_norm": 1},
    ),
}  # fmt: skip


@torch.no_grad()
def traced(name, fusions, in_fp8=False, stored=None):
    torch.manual_seed(0)
    make, arguments, _ = BLOCKS[name]
    block, kwargs = make().eval(), arguments()
    for weight in block.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    if stored is not None:
        quantised.convert(block, stored)
    if name != "overwriting":
        kwargs["transformer_options"] = {}
    return rewritten(block, kwargs, fusions, in_fp8)


@torch.no_grad()
def rewritten(block, kwargs, fusions=FUSIONS, in_fp8=False):
    """How often the graph calls each function, and its error."""
    request = request_for(block, kwargs, fusions, in_fp8=in_fp8)
    nodes, call, weights = trace(request.trace_input()).task["nodes"], request.call, request.weights
    with weights.active():
        inputs = [*call.ints, *(x.clone() for x in call.tensors), *weights.tensors]
        result = serialize.run(nodes, inputs)
    with torch.inference_mode():
        expected = Call(block(**kwargs)).tensors
    # torch 2.11 traces a dropout as a clone in the same layout, which Inductor removes.
    nodes = [node for node in nodes if "clone" not in node["target"] or node["kwargs"]]
    names = (node["target"].removesuffix(".default").replace(":", ".") for node in nodes)
    steps = [node["args"][1] for node in nodes if "int8_f" in node["target"]]
    steps += [node["args"][11] for node in nodes if "int8_feed_forward" in node["target"]]
    return Counter([*(n.rpartition(".")[2] for n in names), *steps]), max(
        map(error, result, expected)
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_patterns_are_found_and_keep_the_result(name):
    calls, distance = traced(name, FUSIONS)
    assert {function: calls[function] for function in BLOCKS[name][2]} == BLOCKS[name][2]
    assert distance < 1e-5


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("minimax_h3", None, {"rotated_in_place": 2, "copy_": 0, "clone": 0, "_rms_norm": 2}),
        (
            "minimax_h3",
            "convrot",
            dict(int8_fused=2, int8_feed_forward=1, SwiGLU=1, rotated_in_place=2, copy_=0),
        ),
        ("ltx_2", "scaled", {"rope": 8, "quantised_gelu": 2, "rms_adaln": 0}),
        ("z_image", None, {"rotated_in_place": 2, "repeat": 0}),
        ("krea_2", None, {"rope": 2, "_rms_norm": 2, "clone": 0}),
        ("krea_2", "convrot", {"int8_fused": 2, "int8_feed_forward": 1, "SwiGLU": 1}),
        ("klein_single", "convrot", {"int8_fused": 2, "SwiGLU": 1}),
        ("qwen_edit", None, {"linear_gelu": 2, "rope": 2}),
        ("klein_double", None, {"rope": 2}),
        ("klein_single", None, {"rope": 2, "linear_of_both": 1}),
    ],
)
def test_much_used_block_is_fused_and_keeps_its_result(name, stored, expected):
    calls, distance = rewritten(*blocks.seeded(name, stored))
    assert {function: calls[function] for function in expected} == expected
    assert distance < (1e-5 if stored is None else 1e-3)


def test_without_fusions_qwen_copies_queries_and_keys_into_another_layout():
    assert traced("qwen", ())[0]["clone"] == 4


@pytest.mark.parametrize("name", ["unet", "flux single"])
def test_patterns_can_be_turned_off(name):
    calls, distance = traced(name, ())
    assert not calls.keys() & {"geglu", "linear_gelu", "project_and_attend", "add_linear"}
    assert distance < 1e-5


@pytest.mark.parametrize(
    ("name", "products", "quantised", "with_gelu"),
    [("flux single", 2, 1, 1), ("qwen", 12, 6, 2), ("unet", 10, 7, 0)],
)
def test_fp8_quantises_each_input_once(monkeypatch, name, products, quantised, with_gelu):
    monkeypatch.setattr(narrowing, "_LEAST_SIDE", 16)
    calls, distance = traced(name, FUSIONS, in_fp8=True)
    found = calls["multiplied"], calls["rounded"], calls["quantised_gelu"], calls["fp8_linear"]
    assert found == (products, quantised, with_gelu, 0)
    assert 1e-3 < distance < 0.06


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("flux double", {"layer norm": 4, "GELU": 2, "nothing": 4}),
        ("flux single", {"layer norm": 1, "GELU": 1, "nothing": 1}),
        ("wan", {"layer norm": 2, "GELU": 1, "nothing": 4}),
        ("qwen", {"layer norm": 4, "GELU": 2, "nothing": 4}),
        ("z-image", {"RMS norm": 2, "SwiGLU": 1, "nothing": 2}),
        ("unet", {"layer norm": 3, "nothing": 4}),
        ("overwriting", {"nothing": 3}),
    ],
)
@pytest.mark.parametrize("stored", ["convrot", "int8"])
def test_int8_rounds_each_input_once_in_the_kernel_of_its_norm_or_activation(name, steps, stored):
    calls, distance = traced(name, FUSIONS, stored=stored)
    assert {step: calls[step] for step in steps} == steps
    assert calls["int8_fused"] + 2 * calls["int8_feed_forward"] == sum(steps.values())
    assert not calls["int8_linear"]
    assert distance < 1e-3


@pytest.mark.parametrize("name", ["flux double", "flux single", "wan", "z-image"])
@pytest.mark.parametrize("stored", ["scaled", "scaled_full", "mixed", "mxfp8"])
def test_traced_block_does_what_comfyuis_layers_do(name, stored):
    calls, distance = traced(name, FUSIONS, stored=stored)
    assert distance < 1e-3 and not calls["call_out"]
    assert bool(calls["host_linear"]) == (stored == "mxfp8")


def test_without_the_fusion_int8_layers_get_their_input_ready_made():
    calls, distance = traced("flux single", (), stored="convrot")
    assert calls["nothing"] == calls["int8_fused"] == 3 and distance < 1e-3


def test_card_without_fp8_gets_code_in_which_no_tensor_is_fp8(monkeypatch):
    traces, whole = [], trace
    monkeypatch.setitem(globals(), "trace", lambda plan: traces.append(whole(plan)) or traces[-1])
    assert traced("flux single", FUSIONS, stored="scaled_full")[0]["unpacked"] == 3
    assert "float8" not in str([traces[0].task["nodes"], traces[0].task["tensors"]])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_neighbouring_weights_make_one_product_with_the_same_bits(order, tmp_path):
    x, together = tokens(9).round(), torch.randn(3, WIDTH, WIDTH).round() / 8
    weights, state = [together[index] for index in order], operator_context(tmp_path)
    expected = fused.PROJECT_AND_ATTEND(x, None, [w.clone() for w in weights], 2, None)
    with state.active():
        for _ in range(2):
            assert torch.equal(fused.PROJECT_AND_ATTEND(x, None, weights, 2, None), expected)
    assert list(state.tuner.same_bits.values()) == [True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_norm_without_an_epsilon_gets_torchs(dtype):
    x, weight = (tokens(3) * 3e-4).to(dtype), torch.ones(WIDTH, dtype=dtype)
    with marking():
        marked = F.rms_norm(x, [WIDTH], weight)
    assert torch.equal(marked, F.rms_norm(x, [WIDTH], weight))
