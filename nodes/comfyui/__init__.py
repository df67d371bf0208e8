"""What depends on ComfyUI's internals. `compat` alone knows how its releases differ."""
