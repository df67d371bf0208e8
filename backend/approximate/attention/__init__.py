"""Attention that costs less than the exact one: on some blocks only, or in fewer bits."""
