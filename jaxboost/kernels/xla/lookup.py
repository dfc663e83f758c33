"""Reading ragged and sparse arrays, and following splits."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxboost.data.bins import Bins
from jaxboost.kernels.interface import Splits


def bisect(
    is_below: Callable[[Int[Array, " n"]], Bool[Array, " n"]],
    low: Int[Array, " n"],
    high: Int[Array, " n"],
) -> Int[Array, " n"]:
    """In each range, the first position that is not below its target, or `high`."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        below = is_below(middle) & (low < high)
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, (low, high))[0]


def find_entry(
    entries: Int[Array, " entries"],
    begin: Int[Array, "..."],
    end: Int[Array, "..."],
    low: Int[Array, "..."],
    high: Int[Array, "..."],
) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """In each run of entries, the position of the one from `low` to below `high`, if it has one."""
    begin, end, _ = jnp.broadcast_arrays(begin, end, low)
    at = bisect(lambda i: entries[i] < low, begin, end)
    return at, (at < end) & (entries[at] < high)


def owners(start: Int[Array, " runs+1"], size: int) -> Int[Array, " size"]:
    """The run that each position of a ragged axis belongs to. Padding goes to the last."""
    runs = (
        jnp.searchsorted(
            start, jnp.arange(size, dtype=start.dtype), side="right", method="scan_unrolled"
        )
        - 1
    )
    return jnp.minimum(runs, len(start) - 2).astype(jnp.int32)


def has_level(
    sets: UInt32[Array, "sets words"], index: Int[Array, " n"], level: Int[Array, " n"]
) -> Bool[Array, " n"]:
    bit = sets[index, level >> 5] >> (level & 31).astype(jnp.uint32) & 1
    return (level >= 0) & (level < 32 * sets.shape[1]) & (bit == 1)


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
    if not bins.level_words:
        return right
    against = has_level(splits.levels, index, b)
    return jnp.where(layout.categorical[feature], against == missing_left, right)


def descend(
    node: Int[Array, "..."], left_of: Callable[[Array], Array], goes_right: Callable[[Array], Array]
) -> Int[Array, "..."]:
    return lax.while_loop(
        lambda node: jnp.any(left_of(node) > 0),
        lambda node: jnp.where(left_of(node) > 0, left_of(node) + goes_right(node), node),
        node,
    )
