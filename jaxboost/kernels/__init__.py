"""The passes over rows and bins, in one version for each platform."""

import jax

from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.xla import XlaKernels
from jaxboost.native import thread_count


def choose_kernels(name: str = "auto", n_jobs: int | None = None) -> Kernels:
    on_cpu = jax.default_backend() == "cpu"
    if name == "numba" and not on_cpu:
        raise ValueError("kernels='numba' needs JAX to run on the CPU. Use kernels='auto'.")
    return CpuKernels(thread_count(n_jobs)) if on_cpu and name != "xla" else XlaKernels()
