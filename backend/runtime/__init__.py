"""Runs a model's steps. Start with `run`, then `blocks`."""
