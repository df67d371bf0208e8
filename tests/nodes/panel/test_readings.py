"""The parts of the panel's server side that a browser on a CPU cannot reach."""

import random

import pytest

from plugin.nodes.panel.diagnostics import scrub
from plugin.nodes.panel.vram import Reading, split


def test_memory_is_split_by_owner():
    parts = split(Reading(total=100, free=30, own=50), weights=35, kept=5)
    assert parts == {"weights": 35, "warmstart": 5, "reserved": 10, "others": 20, "free": 30}


def test_what_is_not_known_is_not_guessed():
    parts = split(Reading(total=100, free=30, own=None), weights=35, kept=5)
    assert parts == {"weights": 35, "warmstart": 5, "unknown": 30, "free": 30}
    assert split(Reading(total=100, free=None, own=None), weights=35, kept=5) is None


def test_parts_add_up_even_if_the_counts_disagree():
    numbers = random.Random(0)
    for _ in range(1000):
        free, own, weights, kept = (numbers.randrange(130) for _ in range(4))
        parts = split(Reading(100, free, numbers.choice([own, None])), weights, kept)
        assert (sum(parts.values()), min(parts.values()) >= 0) == (100, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("saved in /srv/Jane Doe (no room)", "saved in <path> (no room)"),
        ("in /srv/Jane Doe/her clients/acme, so", "in <path>, so"),
        ("cannot open '/mnt/Jane Doe/x.so'", "cannot open '<path>'"),
        (r"no C:\Users\Jane Doe\AppData\cl.exe here", "no <path> here"),
        (r"at \\nas\Jane Doe\models or so", "at <path> or so"),
        ("from ~/Jane/models", "from <path>"),
        ("3 keys of Jane at home.safetensors were unused", "3 keys of <file> were unused"),
        ("'jane.ckpt' is cut off", "'<file>' is cut off"),
        ("see https://pytorch.org/get, and/or 1 / 2", "see https://pytorch.org/get, and/or 1 / 2"),
    ],
)
def test_report_keeps_no_path_or_file_name(text, expected):
    cleaned = scrub({text: [text, 1]}, ["/", "/srv/Jane Doe"], ["Jane at home.safetensors"])
    assert cleaned == {expected: [expected, 1]}


@pytest.mark.parametrize("piece", ["x", "C:/ ", "<path> "])
def test_report_does_not_search_a_huge_text(piece):
    assert scrub(piece * (2_800_000 // len(piece)), [], []) == "<2,800,000 characters>"
