"""Puts the engine into a MODEL, a CONTROL_NET or a VAE. A step begins in `sampler`."""
