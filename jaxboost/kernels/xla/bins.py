"""From feature values to their bins, and from a row's bin to its side of a split."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxboost.data.bins import Bins, Cells, Layout, Matrix, count_rows, to_device
from jaxboost.runtime import wide
from jaxboost.runtime.arrays import AnyArray, bisect, owners
from jaxboost.tree.protocol import Splits

BLOCK_CELLS = 1 << 24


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
        return assign(*take_block((matrix.values[0], matrix.columns), first, size))

    def of_rows(first: Any, size: int) -> Array:
        at = assign(take_block(matrix.values, first, size), jnp.arange(n_features))
        return (at - layout.start[:-1]).astype(dtype).T

    n_features, n, nothing = len(layout.n_values), count_rows(matrix), jnp.zeros(0, jnp.int32)
    if len(matrix.row_start):
        entries = map_blocks(of_entries, len(matrix.columns), BLOCK_CELLS)
        return Cells(jnp.zeros((0, 0), dtype), matrix.row_start, entries)
    by_feature = map_blocks(of_rows, n, BLOCK_CELLS // n_features, axis=1)
    return Cells(jnp.pad(by_feature, [(0, 0), (0, n_rows - n)]), nothing, nothing)


def find_entry(
    entries: Int[AnyArray, " e"], begin: AnyArray, end: AnyArray, low: AnyArray, high: AnyArray
) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """In each run of entries, the position of the one from `low` to below `high`, if it has one."""
    begin, end, _ = jnp.broadcast_arrays(begin, end, low)
    at = bisect(lambda i: jnp.less(entries[i], low), begin, end)
    return at, (at < end) & (entries[at] < high)


def has_category(
    sets: UInt32[AnyArray, "sets words"], index: Int[Array, " n"], category: Int[Array, " n"]
) -> Bool[Array, " n"]:
    bit = sets[index, category >> 5] >> (category & 31).astype(jnp.uint32) & 1
    return (category >= 0) & (category < 32 * sets.shape[1]) & (bit == 1)


def sum_by_feature(bins: Bins, cells: Array) -> Array:
    """Reduce the second axis from bins to features."""
    sums = jnp.zeros((len(cells), bins.n_features, *cells.shape[2:]), cells.dtype)
    return sums.at[:, owners(bins.layout.start, bins.n_bins)].add(cells)


def bin_of(bins: Bins, feature: Int[Array, "..."], row: Int[Array, "..."]) -> Int[Array, "..."]:
    """Counted from the feature's first bin."""
    layout, (by_feature, row_start, entries) = bins.layout, bins.cells
    if not bins.sparse:
        return by_feature[feature, row].astype(jnp.int32)
    first, end = layout.start[feature], layout.start[feature + 1]
    at, stored = find_entry(entries, row_start[row], row_start[row + 1], first, end)
    return jnp.where(stored, entries[at] - first, layout.absent[feature])


def sends_right(
    bins: Bins, splits: Splits, index: Int[Array, "..."], b: Int[Array, "..."]
) -> Bool[Array, "..."]:
    """Whether the split at `index` sends the bin `b` of its feature to the right."""
    layout, feature, missing_left = bins.layout, splits.feature[index], splits.missing_left[index]
    right = jnp.where(b == layout.n_values[feature], ~missing_left, b > splits.cut[index])
    if not bins.category_words:
        return right
    against = has_category(splits.categories, index, b)
    return jnp.where(layout.categorical[feature], against == missing_left, right)


def descend(
    node: Int[Array, "..."], left_of: Callable[[Array], Array], goes_right: Callable[[Array], Array]
) -> Int[Array, "..."]:
    return lax.while_loop(
        lambda node: jnp.any(left_of(node) > 0),
        lambda node: jnp.where(left_of(node) > 0, left_of(node) + goes_right(node), node),
        node,
    )


def map_blocks(
    fn: Callable[[Any, int], Any], length: int, block: int, axis: int = 0, used: Any = None
) -> Any:
    """Join along `axis` the pytrees `fn(first, size)`. The last block overlaps the one before.

    Blocks that begin at `used` or later may be left as zeros.
    """
    block = max(1, block)
    if block >= length:
        return fn(0, length)
    one_block = jax.jit(lambda first: fn(first, block))  # so that it is traced once

    def fill(i: Any, whole: Any) -> Any:
        first = jnp.minimum(i * block, length - block).astype(jnp.int32)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=axis)
        return jax.tree.map(write, whole, one_block(first))

    whole = jax.tree.map(
        lambda a: jnp.zeros((*a.shape[:axis], length, *a.shape[axis + 1 :]), a.dtype),
        one_block.eval_shape(jnp.int32(0)),
    )
    return lax.fori_loop(0, -(-(length if used is None else used) // block), fill, whole)


def take_block(arrays: Any, first: Any, size: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, size), arrays)
