"""Threads: a plain pool for Python's batches, and workers that compiled code hands tasks to.

A tree is dozens of tasks of a few microseconds to a few milliseconds. Numba's own threads go to
sleep between them once XLA has called from several threads, and the caller then waits for each to
wake: on 20,000 rows, two were slower than one. Here parts are claimed, not assigned. The caller
starts at once and takes whatever is left, so a worker that is asleep or busy delays nothing.
"""

import ctypes
import platform
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.runtime.numba_jit import entry, inline, intrinsic

# Words of the board that all threads share. Those that are polled have a cache line each.
_OWNER, _ADDRESS, _FRAME, _WORKERS, _NEVER_FREE = range(5)
_TICKET = 16  # the number of parts, shifted by 32 bits, plus the next one to claim
_DONE = 32
_BEDS = 48  # for each worker: whether it sleeps, and the lock that it sleeps on

_HAS_PAUSE = platform.machine().lower() in ("x86_64", "amd64")
_SPINS = 10_000 if _HAS_PAUSE else 200_000  # about 0.2 ms, to bridge the gaps within a tree
_NAP_MICROSECONDS = 20

_WORD = ir.IntType(64)
# Python's locks are portable, and these calls need no GIL.
_acquire = types.ExternalFunction(
    "PyThread_acquire_lock_timed", types.intc(types.int64, types.int64, types.intc)
)
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))


@inline
def share(size: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal runs of `range(size)`."""
    return size * part // parts, size * (part + 1) // parts


def thread_count(n_jobs: int | None) -> int:
    """Threads for `n_jobs`: all cores for None or -1, all but one for -2, and so on."""
    cores = vars(numba.config)["NUMBA_NUM_THREADS"]
    if not n_jobs:
        return cores
    return n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)


def in_threads(work: Callable[[int, int], Any], size: int, batch: int, threads: int = 0) -> list:
    """Call `work(start, stop)` on batches that cover `range(size)`, and list the results."""
    if size <= batch:
        return [work(0, size)]
    with ThreadPoolExecutor(threads or thread_count(None)) as pool:
        starts = range(0, size, batch)
        return list(pool.map(lambda start: work(start, min(start + batch, size)), starts))


def _place(builder: Any, board: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(board, _WORD.as_pointer()), [index])


@intrinsic
def _read(_: Any, board: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_place(builder, *args), "seq_cst", 8)

    return types.int64(types.int64, types.int64), emit


def _atomic(operation: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, _place(builder, *args[:2]), args[2], "seq_cst")

    return intrinsic(lambda _, board, index, value: (types.int64(*[types.int64] * 3), emit))


_swap, _add = _atomic("xchg"), _atomic("add")


@intrinsic
def _replace(_: Any, board: Any, index: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old_and_success = builder.cmpxchg(_place(builder, *args[:2]), *args[2:], "seq_cst")
        return builder.extract_value(old_and_success, 1)

    return types.boolean(*[types.int64] * 4), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _HAS_PAUSE:
            kind = ir.FunctionType(ir.VoidType(), [])
            pause = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause")
            builder.call(pause, [])

    return types.void(), emit


@intrinsic
def _call(_: Any, address: Any, frame: Any, part: Any, parts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_WORD] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@inline
def _wake(board: int, worker: int) -> None:
    bed = _BEDS + 2 * worker
    if _read(board, bed) and _swap(board, bed, 0):
        _release(_read(board, bed + 1))


@inline
def _run_a_part(board: int) -> bool:
    """Returns False if no part is left. A task cannot end, or change, while one is claimed."""
    ticket = _read(board, _TICKET)
    parts, part = ticket >> 32, ticket & 0xFFFFFFFF
    if part < parts and _replace(board, _TICKET, ticket, ticket + 1):
        for worker in range(2 * part, min(2 * part + 2, parts - 1, _read(board, _WORKERS))):
            _wake(board, worker)
        _call(_read(board, _ADDRESS), _read(board, _FRAME), part, parts)
        _add(board, _DONE, 1)
    return part < parts


@inline
def run_parts(board: int, address: int, frame: int, parts: int) -> None:
    """Call `address(frame, part, parts)` for every part.

    It runs them in turn if `parts` is negative, or if another fit has the workers.
    """
    if parts <= 1 or not _replace(board, _OWNER, 0, 1):
        for part in range(abs(parts)):
            _call(address, frame, part, abs(parts))
        return
    _swap(board, _ADDRESS, address)
    _swap(board, _FRAME, frame)
    _swap(board, _DONE, 0)
    _swap(board, _TICKET, parts << 32)
    while _run_a_part(board):
        pass
    spins = 0
    while _read(board, _DONE) < parts:
        spins += 1
        _pause()
        if spins > 4 * _SPINS:  # the worker may need this core to finish
            _acquire(_read(board, _NEVER_FREE), _NAP_MICROSECONDS, 0)
    _swap(board, _OWNER, 0)


@entry
def _work(board: int, worker: int) -> None:
    bed, spins = _BEDS + 2 * worker, _SPINS
    while True:
        spins = 0 if _run_a_part(board) else spins + 1
        _pause()
        if spins > _SPINS:
            _swap(board, bed, 1)
            _acquire(_read(board, bed + 1), -1, 0)
            spins = 0


def start_workers() -> np.ndarray:
    """One for each core but the caller's. Returns the board, which must stay alive."""
    n_workers = thread_count(None) - 1
    allocate = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))
    acquire = "PyThread_acquire_lock", ctypes.pythonapi
    hold = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(acquire)
    locks = [allocate() for _ in range(n_workers + 1)]
    for lock in locks:
        hold(lock, 0)
    board = np.zeros(_BEDS + 2 * n_workers, np.int64)
    board[_WORKERS], board[_NEVER_FREE], board[_BEDS + 1 :: 2] = n_workers, locks[0], locks[1:]
    _work.compile((types.int64, types.int64))
    for worker in range(n_workers):
        arguments = board.ctypes.data, worker
        threading.Thread(target=_work, args=arguments, name="jaxboost", daemon=True).start()
    return board
