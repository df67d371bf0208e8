"""Captures CUDA graphs and replays them. Start with `cache`."""
