"""Says which parts of a model are compiled or rewritten, and finds them in an unknown one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..base.packages import package_of
from ..torchutil import modules
from .structure import Numbering

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST = 0.8  # of a block's weights
#: `Layers.plain_layer`. An adapter must not change which blocks are alike.
Plain = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Rewrite:
    """A faster form of a block, as a function of `ChannelsLast`, the block and its arguments."""

    applies: Callable[[nn.Module], bool]
    forward: Callable[..., Any]
    inner_list: str | None = None  # a child list of blocks that it calls but does not own
    #: Makes another form of its convolution weight, for `forward` to get as `derived`.
    derive: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Family:
    """With no `regions` named, the model's repeated blocks are its regions."""

    name: str = "general"
    regions: tuple[type[nn.Module], ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    #: Its step is known to be a pure function of its arguments, so it may be replayed whole.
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


def repeated_parts(model: nn.Module, plain: Plain) -> list[nn.Module]:
    """For a model whose blocks all have a convolution: their attention and its like."""
    holders = (holder for holder in _layers(model, plain) if isinstance(holder, _LISTS))
    found = (part for holder in holders for b in holder.children() for part in parts(b, plain))
    kinds = {
        part: _kind(part, plain)
        for part in found
        if any(isinstance(layer, nn.Linear) for layer in _layers(part, plain))
    }
    counts = Counter(kinds.values())
    return [part for part, kind in kinds.items() if counts[kind] > 1]


def added_blocks(
    model: nn.Module, is_known: Callable[[nn.Module], bool], packages: Collection[str], plain: Plain
) -> list[nn.Module]:
    """The outermost blocks that hold no known one, and repeat or are from none of the packages."""
    listed: list[nn.Module] = []
    foreign: list[nn.Module] = []

    def search(module: nn.Module) -> bool:
        """Whether it holds a known block."""
        holds_any = False
        for child in module.children():
            lengths = len(listed), len(foreign)
            if is_known(child) or search(child):
                holds_any = True
            elif package_of(type(plain(child)).__module__) not in packages:
                del listed[lengths[0] :], foreign[lengths[1] :]
                foreign.extend([child] * (len(_weighted(child, plain)) > 1))
            elif isinstance(module, _LISTS) and is_worth_compiling(child, plain):
                del listed[lengths[0] :]
                listed.append(child)
        return holds_any

    search(model)
    counts = Counter(_kind(block, plain) for block in listed)
    return [*foreign, *(block for block in listed if counts[_kind(block, plain)] > 1)]


def parts(block: nn.Module, plain: Plain) -> Iterator[nn.Module]:
    """The largest that can be compiled without it, such as its attention and its feed-forward."""
    for child in block.children():
        if is_worth_compiling(child, plain):
            yield child
        else:
            yield from parts(child, plain)


def cores(block: nn.Module, plain: Plain) -> list[nn.Module]:
    """What to compile of an added block: itself, or the listed blocks that it only wraps.

    A wrapper tends to hold what changes from job to job, such as a count of frames or a mask.
    """
    listed = [inner for blocks in _lists(block, plain) for inner in blocks]
    below = {module for inner in listed for module in inner.modules() if module is not inner}
    inner = [module for module in listed if module not in below]
    only_wraps = not isinstance(block, nn.Sequential) and is_most_of(inner, block)
    return [block] if is_worth_compiling(block, plain) and not only_wraps else inner


def is_most_of(inner: Sequence[nn.Module], block: nn.Module) -> bool:
    sizes = [sum(weight.numel() for weight in it.parameters()) for it in (block, *inner)]
    return sum(sizes[1:]) >= _MOST * sizes[0]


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
    return [[b for b in holder.children() if is_worth_compiling(b, plain)] for holder in holders]


def is_worth_compiling(block: nn.Module, plain: Plain) -> bool:
    """Single layers have nothing to fuse, and convolutions take minutes with symbolic sizes."""
    if isinstance(block, nn.ModuleList | nn.ModuleDict):
        return False
    layers = _weighted(block, plain)
    spatial = any(
        isinstance(layer, nn.Conv2d | nn.Conv3d) and max(layer.kernel_size) > 1 for layer in layers
    )
    return len(layers) > 1 and not spatial


def _weighted(block: nn.Module, plain: Plain) -> list[nn.Module]:
    return [layer for layer in _layers(block, plain) if modules.weights(layer)]


def _kind(block: nn.Module, plain: Plain) -> object:
    shapes = (
        (path, name, weight.shape)
        for layer, path in _layers(block, plain).items()
        for name, weight in layer.named_parameters(recurse=False)
    )
    return type(block), frozenset(shapes)
