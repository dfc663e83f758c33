"""The CUDA kernels on the GPU if there is one, and otherwise on threads of the host."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxboost.kernels.cuda import CudaKernels
from jaxboost.runtime.ptx import Grid, compile_kernel

ON_GPU = jax.default_backend() == "gpu"
_JUNK, _MARGIN = 0xDEADBEEF, 64


def launch_on_host(kernel, grid, sizes, reads, updates):
    compiled = compile_kernel(kernel, tuple(a.dtype for a in (*reads, *updates)))

    def run(*arrays):
        arrays = [np.array(a, order="C") for a in (np.int32(sizes), *arrays)]
        _run_grid(compiled.address, grid, arrays)
        return tuple(arrays[-len(updates) :])

    shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in updates)
    return jax.pure_callback(run, shapes, *reads, *updates, vmap_method="sequential")


def _run_grid(address, grid, arrays):
    """Each thread runs alone up to its next barrier, so a missing one changes the result."""
    shared = np.full((grid.blocks, grid.shared_words + 2 * _MARGIN), _JUNK, np.uint32)
    turn, barrier = threading.Lock(), threading.Barrier(grid.threads, timeout=600)
    kinds = [ctypes.c_int32] * 4 + [ctypes.c_void_p] * (2 + len(arrays))
    function = ctypes.CFUNCTYPE(None, *kinds)(address)

    @ctypes.CFUNCTYPE(None)
    def wait():
        turn.release()
        try:
            barrier.wait()
        finally:
            turn.acquire()

    def run_thread(thread):
        for block in np.random.default_rng(0).permutation(grid.blocks):
            pointers = (a.ctypes.data for a in (shared[block, _MARGIN:], *arrays))
            with turn:
                function(thread, grid.threads, block, grid.blocks, wait, *pointers)

    with ThreadPoolExecutor(grid.threads) as pool:
        list(pool.map(run_thread, range(grid.threads)))
    assert (shared[:, :_MARGIN] == _JUNK).all()
    assert (shared[:, -_MARGIN:] == _JUNK).all()


# An odd number of threads, and room for two words of a row, leave remainders everywhere.
CUDA = CudaKernels() if ON_GPU else CudaKernels(limit=Grid(13, 5, 8192), launch=launch_on_host)
