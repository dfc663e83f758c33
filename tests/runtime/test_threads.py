"""The workers that compiled code hands parts to, and the pool for Python's batches."""

import ctypes
import threading
import time
from concurrent.futures import Future
from functools import cache
from itertools import pairwise
from unittest import mock

import numba
import numpy as np
import pytest

from jaxboost.runtime import threads
from jaxboost.runtime.threads import in_threads, run_parts, share, thread_count

PATIENCE = 120  # seconds, after which a hang counts as a failure
TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


@cache  # workers never end, so their board must stay alive
def board_with(n_workers):
    with mock.patch.object(threads, "thread_count", lambda _: n_workers + 1):
        return threads.start_workers()


@numba.njit(nogil=True)
def hand_out(board, address, first_frame, n_tasks, parts):
    for frame in range(first_frame, first_frame + n_tasks):
        run_parts(board, address, frame, parts)


def start(board, task, parts, first_frame=0, n_tasks=1):
    """Run tasks from a new thread. The future has that thread's id."""
    outcome, callback = Future(), TASK(task)

    def call():
        address = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            hand_out(board.ctypes.data, address, first_frame, n_tasks, parts)
            outcome.set_result(threading.get_ident())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def all_asleep(board):
    for _ in range(100 * PATIENCE):
        if board[threads._BEDS :: 2].all():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("n_workers", [0, 1, 3])
@pytest.mark.parametrize("parts", [0, 1, 2, 3, 4, 5, 64])
def test_every_part_of_every_task_runs_once_and_before_the_next_task(n_workers, parts):
    calls = []
    start(board_with(n_workers), lambda *call: calls.append(call), parts, 7, 200).result(PATIENCE)
    assert sorted(calls) == [(f, part, parts) for f in range(7, 207) for part in range(parts)]
    frames = [frame for frame, *_ in calls]
    assert frames == sorted(frames)


@pytest.mark.parametrize("parts", [1, -1, -6])
def test_a_lone_part_or_a_negative_count_runs_in_turn_on_the_caller(parts):
    calls = []

    def task(_, part, parts):
        time.sleep(0.005)  # which would let a worker in
        calls.append((part, parts, threading.get_ident()))

    caller = start(board_with(3), task, parts).result(PATIENCE)
    assert calls == [(part, abs(parts), caller) for part in range(abs(parts))]


@pytest.mark.parametrize("n_workers", [1, 3, 6])
def test_idle_workers_sleep_and_all_wake_for_a_task(n_workers):
    board = board_with(n_workers)
    for _ in range(3):
        assert all_asleep(board)
        meeting = threading.Barrier(n_workers + 1, timeout=PATIENCE)
        start(board, lambda *_, m=meeting: m.wait(), n_workers + 1).result(2 * PATIENCE)
        assert not meeting.broken


def test_the_caller_waits_for_a_slow_worker():
    board, meeting, finished = board_with(1), threading.Barrier(2, timeout=PATIENCE), []

    def task(_, part, parts):
        meeting.wait()
        if threading.current_thread().name == "jaxboost":
            time.sleep(0.3)
        finished.append(part)

    assert all_asleep(board)
    start(board, task, 2).result(2 * PATIENCE)
    assert sorted(finished) == [0, 1]


def test_a_second_caller_does_not_wait_for_the_workers():
    board, calls = board_with(3), []
    begun, may_end = threading.Event(), threading.Event()

    def hold(*_):
        begun.set()
        may_end.wait(2 * PATIENCE)

    first = start(board, hold, 2)
    try:
        assert begun.wait(PATIENCE)
        second = start(board, lambda _, part, parts: calls.append((part, threading.get_ident())), 5)
        caller = second.result(PATIENCE)
        assert calls == [(part, caller) for part in range(5)]
        assert not first.done()
    finally:
        may_end.set()
    first.result(PATIENCE)


def test_concurrent_callers_each_get_their_own_parts():
    calls = {parts: [] for parts in (2, 3, 7, 16)}
    callers = [
        start(board_with(3), lambda *call, own=own: own.append(call), parts, 1000 * parts, 300)
        for parts, own in calls.items()
    ]
    for caller, (parts, own) in zip(callers, calls.items(), strict=True):
        caller.result(PATIENCE)
        frames = range(1000 * parts, 1000 * parts + 300)
        assert sorted(own) == [(frame, part, parts) for frame in frames for part in range(parts)]


@numba.njit
def shares(size, parts):
    return [share(size, part, parts) for part in range(parts)]


@pytest.mark.parametrize("size", [0, 1, 5, 1000, 2**31 - 1])
def test_shares_cover_a_range_evenly(size):
    for parts in (1, 2, 7, 64):
        found = shares(size, parts)
        assert (found[0][0], found[-1][1]) == (0, size)
        assert all(before[1] == after[0] for before, after in pairwise(found))
        assert np.ptp(np.diff(found)) <= 1


def test_n_jobs_counts_as_in_scikit_learn_but_none_is_all(monkeypatch):
    monkeypatch.setitem(vars(numba.config), "NUMBA_NUM_THREADS", 8)
    expected = {None: 8, -1: 8, -2: 7, -8: 1, -100: 1, 1: 1, 3: 3, 20: 20}
    assert {n_jobs: thread_count(n_jobs) for n_jobs in expected} == expected


@pytest.mark.parametrize("n_threads", [0, 1, 3])
@pytest.mark.parametrize("size", [0, 9, 10, 11, 95])
def test_batches_cover_the_range_once_and_come_back_in_order(size, n_threads):
    batches = in_threads(lambda start, stop: list(range(start, stop)), size, 10, n_threads)
    assert [i for batch in batches for i in batch] == list(range(size))
    assert max(map(len, batches)) <= 10


def test_batches_run_side_by_side_unless_there_is_only_one():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    assert sorted(in_threads(lambda *_: meeting.wait(), 3, 1, 3)) == [0, 1, 2]
    assert in_threads(lambda *_: threading.get_ident(), 10, 10, 3) == [threading.get_ident()]


def test_an_error_in_a_batch_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda start, _: 1 / (start - 20), 50, 10, 2)
