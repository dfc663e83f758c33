"""The passes over rows and bins, in one version for each platform."""

import jax

from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.xla import XlaKernels
from jaxboost.native import thread_count

_BY_NAME = {
    "auto": XlaKernels(),
    "xla": XlaKernels(),
    "xla-scatter": XlaKernels(method="scatter"),
    "xla-matmul": XlaKernels(method="matmul"),
    "cuda": CudaKernels(),
}


def choose_kernels(
    name: str = "auto", n_jobs: int | None = None, platform: str | None = None
) -> Kernels:
    """The kernels of that name for a JAX platform, or for the default backend."""
    platform = platform or jax.default_backend()
    if platform == "cpu" and name in ("auto", "numba"):
        return CpuKernels(thread_count(n_jobs))
    if name == "numba":
        raise ValueError(f"kernels='numba' runs on a CPU, not on {platform!r}. Use kernels='auto'.")
    return _BY_NAME[name]
