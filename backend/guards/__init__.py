"""Finds out which state a block's Python can reach, and notices when any of it changes."""
