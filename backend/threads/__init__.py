"""Keeps threads out of each other's way: they take turns at steps, and stand still for captures."""
