"""Kernels for numbers of 8 bits or fewer. `rounding` and `gguf_blocks` are references."""
