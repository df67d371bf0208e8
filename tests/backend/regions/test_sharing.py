"""Equal cards share their code, and of several processes that need it one compiles."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from support.processes import python
from support.simulated import interpreted
from support.toys import Session, Stack, tokens
from warmstart.base.status import IN_BACKGROUND
from warmstart.regions import cache
from warmstart.store import claims

HOLD = """
from pathlib import Path
from warmstart.store.claims import Claim
print((claim := Claim(Path(sys.argv[1]), "a block")).is_anothers(), flush=True)
import time; time.sleep(600)
"""


def sample(engine, **options):
    with Session(engine, Stack(), **options) as step:
        assert_close(step(tokens()), step.model(tokens()))
    return step


@pytest.fixture
def compiling(quick_engine, monkeypatch):
    """It is a rank whose first compile is under way, and ends once the test calls `finish`."""
    ranks = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
    monkeypatch.setattr(cache, "distributed", ranks)
    jobs, submit = [], quick_engine.queue.submit
    monkeypatch.setattr(quick_engine.queue, "submit", jobs.append)
    sample(quick_engine, background=True)
    jobs[0].remote = None
    return lambda: submit(jobs[0])


def test_background_compile_is_left_to_the_rank_that_began_it(quick_engine, compiling, monkeypatch):
    other = interpreted.engine(quick_engine.store.root, monkeypatch)
    step = sample(other, background=True)
    assert step.report.uncompiled == {IN_BACKGROUND: 2} and not step.counted["traces"]
    compiling()
    counted = sample(other, background=True).counted
    assert (counted["compiles"], counted["cache_loads"], counted["compiled_calls"]) == (0, 1, 2)


def test_no_run_waits_for_anothers_background_compile(quick_engine, compiling, monkeypatch):
    assert sample(interpreted.engine(quick_engine.store.root, monkeypatch)).counted["compiles"] == 1


def test_other_programs_compile_for_themselves(quick_engine, compiling, monkeypatch):
    monkeypatch.setattr(cache, "distributed", torch.distributed)
    other = interpreted.engine(quick_engine.store.root, monkeypatch)
    assert sample(other, background=True).counted["compiles"] == 1


def test_claim_ends_with_its_process_or_after_a_while(tmp_path, monkeypatch):
    claim = claims.Claim(tmp_path, "a block")
    with python(HOLD, tmp_path) as holder:
        try:
            assert holder.stdout.readline().strip() == "False" and claim.is_anothers()
            assert not claims.Claim(tmp_path, "another block").is_anothers()
            with monkeypatch.context() as patch:
                patch.setattr(claims, "_PATIENCE", -1)
                assert not claim.is_anothers()
        finally:
            holder.kill()
    assert not claim.is_anothers() and claims.Claim(tmp_path, "a block").is_anothers()


def test_without_a_place_for_claims_it_compiles(quick_engine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(claims.scratch, "inductor_folder", lambda: str(tmp_path / "file"))
    assert sample(quick_engine).counted["compiles"] == 1


def test_key_names_no_card_but_tells_an_input_on_another(quick_engine, monkeypatch):
    requests, run = [], quick_engine.regions.run
    monkeypatch.setattr(quick_engine.regions, "run", lambda *it: requests.append(it[0]) or run(*it))
    sample(quick_engine)
    request, lines = requests[0], requests[0].weights.lines

    def key(home, inputs):
        request.host.device = torch.device(home)
        request.weights.lines = [line.replace("cpu", home) for line in lines]
        request._input_layouts = [it._replace(device=inputs) for it in request._input_layouts]
        return request.key()

    assert key("cuda:0", "cuda:0") == key("cuda:1", "cuda:1") != key("cuda:1", "cuda:0")
