"""Rewrites a traced graph where Inductor cannot: around matrix products and attention.

`marks` keeps layers whole in the trace, `patterns` finds them.
`ops.fused` runs the result.
"""
