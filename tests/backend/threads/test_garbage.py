import gc
import weakref

import pytest

from warmstart.threads import garbage


class Cycle:
    def __init__(self):
        self.itself = self


def drop_a_cycle():
    return weakref.ref(Cycle())


def test_new_garbage_is_collected_when_asked_and_older_garbage_is_not():
    held = Cycle()
    older = weakref.ref(held)
    with garbage.set_apart() as collect:
        del held
        newer = drop_a_cycle()
        crowd = [[] for _ in range(200_000)]  # enough to set off collections
        assert older() and newer()
        del crowd
        collect()
        assert older() and not newer()
    gc.collect()
    assert not older()


def test_garbage_from_just_before_is_gone_on_entry():
    with garbage.paused():
        recent = drop_a_cycle()
        with garbage.set_apart():
            assert not recent()


def test_collector_is_left_as_it_was_found():
    with pytest.raises(KeyError), garbage.set_apart():
        with garbage.paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
