"""What all other packages need of ComfyUI: its releases, its job queue and the one engine."""
