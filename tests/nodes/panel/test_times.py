import pytest
import torch

from plugin.nodes.comfyui.stopwatch import Stopwatch
from plugin.nodes.panel.times import Times


def figures(times):
    return [(row["what"], row["milliseconds"], row["eager_milliseconds"]) for row in times.rows()]


def test_first_call_of_each_way_is_left_out_and_the_rest_give_a_median():
    times = Times()
    times.add("small", "blocks", None, 9000)
    assert figures(times) == [("small", None, None)]
    for milliseconds in (10, 500, 12):
        times.add("small", "blocks", None, milliseconds)
    assert figures(times) == [("small", 12, None)]
    for milliseconds in (80, 4):
        times.add("small", "replay", None, milliseconds)
    assert figures(times) == [("small", 4, None)]


def test_eager_is_set_only_beside_calls_of_the_same_kind():
    times = Times()
    for milliseconds in (50, 5):
        times.add("small", "blocks", "first job", milliseconds)
        times.add("large", "blocks", "second job", 4 * milliseconds)
    for milliseconds in (70, 7):
        times.add_eager("small", "a job", milliseconds)
        times.add_eager("another", "a job", milliseconds)
    assert figures(times) == [("small", 5, 7), ("large", 20, None)]
    assert [times.origin(row["id"]) for row in times.rows()] == ["first job", "second job"]


def test_kind_that_was_used_longest_ago_goes():
    times = Times()
    for what in "abcdae":
        times.add(what, None, None, 1)
    assert [row["what"] for row in times.rows()] == list("acde")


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
