"""Both stored forms of compiled code give the graph's result."""

import ast

import pytest
import torch

from support import small_code
from warmstart.base.errors import Unsupported
from warmstart.compiler import detach, stored_code


@pytest.mark.parametrize("form", ["wrapper", "artifact"])
def test_code_gives_the_graphs_result_and_its_allocator_can_be_found(form):
    wrapper, artifact = small_code.compiled()
    code, scopes = stored_code.load(wrapper.to_bytes() if form == "wrapper" else artifact)
    small_code.assert_right(code)
    assert form == "artifact" or "empty_strided_cpu" in scopes[0]


def test_wrapper_imports_nothing_of_inductor():
    wrapper, _ = small_code.compiled()
    _, *lines = wrapper.source.splitlines()
    assert wrapper.binaries and not any("_inductor" in line for line in lines)


def test_wrapper_names_no_gpu_by_its_index():
    source = "f(device(type='cuda', index=1), 'cuda:1', get_raw_stream(1), 'cpu', g(1))"
    tree = detach._OnAnyIndex(torch.device("cuda", 1)).visit(ast.parse(source))
    scope = dict(torch=torch, device=torch.device, get_raw_stream=int, g=int, device_index=3)
    third = torch.device("cuda", 3)
    assert eval(ast.unparse(tree), scope | {"f": lambda *it: it}) == (third, third, 3, "cpu", 1)  # noqa: S307


def test_artifact_stays_on_the_device_that_it_was_built_for():
    with pytest.raises(Unsupported, match="tied to cpu"):
        stored_code.load(small_code.compiled()[1], torch.device("cuda", 1))


def test_input_that_is_not_aligned_is_copied_and_still_written_to():
    wrapper, _ = small_code.compiled()
    checked = wrapper.source + "\nrun, call = call, lambda a: a[0].data_ptr() % 16 or run(a)"
    code, _ = stored_code.load(wrapper._replace(source=checked, aligned=[0]).to_bytes())
    x, weight = small_code.inputs()
    odd = torch.empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    small_code.assert_right(code, [odd, weight])
