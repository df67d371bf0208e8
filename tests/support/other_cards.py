"""Compiles every kernel for a card that need not be here: `python -m support.other_cards 86`.

Names of kernels may follow, to build only those.
Prints the shared memory that each form needs, as JSON. It is a process of its own, since the tests
run Triton's interpreter where there is no GPU.
"""

import json
import sys
from operator import methodcaller

import torch

import support


def calls(capability, dtype):
    """Each kernel's name and arguments, in the largest forms that models give it."""
    from warmstart.kernels.quantised.gguf_blocks import BlockType
    from warmstart.kernels.quantised.rounding import Rows, RowStep
    from warmstart.kernels.sparse_reference import Choice, Keys
    from warmstart.ops import attention_backends, int8

    def zeros(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype)

    x, vector, scale = zeros(2, 64, 1280), zeros(1280), zeros(dtype=torch.float32)
    yield "group_norm", (x, 32, vector, vector, 1e-5)
    yield "group_norm", (zeros(1, 2048, 1280), 32, vector, vector, 1e-5)
    yield "gather_moments", (x,)
    yield "add_with_moments", (x, x, vector)
    yield "residual_add", (x, x, vector)
    yield "rms_norm", (x, vector, vector)
    yield "softmax", (zeros(64, 4096, dtype=torch.float32), 4096, 1.0, dtype)
    yield "silu_linear", (x[0], zeros(320, 1280), zeros(320))
    for halves, heads in ((False, 1), (True, 40)):
        matrices = zeros(1, 9, heads, 64, 2, 2, dtype=torch.float32)
        yield "rope", ([zeros(1, 9, 40, 128)], [zeros(5120)], 1e-6, matrices, halves)
        yield "rope_in_place", (zeros(1, 9, 40, 128), [zeros(128)], 1e-6, matrices, halves)
    for width in attention_backends.own_heads(divmod(capability, 10)):
        yield "attend", (*[zeros(2, 77, 8, width)] * 3, 1.0)
    keys, order = zeros(2, 512, 128), zeros(2, 512, dtype=torch.int64)
    yield "nearest", (keys, keys[:, :4])
    yield "arrange", (keys, order, 64, True)
    arranged = Keys(keys, keys, *[zeros(2, 8, 128)] * 2)
    choice = Choice(order.view(2, 4, -1)[..., :2], 0)
    yield "attend_blocks", (keys, order, arranged, choice, 1.0, keys, capability == 90)
    wide, tokens, gain = zeros(32, 12288), zeros(32, 3072), zeros(1, 3072, dtype=torch.float32)
    if capability >= 89:  # ComfyUI multiplies in fp8 on no other card, and neither do we
        yield from (("quantise", (wide, tokens, given)) for given in (None, scale))
    yield "int8_rows", (Rows(wide, RowStep.GELU, before=tokens), 256)
    yield "int8_rows", (Rows(wide, RowStep.SWIGLU, wide), 0)
    yield "int8_rows", (Rows(tokens, RowStep.LAYER_NORM, gain=gain, shift=gain), 256)
    rounded, scales = tokens.to(torch.int8), zeros(32, 1, dtype=torch.float32)
    for few_rows in (False, True):
        for tiling in int8.tilings(divmod(capability, 10), few_rows=few_rows):
            yield "int8_product", (rounded, scales, rounded, scales, zeros(32), dtype, tiling)
    for kind in (torch.float8_e4m3fn, torch.float8_e5m2):
        yield "widen", (tokens.to(kind), scale, dtype)
    for kind in BlockType:
        data = zeros(32, 3072 // kind.value[0] * kind.value[1], dtype=torch.uint8)
        yield "unpack", (data, kind, torch.float16, zeros(32, 128), zeros(128, 3072), dtype)


def main(capability, names):
    support.load_plugin()
    from warmstart import kernels
    from warmstart.kernels.binaries import Target
    from warmstart.kernels.library import Library

    library, needed = Library(Target("cuda", capability, 32), None), {}
    for name, arguments in calls(capability, torch.bfloat16):
        if names and name not in names:
            continue
        forms = kernels.forms_for(methodcaller(name, *arguments))
        needed.setdefault(name, []).extend(library.binary(form).shared for form in forms)
    print(json.dumps(needed))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
