"""A buffer of the ring is neither read too early nor overwritten too soon."""

import pytest
import torch

from warmstart.torchutil import devices
from warmstart.weights.ring import BUFFERS, Ring

pytestmark = pytest.mark.gpu
SIZE, TURNS = 2**20, 4 * BUFFERS


@pytest.mark.parametrize("slow", ["upload", "block", "download"])
def test_each_turn_sees_its_own_bytes_whichever_stream_lags(slow):
    def lag(part):
        devices.stall(5 * (part == slow))

    ring, seen = Ring(torch.device("cuda", 0)), []
    ring.begin_step()
    sources = [torch.full((SIZE,), n, dtype=torch.uint8).pin_memory() for n in range(TURNS)]
    kept = [torch.zeros(SIZE, dtype=torch.uint8).pin_memory() for _ in sources]
    for turn, source in enumerate(sources):
        buffer = ring.buffers[turn % BUFFERS]
        if turn % 4 == 0 or not buffer.bytes.numel():
            ring.grow(buffer, SIZE + turn)
        with ring.uploading(buffer):
            lag("upload")
            buffer.bytes[:SIZE].copy_(source, non_blocking=True)
        ring.acquire(buffer)
        lag("block")
        seen.append(buffer.bytes[:SIZE].add_(1).clone())
        ring.release(buffer)
        with ring.downloading(buffer):
            lag("download")
            kept[turn].copy_(buffer.bytes[:SIZE], non_blocking=True)
    ring.finish()
    for results in (kept, seen):
        assert [it.unique().tolist() for it in results] == [[n + 1] for n in range(TURNS)]
