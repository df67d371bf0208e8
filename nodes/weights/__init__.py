"""Lends ComfyUI's weights to the engine, in any format and wherever they are kept."""
