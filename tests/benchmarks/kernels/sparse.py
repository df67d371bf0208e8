"""Sparse attention with its sorting and choosing, beside the dense kernels and FlexAttention.

FlexAttention is given its blocks, and nothing stands in for those that it leaves out.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from bandwidth import noise
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from triton.testing import do_bench

import support

support.load_plugin()

from support import card  # noqa: E402
from warmstart import kernels  # noqa: E402
from warmstart.approximate.attention import low_bit, run, sparse  # noqa: E402
from warmstart.kernels.sparse_reference import BLOCK  # noqa: E402
from warmstart.ops.attention_backends import CUDNN, FLASH, Attention  # noqa: E402


def flex_on_a_quarter(call):
    _, heads, tokens, _ = call.q.shape
    blocks = -(-tokens // BLOCK)
    numbers = torch.rand(1, heads, blocks, blocks, device="cuda").argsort().int()
    counts = torch.full_like(numbers[..., 0], blocks // 4)
    mask = BlockMask.from_kv_blocks(counts * 0, numbers, counts, numbers, seq_lengths=(tokens,) * 2)
    return partial(torch.compile(flex_attention, dynamic=False), *call[:3], block_mask=mask)


def milliseconds(loaded, tokens, heads, with_flex):
    call = Attention(*noise(3, 1, tokens, heads, 128, dtype=torch.bfloat16).transpose(2, 3))
    ways = {it.name: partial(it.run, call) for it in (CUDNN, FLASH)}
    ways |= {name: partial(low_bit.LowBitAttention(name).run, call) for name in low_bit.installed()}
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    for level, thinning in run.LEVELS.items():
        way = sparse.SparseAttention(loaded, thinning.share, range(tokens), on_hopper)
        ways[level] = partial(way.run, call)
    if with_flex:
        ways["FlexAttention"] = flex_on_a_quarter(call)
    return {name: do_bench(it, rep=150, return_mode="median") for name, it in ways.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["8192x24", "32768x40", "75600x40"])
    parser.add_argument("--flex", default="32768x40", help="the size to compile FlexAttention for")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    loaded, rows = kernels.load(torch.device("cuda", 0)), []
    for size in args.sizes:
        tokens, heads = map(int, size.split("x"))
        times = milliseconds(loaded, tokens, heads, size == args.flex)
        rows.append({"tokens": tokens, "heads": heads, "milliseconds": times})
        print(size, ", ".join(f"{name} {time:.2f}" for name, time in times.items()), flush=True)
        if args.out:
            args.out.write_text(json.dumps({"machine": card.describe(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
