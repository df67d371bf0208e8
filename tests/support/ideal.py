"""A denoiser that needs no weights: the best there is for values that lie near one of two means."""

import torch

_APART, _SPREAD = 0.5, 0.3


def denoised(x, signal, noise, centre):
    """Of `x = signal * picture + noise * randn`. The means lie on both sides of `centre`."""
    variance = (signal * _SPREAD) ** 2 + noise**2
    mean = centre + _APART * torch.tanh(signal * _APART * (x - signal * centre) / variance)
    return mean + signal * _SPREAD**2 / variance * (x - signal * mean)
