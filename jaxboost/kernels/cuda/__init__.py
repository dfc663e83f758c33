"""Kernels for NVIDIA GPUs."""

from dataclasses import dataclass

from jaxboost.kernels.xla import XlaKernels


@dataclass(frozen=True)
class CudaKernels(XlaKernels):
    """See `Kernels` for what each method does."""
