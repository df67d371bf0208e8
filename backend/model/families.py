"""Says which parts of a model are compiled or rewritten, and finds them in an unknown one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..torchutil import modules
from .structure import Numbering

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
#: `Layers.plain_layer`. An adapter must not change which blocks are alike.
Plain = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Rewrite:
    """A faster form of a block, as a function of `ChannelsLast`, the block and its arguments."""

    applies: Callable[[nn.Module], bool]
    forward: Callable[..., Any]
    inner_list: str | None = None  # a child list of blocks that it calls but does not own
    worth_a_graph: bool = False  # it makes many launches, and runs nobody else's code
    #: Makes another form of its convolution weight, for `forward` to get as `derived`.
    derive: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Family:
    """With no `regions` named, the model's repeated blocks are its regions."""

    name: str = "general"
    regions: tuple[type[nn.Module], ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    #: Its step is known to be a pure function of its arguments, so a CUDA graph may stand in.
    replayable: bool = False


def repeated_blocks(model: nn.Module, plain: Plain = lambda layer: layer) -> list[nn.Module]:
    """The outermost listed blocks that occur more than once with the same weight shapes.

    Others of their class in their list count too: a first or last block often has a layer less.
    """
    lists = _lists(model, plain)
    kinds = {block: _kind(block, plain) for blocks in lists for block in blocks}
    counts = Counter(kinds.values())
    repeated = {block for block, kind in kinds.items() if counts[kind] > 1}
    odd = set()
    for blocks in lists:
        classes = {type(block) for block in blocks if block in repeated}
        odd |= {b for b in blocks if type(b) in classes and repeated.isdisjoint(b.modules())}

    def search(module: nn.Module) -> Iterator[nn.Module]:
        if module in repeated or module in odd:
            yield module
        else:
            for child in module.children():
                yield from search(child)

    return list(dict.fromkeys(search(model)))


def numbering(blocks: Sequence[nn.Module], plain: Plain) -> Numbering:
    """The attributes that count the blocks off. In a key, each would make a compile of its own."""
    found: dict[tuple[object, str, str], dict[nn.Module, int]] = defaultdict(dict)
    for block in blocks:
        kind = _kind(block, plain)
        for module, path in _layers(block, plain).items():
            for name, value in modules.attributes(module):
                if type(value) is int:
                    found[kind, path, name][module] = value
    counting = {place[1:] for place, seen in found.items() if len(set(seen.values())) > 2}
    return {
        (module, name): min(seen.values()) > 0
        for (_, path, name), seen in found.items()
        if (path, name) in counting and len(set(seen.values())) > 1
        for module in seen
    }


def _layers(root: nn.Module, plain: Plain) -> dict[nn.Module, str]:
    """The root and all below it, each with the first path that leads there."""
    paths: dict[nn.Module, str] = {}
    waiting = [("", root)]
    while waiting:
        path, module = waiting.pop()
        if (layer := plain(module)) not in paths:
            paths[layer] = path
            waiting += reversed([(f"{path}.{n}", child) for n, child in layer.named_children()])
    return paths


def _lists(model: nn.Module, plain: Plain) -> list[list[nn.Module]]:
    holders = (holder for holder in _layers(model, plain) if isinstance(holder, _LISTS))
    return [[b for b in holder.children() if _is_worth_compiling(b, plain)] for holder in holders]


def _is_worth_compiling(block: nn.Module, plain: Plain) -> bool:
    """Single layers have nothing to fuse, and convolutions take minutes with symbolic sizes."""
    if isinstance(block, nn.ModuleList | nn.ModuleDict):
        return False
    layers = [layer for layer in _layers(block, plain) if modules.weights(layer)]
    spatial = any(
        isinstance(layer, nn.Conv2d | nn.Conv3d) and max(layer.kernel_size) > 1 for layer in layers
    )
    return len(layers) > 1 and not spatial


def _kind(block: nn.Module, plain: Plain) -> object:
    shapes = (
        (path, name, weight.shape)
        for layer, path in _layers(block, plain).items()
        for name, weight in layer.named_parameters(recurse=False)
    )
    return type(block), frozenset(shapes)
