"""Finds compiled code for a call of a block. Start with `cache`."""
