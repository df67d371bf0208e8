import pytest

from plugin.nodes.panel.lines import summarise
from warmstart.base.status import IN_BACKGROUND
from warmstart.compiler.queue import Cancelled

READY = {
    "state": "compiled", "blocks": 70, "compiled_blocks": 70, "uncompiled": {}, "from_store": False,
    "compiles_finished": 0, "compiles_failed": 0, "compiles_total": 0, "callouts": {},
}  # fmt: skip
WAITED = {"state": "uncompiled", "compiled_blocks": 0, "uncompiled": {IN_BACKGROUND: 70}}
OVER = {"compiles_finished": 9, "compiles_total": 9}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("ready", "Ready", ())),
        ({"from_store": True}, ("cached", "Loaded from cache", ())),
        (WAITED | OVER | {"compiles_finished": 2}, ("compiling", "Compiling 3 of 9", ())),
        ({"callouts": {"a patch": 7}}, ("ready", "Ready", ("compiled around a patch",))),
        (
            {"callouts": dict.fromkeys("ABCD", 7)},
            ("ready", "Ready", ("compiled around A and B and 2 more",)),
        ),
        (WAITED, ("starting", "Starting", ())),
        (WAITED | OVER, ("compiled", "Compiled. The next run uses it", ())),
        (
            WAITED | OVER | {"compiles_failed": 2},
            ("stopped", "Compiling stopped", ("2 of 9 compiles were cancelled or failed",)),
        ),
        (
            WAITED | OVER | {"uncompiled": {str(Cancelled()): 70}},
            ("stopped", "Compiling stopped", ("it was cancelled",)),
        ),
        (
            {"state": "partly compiled", "compiled_blocks": 67, "uncompiled": {"a hook": 3}},
            ("partial", "Partly uncompiled", ("3 of 70 blocks: a hook",)),
        ),
        (
            {"state": "uncompiled", "blocks": 0, "compiled_blocks": 0, "uncompiled": {"why": 0}},
            ("uncompiled", "Uncompiled", ("why",)),
        ),
    ],
)
def test_model_is_put_in_words(changes, expected):
    assert summarise(READY | changes) == expected
