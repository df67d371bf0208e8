"""A batch on Ray: one ComfyUI for each GPU, which share what they compile.

`session` joins a cluster and `fleet` places an `actor` on each GPU. Bundles travel between each
actor's `exchange` and the `pool` of the command.
"""
