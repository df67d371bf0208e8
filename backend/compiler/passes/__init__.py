"""Rewrites a traced graph where Inductor cannot fuse: into matrix products and attention.

`marks` keeps layers whole in the trace. `patterns` and `quantised` look for layers, not for models,
and never move work across a write or a callout. `ops.fused` runs the result.
"""
