"""Compiling with Numba, and running the result on host threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numba.extending
import numpy as np
from numba.core.ccallback import CFunc

from jaxboost.cache import digest_of_sources
from jaxboost.numba_cache import keep_on_disk
from jaxboost.numba_linking import ForLinking

# Indexing with an unsigned number spares Numba's check for a negative one.
U: Any = np.uint64
# Callers leave out the first argument, which a type checker cannot know.
intrinsic: Any = numba.extending.intrinsic

_COMPILED = ("native.py", "kernels/*.py", "kernels/cpu/*.py", "data/bins.py", "data/matrix.py")
# Numba's cache notices a change only in a function's own file, so names carry this digest.
SOURCES = digest_of_sources(*_COMPILED)[:12]

_FOR_KERNELS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": ForLinking,
}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile a function for other kernels. It cannot allocate, so it counts no references."""
    return numba.njit(**_FOR_KERNELS)(fn)


def inline(fn: Callable[..., Any]) -> Any:
    """Compile a kernel into the bodies of its callers."""
    return numba.njit(**_FOR_KERNELS, forceinline=True)(fn)


def entry(fn: Any) -> Any:
    """Compile a function that may allocate and that Python may call. It is cached on disk."""
    fn.__qualname__ += f"_{SOURCES}"
    return keep_on_disk(numba.njit(_nrt=True, error_model="numpy", nogil=True)(fn), fn)


def callback(fn: Any, signature: Any) -> Any:
    """Compile a function for C to call, as `numba.cfunc` does. It is cached on disk."""
    compiled = CFunc(fn, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    keep_on_disk(compiled, fn).compile()
    return compiled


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
