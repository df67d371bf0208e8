"""Keeps the calls of patched layers in a graph, in the order of the source."""

from torch import fx


def keep_in_order(graph: fx.Graph) -> None:
    """Call it before unused nodes are removed."""
