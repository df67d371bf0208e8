"""Launches our Triton kernels on a GPU, or in Triton's interpreter where there is none."""

from functools import partial

import torch

from warmstart.kernels.driver import Tiled
from warmstart.kernels.launch import Launcher
from warmstart.kernels.library import Library, target_of


def on_gpu(folder=None):
    device = torch.device("cuda", 0)
    return Launcher(partial(Library(target_of(device), folder).load, device=device))


def interpreted(kernel, grid, *args, warps=None, stages=None, **constants):
    kernel[grid](*map(as_triton_takes_it, args), **constants)


def as_triton_takes_it(argument):
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(argument, Tiled):
        return TensorDescriptor.from_tensor(argument.tensor, list(argument.tile))
    return argument
