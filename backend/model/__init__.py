"""Reads a model: its blocks, what decides their results, and whether a fast form agrees."""
