"""Operators that compiled code calls: products with 8-bit weights, and calls in two steps."""
