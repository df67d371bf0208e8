"""Compiled code and tuning choices on disk, and bundles of them. Nothing here imports torch."""
