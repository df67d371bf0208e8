"""Compiles one small graph in this process, into both stored forms."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from warmstart.base.errors import Unsupported
from warmstart.compiler import inductor, serialize


def function(x, weight):
    """It has a product, a kernel, a write to an input, and a result that is an input."""
    x.add_((x @ weight).relu())
    return [x, x * 2]


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((5, 8), (8, 8))]


@functools.cache
def compiled():
    """The `Wrapper`, and the code that is stored where there can be none."""
    task = {
        "device": "cpu", "deterministic": False, "whole_rows": False, "kernel_folder": "",
        "symbols": [], "ints": [], "unpacked": [],
        "tensors": [{"sizes": x.shape, "order": [0, 1], "dtype": "float32"} for x in inputs()],
        "nodes": serialize.encode(make_fx(function)(*inputs()).graph),
    }  # fmt: skip
    wrappers, detach = [], inductor.detach

    def refuse(*arguments):
        wrappers.append(detach(*arguments))
        raise Unsupported("the test wants an artifact too")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inductor, "detach", refuse)
        artifact, _ = inductor.build(task, {})
    return *wrappers, artifact


def assert_right(code, given=None):
    given, expected = given or inputs(), function(*inputs())
    with torch.no_grad():
        results = code(*given)
    torch.testing.assert_close(list(results), expected)
    assert results[0] is given[0] and given[0]._version
