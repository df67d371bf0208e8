"""All other threads stand still during a capture. How that is done needs neither GPU nor torch."""

import asyncio
import collections
import hashlib
import os
import queue
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from warmstart.base.errors import ThreadBusy
from warmstart.threads import hold
from warmstart.threads.hold import other_threads_held

A_WHILE = 0.03  # seconds in which a thread that is not held gets on


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(hold, "_PATIENCE", 30.0)  # the machine may be busy


@contextmanager
def looping(*works):
    """Gives the number of rounds that each has done."""
    rounds, done = [0] * len(works), threading.Event()

    def loop(index):
        while not done.is_set():
            works[index]()
            rounds[index] += 1

    with ThreadPoolExecutor(len(works)) as pool:
        loops = [pool.submit(loop, index) for index in range(len(works))]
        try:
            yield rounds
        finally:
            done.set()
    for finished in loops:
        finished.result()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_in(thread, function):
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code.co_name == function


def test_working_threads_stand_still_and_then_go_on_as_they_were():
    tracers = set()

    def start_a_thread():
        (thread := threading.Thread(target=int)).start()
        thread.join()

    def digest():
        hashlib.sha256(bytes(2**20)).digest()  # which lets go of the GIL, as torch does

    works = digest, start_a_thread, lambda: time.sleep(0.002), lambda: tracers.add(sys.gettrace())
    with looping(*works) as rounds:
        for _ in range(5):
            with other_threads_held():
                before = rounds.copy()
                time.sleep(A_WHILE)
                assert rounds == before
            until(lambda: all(map(int.__gt__, rounds, before)))  # noqa: B023
    assert tracers == {None}


def test_thread_that_wakes_meanwhile_does_not_even_finish_its_line():
    asked, answers = queue.SimpleQueue(), collections.deque()

    def answer():
        nonlocal answers
        answers += asked.get()  # an operator, like most of what a tensor does, is no call

    (thread := threading.Thread(target=answer)).start()
    until(lambda: is_in(thread, "answer"))
    with other_threads_held():
        asked.put([1])
        time.sleep(A_WHILE)
        assert not answers
    thread.join()
    assert list(answers) == [1]


def test_idle_threads_of_a_server_are_no_obstacle():
    loop, lock, done = asyncio.new_event_loop(), threading.Lock(), threading.Event()
    (ours, theirs), (out, into) = socket.socketpair(), os.pipe()

    def take_the_lock():
        with lock:
            pass

    def read_lines():
        with open(out) as lines:
            for _ in lines:
                pass

    waits = [loop.run_forever, take_the_lock, read_lines, lambda: done.wait(timeout=max(60, 1))]
    waits += [
        lambda: theirs.recv(len("a") + 1),
        lambda: lock.acquire(True, timeout=60) and lock.release(),
    ]
    with ThreadPoolExecutor(len(waits) + 1) as pool, ours, theirs, lock:
        for wait in (*waits, int):
            pool.submit(wait)
        try:
            until(loop.is_running)
            time.sleep(A_WHILE)
            with other_threads_held():
                woken = pool.submit(int)
                time.sleep(A_WHILE)
                assert not woken.done()
        finally:
            loop.call_soon_threadsafe(loop.stop), done.set(), ours.send(b"a"), os.close(into)
    loop.close()
    assert woken.result() == 0


@pytest.mark.parametrize("directly", [False, True])
def test_thread_in_unknown_native_code_is_reported(monkeypatch, directly):
    monkeypatch.setattr(hold, "_PATIENCE", A_WHILE)
    asked = queue.SimpleQueue()
    native = asked.get

    def work():
        native({}.get("block", True))

    (thread := threading.Thread(target=native if directly else work)).start()
    until(lambda: is_in(thread, "run" if directly else "work"))
    time.sleep(A_WHILE)
    file = "threading.py" if directly else "test_hold.py"
    try:
        with pytest.raises(ThreadBusy, match=rf"using the GPU \({file}, line"):
            other_threads_held().__enter__()
    finally:
        asked.put(None)
        thread.join()


def test_thread_that_has_a_lock_which_the_holder_needs_goes_on_only_that_far(monkeypatch):
    monkeypatch.setattr(hold, "_LONGEST_HOLD", 60.0)
    lock, inside, past = threading.Lock(), queue.SimpleQueue(), threading.Event()

    def use_the_lock():
        with lock:
            inside.get()
        for _ in range(20_000):
            pass
        past.set()

    (thread := threading.Thread(target=use_the_lock)).start()
    until(lock.locked)
    with looping(int) as rounds, other_threads_held():
        before = rounds.copy()
        inside.put(None)
        with lock:
            time.sleep(A_WHILE)
        assert not past.is_set()
        assert rounds == before
    thread.join()


def test_holder_that_waits_for_a_thread_in_another_way_does_not_hang(monkeypatch):
    monkeypatch.setattr(hold, "_LONGEST_HOLD", 0.2)
    asked, answers = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(asked.get())).start()
    with other_threads_held():
        asked.put(1)
        assert answers.get(timeout=30) == 1


def test_threads_take_turns_to_hold():
    inside = []

    def take_a_turn(_):
        with other_threads_held():
            inside.append(None)
            time.sleep(0.001)
            count = len(inside)
            inside.pop()
        return count

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(take_a_turn, range(30))) == {1}


def test_held_thread_does_not_undo_a_change_to_a_variable_that_it_shares():
    shared = 0
    with looping(lambda: [shared for _ in range(1000)]), other_threads_held():
        shared = 1
    assert shared == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_reaches_a_main_thread_that_is_held():
    def interrupt():
        with other_threads_held():
            until(lambda: hold.other_threads_held._current.stopped)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(A_WHILE)

    thread = threading.Thread(target=interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        until(bool)
    signal.signal(signal.SIGINT, before)
    thread.join()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="they then have separate hooks")
def test_debugger_of_another_thread_is_left_alone():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sys.settrace, debugger := lambda *_: None).result()
        with pytest.raises(ThreadBusy, match="debugger"):
            other_threads_held().__enter__()
        assert pool.submit(sys.gettrace).result() is debugger
