"""Traces a block: in a worker wherever it can go there, and otherwise here, in slices."""
