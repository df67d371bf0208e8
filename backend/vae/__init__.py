"""Runs autoencoders channels-last on cuDNN and our own kernels, at any size.

With `describe`, a host turns an encoder or a decoder into a `network`, which is a row of `stages`.
A `runner` runs that in its place, once it has passed the `checks`. Nothing is compiled for a size.
"""
