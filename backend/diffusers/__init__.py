"""The engine for diffusers and plain PyTorch, behind `warmstart.compile`."""
