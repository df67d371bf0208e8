import pytest
import torch

from plugin.nodes.comfyui.stopwatch import Stopwatch


@pytest.mark.gpu
def test_lap_covers_the_gpus_work_without_waiting_for_it():
    stopwatch, laps = Stopwatch(torch.device("cuda")), []
    outer = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    start = stopwatch.mark()
    outer[0].record()
    torch.cuda._sleep(2 * 10**9)  # cycles
    outer[1].record()
    stopwatch.lap(start, laps.append)
    assert (laps, outer[1].query()) == ([], False)
    stopwatch.close()
    assert laps[0] >= outer[0].elapsed_time(outer[1])
