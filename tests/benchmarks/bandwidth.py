"""Times a kernel on feature maps, beside the PyTorch that ComfyUI runs and beside a plain copy."""

import torch
from triton.testing import do_bench

import support

UNET = [(2, 320, 128, 128), (2, 960, 128, 128), (2, 1280, 32, 32)]
VAE = [(1, 512, 256, 256), (1, 256, 512, 512), (1, 128, 1024, 1024), (1, 128, 2048, 2048)]


def microseconds(function):
    return do_bench(function, warmup=5, rep=30, return_mode="median") * 1000


def report(name, passes, make, shapes, dtype=torch.bfloat16):
    """`make(kernels, x, tokens)` gives both functions. The data must move `passes` times."""
    support.load_plugin()
    from warmstart import kernels

    loaded = kernels.load(torch.device("cuda", 0))
    large = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    copying = large.nbytes / microseconds(lambda: large[0].copy_(large[1])) / 1000
    for shape in shapes:
        x = torch.randn(shape, dtype=dtype, device="cuda")
        eager, ours = map(microseconds, make(loaded, x, x.flatten(2).mT.contiguous()))
        rate = passes * x.nbytes / ours / 1000
        print(
            f"{name} {shape}: eager {eager:.0f} us, ours {ours:.0f} us, "
            f"{rate:.0f} GB/s, {rate / copying:.0%} of a copy's {copying:.0f}"
        )
