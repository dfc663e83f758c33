"""The passes over rows and bins, in one version for each platform; and binning with them."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from jaxboost.data.bins import Bins, Layout, as_matrix
from jaxboost.data.edges import find_layout, find_layout_on_device
from jaxboost.data.missing_bins import add_missing_bins, columns_with_missing
from jaxboost.data.schema import Schema
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.cpu.bins import drop_copy
from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.xla import XlaKernels
from jaxboost.runtime import ffi
from jaxboost.runtime.arrays import device_put, is_traced, pad_rows, padded_size
from jaxboost.runtime.devices import stays_in_jax, take_rows
from jaxboost.runtime.threads import thread_count
from jaxboost.runtime.wide import Wide
from jaxboost.tree.protocol import Kernels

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
    if name == "numba":
        problem = ffi.why_unusable() if platform == "cpu" else f"They need a CPU, not {platform!r}"
        if problem:
            raise ValueError(f"kernels='numba' cannot be used. {problem}. Use kernels='auto'.")
    if platform == "cpu" and name in ("auto", "numba") and ffi.is_usable():
        return CpuKernels(thread_count(n_jobs))
    return _BY_NAME[name]


def make_bins(
    X: Any,
    schema: Schema,
    max_bin: int | None,
    kernels: Kernels,
    threads: int,
    size: int | None = None,
    counted: Bool[np.ndarray, " n"] | None = None,
) -> Bins:
    """Bin the result of `read_features`. With `max_bin=None`, every distinct value is a bin.

    `size` is the number of rows with padding. Only the `counted` rows shape the edges.
    """
    matrix = as_matrix(X, schema)
    layout, widest = fit_layout(sketch(X, schema, max_bin, threads, counted))
    binner = XlaKernels() if stays_in_jax(X) and isinstance(kernels, CpuKernels) else kernels
    cells = binner.assign_bins(matrix, layout, size or padded_size(X.shape[0]), cell_type(widest))
    cells = device_put(cells, may_alias=True)
    index = kernels.index(layout, cells, X.shape[0])
    bins = device_put(Bins(layout, cells, index, widest, count_category_words(schema)))
    return drop_copy(bins) if isinstance(kernels, CpuKernels) else bins


def sketch(
    X: Any,
    schema: Schema,
    max_bin: int | None,
    threads: int,
    counted: Bool[np.ndarray, " n"] | None = None,
) -> Layout:
    """Find the edges where X lies: those of the `counted` rows, in bins that can hold any row."""
    values, _, _, absent = as_matrix(X, schema)
    if counted is not None:
        rows = take_rows(X if sparse.issparse(X) else values, np.flatnonzero(counted))
        layout = sketch(rows, schema, max_bin, threads)
        return add_missing_bins(layout, columns_with_missing(X, absent), absent)
    if stays_in_jax(X):
        return find_layout_on_device(values, max_bin, absent)
    values = X if sparse.issparse(X) else values
    return find_layout(values, schema.n_categories, max_bin, float(absent), threads)


def fit_layout(layout: Layout) -> tuple[Layout, int]:
    """The layout with padded edges, and `Bins.widest`.

    Traced sizes cannot follow the data, so each feature has an equal share of `edges`.
    """
    if is_traced(layout):
        most_bins = layout.edges.shape[0] // len(layout.n_values)
    else:
        layout = jax.device_get(layout)
        most_bins, used = int(np.diff(layout.start).max()), int(layout.start[-1])
        edges = pad_rows(np.asarray(layout.edges)[:used], padded_size(used), np.inf)
        layout = layout._replace(edges=Wide.of(edges))
    return layout, max(256, 1 << (most_bins - 1).bit_length())


def cell_type(widest: int) -> np.dtype:
    return np.min_scalar_type(widest - 1)


def count_category_words(schema: Schema) -> int:
    return -(-int(schema.n_categories.max() + 1) // 32)
