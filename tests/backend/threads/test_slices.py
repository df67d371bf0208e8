"""Work that runs only while another thread waits for it."""

import gc
import importlib
import sys
import threading

import pytest

from warmstart.threads import garbage, slices
from warmstart.threads.hold import other_threads_held
from warmstart.threads.slices import Sliced


def never():
    return False


def counting(done, steps=3):
    def work():
        for step in range(steps):
            slices.pause_point()
            done.append(step)

    return work


def test_work_stands_still_between_its_slices():
    work = Sliced("test", counting(done := []))
    for expected in ([], [0], [0, 1]):
        work.give(never)
        work.join(0.02)
        assert done == expected and not work.done
    work.give(lambda: True)
    assert done == [0, 1, 2] and work.done


def test_pause_point_does_nothing_on_other_threads():
    counting(done := [])()
    assert done == [0, 1, 2]


def test_giver_gets_the_works_exception():
    work = Sliced("test", sys.exit)
    with pytest.raises(SystemExit):
        work.give(never)
    assert work.done


def test_paused_work_holds_up_neither_the_collector_nor_a_capture():
    def traced():
        with garbage.paused():
            sys.settrace(tracer := lambda *_: None)
            slices.pause_point()
            found.append((gc.isenabled(), sys.gettrace() is tracer))

    work, found = Sliced("test", traced), []
    work.give(never)
    assert gc.isenabled()
    with other_threads_held():
        pass
    with other_threads_held(work):
        work.give(never)
    assert found == [(False, True)] and gc.isenabled()


def test_whoever_wants_the_lock_of_paused_work_lets_it_finish():
    def locked():
        with lock:
            counting(done)()

    lock, done = slices.Lock(), []
    Sliced("test", locked).give(never)
    with lock:
        assert done == [0, 1, 2]


def test_imports_pause_between_modules_but_hold_up_no_other_importer(tmp_path, monkeypatch):
    (tmp_path / "sliced_outer.py").write_text("import sliced_inner\nWHOLE = True\n")
    (tmp_path / "sliced_inner.py").write_text("import threading\nBY = threading.get_ident()\n")
    monkeypatch.syspath_prepend(tmp_path)

    def importing():
        with slices.pausing_between_imports():
            importlib.import_module("sliced_outer")
        counting(done)()

    work, done = Sliced("test", importing), []
    work.give(never)
    assert "sliced_inner" not in sys.modules
    assert importlib.import_module("sliced_outer").WHOLE
    assert sys.modules["sliced_inner"].BY == work.ident != threading.get_ident()
    work.join(0.05)
    assert done == []
    work.give(lambda: True)
