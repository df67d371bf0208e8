"""Holds the process's other threads still while a CUDA graph is captured. See `hold`."""
