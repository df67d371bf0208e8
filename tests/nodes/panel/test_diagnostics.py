"""The diagnostic report keeps no path and no file name."""

import pytest

from plugin.nodes.panel.diagnostics import scrub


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
