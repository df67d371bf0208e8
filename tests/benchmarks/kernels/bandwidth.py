"""Times a kernel beside the PyTorch that it replaces, and on feature maps beside a plain copy."""

from functools import partial

import torch
from triton.testing import do_bench, do_bench_cudagraph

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


def beside_reference(name, cases):
    """For kernels too short to time one by one. Each case is a list of the kernel's arguments."""
    support.load_plugin()
    from warmstart import kernels

    both = kernels.references(), kernels.load(torch.device("cuda", 0))
    for label, arguments in cases.items():
        calls = (partial(getattr(source, name), *arguments) for source in both)
        eager, ours = (do_bench_cudagraph(c, rep=5, return_mode="median") * 1000 for c in calls)
        print(f"{name} {label}: PyTorch {eager:.1f} us, ours {ours:.1f} us")


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")
