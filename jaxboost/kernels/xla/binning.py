"""From feature values to their bins."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxboost.data import wide
from jaxboost.data.bins import Cells, Layout
from jaxboost.data.matrix import Matrix, count_rows, to_device
from jaxboost.kernels.xla import blocks
from jaxboost.kernels.xla.lookup import bisect


def assign_bins(matrix: Matrix, layout: Layout, n_rows: int, dtype: Any) -> Cells:
    # A table that is on a device is not copied only to pad it. Its bins are padded instead.
    size = len(matrix.values) if isinstance(matrix.values, jax.Array) else n_rows
    matrix = to_device(matrix, n_rows if len(matrix.row_start) else size)
    return _assign_bins(matrix, layout, n_rows, np.dtype(dtype))


@jax.jit(static_argnums=(2, 3))
def _assign_bins(matrix: Matrix, layout: Layout, n_rows: int, dtype: np.dtype) -> Cells:
    def assign(values: Any, feature: Array) -> Array:
        values = wide.widen(values)
        key = wide.to_key(values)
        first = jnp.broadcast_to(layout.start[feature], key.low.shape)
        end = first + layout.n_values[feature]
        at = bisect(lambda i: wide.less(wide.to_key(layout.edges[i]), key), first, end - 1)
        return jnp.where(wide.is_nan(values), end, at)

    def of_entries(first: Any, size: int) -> Array:
        return assign(*blocks.take_block((matrix.values[0], matrix.columns), first, size))

    def of_rows(first: Any, size: int) -> Array:
        at = assign(blocks.take_block(matrix.values, first, size), jnp.arange(n_features))
        return (at - layout.start[:-1]).astype(dtype).T

    n_features, n, nothing = len(layout.n_values), count_rows(matrix), jnp.zeros(0, jnp.int32)
    if len(matrix.row_start):
        entries = blocks.map_blocks(of_entries, len(matrix.columns), blocks.BLOCK_CELLS)
        return Cells(jnp.zeros((0, 0), dtype), matrix.row_start, entries)
    by_feature = blocks.map_blocks(of_rows, n, blocks.BLOCK_CELLS // n_features, axis=1)
    return Cells(jnp.pad(by_feature, [(0, 0), (0, n_rows - n)]), nothing, nothing)
