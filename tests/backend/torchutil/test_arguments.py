import random
import uuid
from dataclasses import dataclass

import torch

from warmstart.torchutil.arguments import Call, dense_strides, densify


@dataclass
class Pair:
    first: object
    second: object


def test_call_is_rebuilt_in_fresh_containers():
    x, marker = torch.zeros(2, 1, 3), object()
    nest = ([x, 5, None], {"pair": Pair(x, marker), "size": x.shape})
    call = Call(nest, symbolic_ints=True)
    again = call.rebuild()
    assert again[0] is not nest[0]
    assert again[0][0] is again[1]["pair"].first is x
    assert (again[0][1:], again[1]["pair"].second, again[1]["size"]) == ([5, None], marker, x.shape)
    assert call.sizes() == (5, 2, 3, 2, 3)


class Packed:
    __slots__ = ("count", "data", "unset")

    def __init__(self, data, count):
        self.data, self.count = data, count

    def expand(self):
        return self.data.repeat(self.count)


def test_object_with_slots_is_taken_apart_and_its_methods_are_in_the_signature(monkeypatch):
    x = torch.zeros(3)
    call = Call(Packed(x, 4), symbolic_ints=True)
    assert (call.sizes(), call.hidden) == ((4, 3), [])
    assert call.rebuild().expand().shape == (12,)
    assert not hasattr(call.rebuild(), "unset")
    monkeypatch.setattr(Packed, "expand", lambda self: self.data)
    assert Call(Packed(x, 4), symbolic_ints=True).template != call.template


def test_object_with_slots_from_a_library_stays_hidden():
    assert Call(uuid.uuid4()).template == Call(uuid.uuid4()).template


def test_values_that_python_calls_equal_have_their_own_signatures():
    assert len({Call(value).template for value in (1, 1.0, True, 0.0, -0.0, [], ())}) == 7


def test_any_view_becomes_the_strides_that_its_layout_implies():
    rng = random.Random(0)
    for _ in range(300):
        sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 5))]
        x = torch.randn(sizes).permute(rng.sample(range(len(sizes)), len(sizes)))
        x = x[tuple(slice(None, None, rng.choice([1, 1, 1, 2])) for _ in sizes)]
        x = x.expand([rng.choice([1, 3]) if size == 1 else size for size in x.shape])
        dense, layout = densify(x)
        assert torch.equal(dense, x)
        assert list(dense.stride()) == dense_strides(x.shape, layout.order)
