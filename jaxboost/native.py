"""Compiling with Numba, and running the result on host threads."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np

# Indexing with an unsigned number spares Numba's check for a negative one.
U: Any = np.uint64
# Callers leave out the first argument, which a type checker cannot know.
intrinsic: Any = numba.extending.intrinsic

_COMPILED = ("native.py", "kernels/*.py", "kernels/cpu/*.py", "data/bins.py", "data/matrix.py")


def _digest_sources() -> str:
    root = Path(__file__).parent
    paths = sorted(path for pattern in _COMPILED for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


# Numba's cache notices a change only in a function's own file, so names carry this digest.
SOURCES = _digest_sources()


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile a function for other kernels. It cannot allocate, so it counts no references."""
    return numba.njit(
        _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(fn)


def inline(fn: Callable[..., Any]) -> Any:
    """Compile a kernel into the bodies of its callers."""
    return numba.njit(
        _nrt=False,
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        forceinline=True,
    )(fn)


def entry(fn: Any) -> Any:
    """Compile a function that may allocate and that Python may call. It is cached on disk."""
    fn.__qualname__ += f"_{SOURCES}"
    return numba.njit(_nrt=True, error_model="numpy", nogil=True, cache=True)(fn)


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


def in_threads(work: Callable[[int, int], Any], size: int, batch: int, threads: int) -> list[Any]:
    """Call `work(start, stop)` on batches that cover `range(size)`, and list the results."""
    if size <= batch:
        return [work(0, size)]
    with ThreadPoolExecutor(threads) as pool:
        starts = range(0, size, batch)
        return list(pool.map(lambda start: work(start, min(start + batch, size)), starts))


def read_only(array: Any) -> np.ndarray:
    """A view that Numba types the same way whoever owns the memory, so that it compiles once."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
