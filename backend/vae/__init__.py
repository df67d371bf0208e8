"""Runs autoencoders channels-last on cuDNN and our own kernels, at any size.

A host describes an encoder or a decoder as a row of `stages`. `speedup` runs that row.
"""
