"""One picture on two ranks, through diffusers' context parallelism."""

import json
import os
import subprocess
import sys
from collections import ChainMap

import pytest

from support import CHECKOUT
from support.marks import on_request

pytest.importorskip("diffusers", reason="`python dev.py test` installs it")

#: By model: its blocks, and their kinds.
MODELS = {"flux": (4, 2)} | ({"wan": (3, 1)} if os.environ.get("ALL_FAMILIES") else {})


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", "interpreted"),
        pytest.param(("cpu", "inductor"), marks=on_request),
        pytest.param(("cuda:0", "inductor"), marks=pytest.mark.gpu),
    ],
    ids=" ".join,
)
def setting(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(setting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "support.ranks", str(rank), folder, *setting, *MODELS],
            cwd=CHECKOUT / "tests",
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        printed = [it.communicate(timeout=900)[0].splitlines() for it in started]
        assert [it.returncode for it in started] == [0, 0]
        found = ([json.loads(line) for line in lines if line[:1] == b"{"] for lines in printed)
        return [ChainMap(*parts) for parts in found]
    finally:
        for process in started:
            process.kill()


@pytest.fixture(params=[f"{model} {way}" for model in MODELS for way in ("ulysses", "ring")])
def case(request):
    return request.param


def test_every_rank_gets_one_processs_result_with_eagers_collectives(ranks, case, setting):
    for found in (rank[case] for rank in ranks):
        tolerance = 1e-5 if setting[0] == "cpu" else max(3 * found["eager"]["error"], 2e-2)
        for name, scene in found.items():
            assert scene["error"] < tolerance, name
            assert scene["collectives"] == MODELS[case.split()[0]][0], name


def test_blocks_run_compiled_at_any_size(ranks, case, setting):
    blocks = MODELS[case.split()[0]][0]
    for rank in ranks:
        both, other = rank[case]["both"], rank[case]["other size"]
        assert (both["compiled_calls"], both["eager_calls"]) == (8 * blocks, 0), rank["status"]
        assert (other["compiled_calls"], other["eager_calls"], other["traces"]) == (blocks, 0, 0)
        assert both["block_replays"] or setting != ("cpu", "inductor"), both["replay"]


def test_one_rank_may_run_uncompiled(ranks, case):
    blocks, (first, second) = MODELS[case.split()[0]][0], (rank[case] for rank in ranks)
    for scene in ("taken over", "without code"):
        assert first[scene]["compiled_calls"] == second[scene]["eager_calls"] == blocks


def test_ranks_that_start_together_compile_once(ranks):
    for model, (_, kinds) in MODELS.items():
        first = [rank[f"{model} ulysses"]["both"] for rank in ranks]
        assert sum(it["compiles"] for it in first) == kinds
        assert sum(it["cache_loads"] for it in first) == kinds
