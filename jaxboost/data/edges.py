"""Choosing each feature's bin edges: on the host in float64, or the very same ones in JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from jaxboost.data.bins import Layout
from jaxboost.runtime import wide
from jaxboost.runtime.arrays import pad_rows, read_only
from jaxboost.runtime.numba_jit import U, entry
from jaxboost.runtime.threads import in_threads

_SAMPLE_ROWS = 131_072
_ROWS_PER_BIN = 32
_BATCH_CELLS = 65_536
_LINE_BYTES = 64
_HASH = np.uint64(0x9E3779B97F4A7C15)


def sample_rows(n_rows: int, max_bin: int | None) -> Int[np.ndarray, " sample"] | None:
    """The rows whose quantiles stand for a dense table's, or None if all of them are used."""
    size = max(_SAMPLE_ROWS, _ROWS_PER_BIN * (max_bin or 0))
    if not max_bin or n_rows <= size:
        return None
    # One row at random from each run: a fixed stride could fall in step with the data.
    bounds = np.arange(size + 1) * n_rows // size
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def find_layout(
    X: Any,
    n_categories: Int[np.ndarray, " f"],
    max_bin: int | None,
    absent: float,
    threads: int,
    has_missing: Bool[np.ndarray, " f"] | None = None,
) -> Layout:
    """Quantile bins, or one for every distinct value if they fit or `max_bin` is None.

    `has_missing` marks columns that need a bin for missing values even if X shows none.
    """
    n_rows, n_features = X.shape
    if sparse.issparse(X):
        sort = partial(_sort_sparse, X.tocsc(), absent)
        batch = max(1, n_features // (4 * threads), _BATCH_CELLS * n_features // (X.nnz + 1))
    else:
        rows = sample_rows(n_rows, max_bin)
        sort = partial(_sort_dense, read_only(X), rows, max_bin or 0)
        batch = _LINE_BYTES // X.itemsize if max_bin else 1  # so that X is read from memory once
        batch = max(min(batch, -(-n_features // threads)), _BATCH_CELLS // max(1, n_rows))

    def sketch(start: int, stop: int) -> Layout:
        own = slice(start, stop)
        *columns, missing = sort(own)
        missing = missing if has_missing is None else missing | has_missing[own]
        found = _edges(*columns, missing, n_categories[own], max_bin or 0, absent)
        edges, n_values, n_bins, absent_bin = found
        first_bin = np.append(0, n_bins.cumsum())
        return Layout(first_bin, n_values, n_categories[own] >= 0, absent_bin, edges)

    return join_layouts(in_threads(sketch, n_features, batch, threads))


def join_layouts(layouts: list[Layout]) -> Layout:
    """The layout of runs of columns that lie side by side."""
    starts, *others = zip(*layouts, strict=True)
    start = np.concatenate([[0], *map(np.diff, starts)]).cumsum()
    if start[-1] > np.iinfo(np.int32).max:
        raise ValueError(f"X needs {start[-1]:,} bins, over the limit of 2**31. Lower max_bin.")
    return Layout(start.astype(np.int32), *map(np.concatenate, others))


def find_distinct(
    X: Float[np.ndarray, "n f"], limit: int
) -> tuple[Float[np.ndarray, "f limit+1"], Bool[np.ndarray, " f"]]:
    """Each column's distinct values, padded with NaN; and whether it has missing ones.

    For a column with more than `limit`, any `limit + 1` of them are given.
    """
    seen = np.full((X.shape[1], 4 << limit.bit_length()), np.nan)
    has_missing = np.zeros(X.shape[1], bool)
    _distinct_values(read_only(X), limit, seen, has_missing)
    return np.sort(seen)[:, : limit + 1].astype(X.dtype), has_missing


def prefer_distinct(
    take_sample: Callable[[], Float[np.ndarray, "f n"]],
    distinct: Float[np.ndarray, "f m"],
    capacity: Int[np.ndarray, " f"],
) -> Float[np.ndarray, "f n"]:
    """A sample can miss rare values, so list all of a column's instead if they fit in its bins."""
    few, listed = (~np.isnan(distinct)).sum(axis=1) <= capacity, np.fmax(distinct, distinct[:, :1])
    if few.all():
        return listed
    sample = take_sample()
    sample[few] = listed[few, :1]
    sample[few, : listed.shape[1]] = listed[few]
    return sample


def _sort_sparse(X: Any, absent: float, own: slice) -> tuple[np.ndarray, ...]:
    """The first arguments of `_edges`."""
    bounds = X.indptr[own.start : own.stop + 1].astype(np.int64)
    values, bounds = X.data[bounds[0] : bounds[-1]].copy(), bounds - bounds[0]
    several = np.flatnonzero(np.diff(bounds) > 1)
    if not (values == values[:1]).all():  # as they are in a one-hot table
        for low, high in zip(bounds[several].tolist(), bounds[several + 1].tolist(), strict=True):
            values[low:high].sort()
    n_absent = X.shape[0] - np.diff(bounds)
    values = values.astype(np.float64, copy=False)
    return values, bounds, n_absent * (absent == 0), (n_absent > 0) & np.isnan(absent)


def _sort_dense(X: np.ndarray, rows: Any, max_bin: int, own: slice) -> tuple[np.ndarray, ...]:
    """The first arguments of `_edges`."""
    X, width = X[:, own], own.stop - own.start
    if rows is None:
        columns, has_missing = _take_columns(X, np.arange(len(X))), np.zeros(width, bool)
    else:
        distinct, has_missing = find_distinct(X, max_bin)
        columns = prefer_distinct(partial(_take_columns, X, rows), distinct, max_bin - has_missing)
    columns.sort()
    bounds, n_zeros = np.arange(width + 1) * columns.shape[1], np.zeros(width, np.int64)
    return columns.ravel().astype(np.float64, copy=False), bounds, n_zeros, has_missing


@entry
def _take_columns(X: Float[np.ndarray, "n f"], rows: Int[np.ndarray, " m"]) -> np.ndarray:
    """`X[rows].T`, in blocks that stay in the cache."""
    columns = np.empty((X.shape[1], len(rows)), X.dtype)
    for first in range(0, len(rows), 64):
        block = rows[first : first + 64]
        for j in range(X.shape[1]):
            for i in range(len(block)):
                columns[U(j), U(first + i)] = X[U(block[U(i)]), U(j)]
    return columns


@entry
def _distinct_values(
    X: Float[np.ndarray, "n f"],
    limit: int,
    seen: Float[np.ndarray, "f slots"],
    has_missing: Bool[np.ndarray, " f"],
) -> None:
    """Fill a hash set for each column until it holds more than `limit`."""
    sizes, last_slot = np.zeros(X.shape[1], np.int64), U(seen.shape[1] - 1)
    for first in range(0, len(X), 256):
        for j in range(X.shape[1]):
            column, slots, size, missing = X[first : first + 256, j], seen[j], sizes[j], False
            for i in range(len(column)):
                x = np.float64(column[U(i)] + 0.0)  # -0.0 becomes 0.0
                missing |= x != x
                if size > limit or x != x:
                    continue
                bits = np.float64(x).view(np.uint64)
                slot = ((bits ^ bits >> U(32)) * _HASH >> U(32)) & last_slot
                while slots[slot] != x:
                    if slots[slot] != slots[slot]:
                        slots[slot] = x
                        size += 1
                    else:
                        slot = (slot + U(1)) & last_slot
            sizes[j] = size
            has_missing[j] |= missing


@entry
def _edges(
    values: Float[np.ndarray, " n"],
    bounds: Int[np.ndarray, " f+1"],
    n_zeros: Int[np.ndarray, " f"],
    has_missing: Bool[np.ndarray, " f"],
    n_categories: Int[np.ndarray, " f"],
    max_bin: int,
    absent: float,
) -> tuple[np.ndarray, ...]:
    """The parts of a `Layout` for columns that are sorted, with NaN last, and laid end to end."""
    width, capacity, longest = len(n_zeros), 0, 0
    for j in range(width):
        capacity += max(min(bounds[j + 1] - bounds[j], max_bin or len(values)), n_categories[j]) + 2
        longest = max(longest, bounds[j + 1] - bounds[j])
    edges, used = np.empty(capacity), 0
    distinct, counts = np.empty(longest + 1), np.empty(longest + 2, np.int64)
    n_values, n_bins, absent_bin = np.empty((3, width), np.int32)
    for j in range(width):
        column, out = values[bounds[j] : bounds[j + 1]], edges[used:]
        missing = has_missing[j] or (len(column) > 0 and column[-1] != column[-1])
        m = _count_runs(column, n_zeros[j], distinct, counts)
        if n_categories[j] >= 0 or m == 0:
            m = max(1, n_categories[j])
            for b in range(m):
                out[b] = b if n_categories[j] > 0 else np.inf
        elif max_bin == 0:
            for b in range(m):
                out[b] = distinct[b]
        else:
            m = _quantile_edges(distinct[:m], counts[:m], max_bin - missing, out)
        out[m] = np.inf
        n_values[j], n_bins[j], absent_bin[j] = m, m + missing, 0
        while absent_bin[j] < n_bins[j] - 1 and not out[absent_bin[j]] >= absent:
            absent_bin[j] += 1
        used += m + missing
    return edges[:used].copy(), n_values, n_bins, absent_bin


@entry
def _count_runs(column: np.ndarray, n_zeros: int, distinct: np.ndarray, counts: np.ndarray) -> int:
    """Write the distinct values of a sorted column and of its unstored zeros, with their counts."""
    n = len(column)
    while n and column[n - 1] != column[n - 1]:
        n -= 1
    m, last = 0, np.nan
    for i in range(n):  # with no branch: a run's place is overwritten until the run opens
        x = column[U(i)]
        distinct[U(m)], counts[U(m)] = x, i
        m, last = m + (x != last), x
    counts[m] = n
    for i in range(m):
        counts[U(i)] = counts[U(i + 1)] - counts[U(i)]
    if n_zeros:
        at = 0
        while at < m and distinct[at] < 0:
            at += 1
        if at == m or distinct[at] != 0:
            for i in range(m, at, -1):
                distinct[U(i)], counts[U(i)] = distinct[U(i - 1)], counts[U(i - 1)]
            distinct[at], counts[at], m = 0, 0, m + 1
        counts[at] += n_zeros
    return m


@entry
def _quantile_edges(distinct: np.ndarray, counts: np.ndarray, n_bins: int, out: np.ndarray) -> int:
    """Write edges that share the rows out evenly, midway between values, and count them.

    A *heavy* value, which fills a bin alone, counts as one bin's worth, and leaves the rest to the
    light ones. All is in integers, so that `device_edges` can give the very same edges.
    """
    light, light_bins, least_heavy = 1, 1, 1 if len(distinct) <= n_bins else 1 << 62
    while len(distinct) > n_bins:
        light, light_bins = 0, n_bins
        for i in range(len(counts)):
            light += counts[U(i)] * (counts[U(i)] < least_heavy)
            light_bins -= counts[U(i)] >= least_heavy
        fair = (light + light_bins - 1) // light_bins
        if fair >= least_heavy:
            break
        least_heavy = fair
    m = filled = 0  # in units of which a bin holds `light`
    for i in range(len(distinct)):
        size = min(counts[U(i)] * light_bins, light)
        if 2 * filled + size > 2 * (m + 1) * light:  # the value's centre is in the next bin
            middle = distinct[i - 1] / 2 + distinct[i] / 2
            out[m] = middle if distinct[i - 1] <= middle < distinct[i] else distinct[i - 1]
            m += 1
        filled += size
    out[m] = np.inf
    return m + 1


@jax.jit(static_argnums=1)
def find_layout_on_device(X: Float[Array, "n f"], max_bin: int | None, absent: Any) -> Layout:
    """All columns are numeric, and `edges` has space for the most bins that they could need."""
    n_rows, n_features = X.shape
    capacity, rows = max_bin or n_rows + 1, sample_rows(n_rows, max_bin)
    has_missing, sample = jnp.isnan(X).any(axis=0), X if rows is None else X[rows]

    def sketch(j: Array) -> tuple[wide.Wide, Array]:  # a column at a time, for small temporaries
        values, counts = _count_runs_on_device(sample[:, j])
        if max_bin is None:
            edges = wide.widen(pad_rows(values, capacity, 0))
            return _ending_in_infinity(edges, (counts > 0).sum())
        n_bins = max_bin - has_missing[j]
        if rows is not None:  # a sample can miss rare values, so look for a short list of them
            runs = values, counts

            def every_value() -> tuple[Array, Array]:
                found = _count_runs_on_device(X[:, j], len(rows))
                return lax.cond(found[1][n_bins] == 0, lambda: found, lambda: runs)

            values, counts = lax.cond(counts[n_bins] == 0, every_value, lambda: runs)
        bin_of = _quantile_bins(counts, n_bins)
        opens = (bin_of != jnp.roll(bin_of, 1)).at[0].set(False) & (counts > 0)
        first = _positions(opens, capacity, 0)
        return _ending_in_infinity(_midpoint(values[first - 1], values[first]), (first > 0).sum())

    edges, n_values = lax.map(sketch, jnp.arange(n_features))
    n_values = jnp.maximum(n_values, 1) if max_bin is None else n_values + 1
    n_bins = n_values + has_missing
    start = jnp.cumsum(jnp.pad(n_bins, (1, 0)), dtype=jnp.int32)
    place = jnp.arange(capacity)
    place = jnp.where(place < n_values[:, None], start[:-1, None] + place, n_features * capacity)
    packed = jnp.broadcast_to(wide.INFINITY.words, (n_features * capacity, 2))
    packed = wide.Wide(packed.at[place].set(edges.words, mode="drop"))
    below = wide.less(wide.to_key(edges), wide.to_key(wide.widen(absent))).sum(axis=1)
    absent_bin = jnp.minimum(below, n_bins - 1).astype(jnp.int32)
    return Layout(start, n_values, jnp.zeros(n_features, bool), absent_bin, packed)


@jax.jit(static_argnums=1)
def distinct_on_device(X: Float[Array, "n f"], limit: int) -> Float[Array, "f limit"]:
    """Each column's least distinct values, padded with NaN."""
    return lax.map(lambda j: _count_runs_on_device(X[:, j], limit)[0], jnp.arange(X.shape[1]))


def _count_runs_on_device(
    column: Float[Array, " n"], size: int | None = None
) -> tuple[Float[Array, " size"], Int[Array, " size"]]:
    """The distinct values in order and their counts, padded with NaN and zero."""
    integer = np.iinfo(f"int{8 * column.dtype.itemsize}")
    flip = partial(wide.sortable, largest=integer.max)  # integers sort much faster than floats
    bits = lax.bitcast_convert_type(jnp.where(column == 0, 0, column), integer.dtype)
    keys = lax.sort(jnp.where(jnp.isnan(column), integer.max, flip(bits)), is_stable=False)
    present = keys != integer.max
    opens = (keys != jnp.roll(keys, 1)).at[0].set(True) & present
    first = _positions(opens, (size or len(column)) + 1, present.sum(dtype=jnp.int32))
    counts, values = jnp.diff(first), lax.bitcast_convert_type(flip(keys[first[:-1]]), column.dtype)
    return jnp.where(counts > 0, values, jnp.nan), counts


def _positions(flags: Bool[Array, " n"], size: int, fill: Any) -> Int[Array, " size"]:
    """As `jnp.flatnonzero`, but no two writes contend for one place."""
    rank = jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, size)
    every = jnp.arange(len(flags), dtype=jnp.int32)
    return jnp.full(size, fill, jnp.int32).at[rank].set(every, mode="drop")


def _quantile_bins(counts: Int[Array, " m"], n_bins: Int[Array, ""]) -> Int[Array, " m"]:
    """Each value's bin: the closed form of the loop in `edges._quantile_edges`."""
    crowded = (counts > 0).sum() > n_bins

    def share_out(least_heavy: Array) -> tuple[Array, Array]:
        light = jnp.where(counts < least_heavy, counts, 0).sum(dtype=jnp.int32)
        return light, (n_bins - (counts >= least_heavy).sum()).astype(jnp.int32)

    def lower(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        light, light_bins = share_out(loop[0])
        return -(-light // light_bins), loop[0]

    top = jnp.int32(2**31 - 1)
    least_heavy = lax.while_loop(lambda loop: crowded & (loop[0] < loop[1]), lower, (top - 1, top))
    (light, light_bins), heavy = share_out(least_heavy[0]), counts >= least_heavy[0]

    def twice_centre(sizes: Array) -> Array:
        return 2 * jnp.cumsum(sizes, dtype=jnp.int32) - sizes

    def position(dtype: Any) -> Array:
        halves, rows = twice_centre(heavy), twice_centre(counts * ~heavy)
        return halves.astype(dtype) * light.astype(dtype) + rows * light_bins.astype(dtype) - 1

    # The position can overflow, but its small distance from a float estimate is still exact.
    unit = 2 * jnp.maximum(light, 1)
    estimate = (position(jnp.float32) / unit).astype(jnp.int32)
    exact = estimate + (position(jnp.int32) - estimate * unit) // unit
    return jnp.where(crowded, exact, jnp.arange(len(counts), dtype=jnp.int32))


def _midpoint(lower: Float[Array, " m"], upper: Float[Array, " m"]) -> wide.Wide:
    """The float64 midpoint, or `lower` if that is not between the two."""
    a, b = lower / 2, upper / 2
    rounded = a + b
    key = wide.to_key(wide.widen(rounded))
    if rounded.dtype == np.float32:  # add what rounding lost, in float64 steps
        a, b = jnp.where(abs(a) >= abs(b), jnp.stack([a, b]), jnp.stack([b, a]))
        lost = b - (rounded - a)
        inward = jnp.sign(lost) == -jnp.sign(rounded)
        exponent = jnp.frexp(jnp.where(inward, jnp.nextafter(rounded, 0), rounded))[1]
        steps = jnp.round(jnp.ldexp(lost, 53 - exponent)).astype(jnp.int32)
        low = key.low + lax.bitcast_convert_type(steps, jnp.uint32)
        key = wide.Key(key.high + (low < key.low) - (steps < 0), low)
    least, bound = wide.to_key(wide.widen(lower)), wide.to_key(wide.widen(upper))
    between = jnp.isfinite(rounded) & ~wide.less(key, least) & wide.less(key, bound)
    chosen = (jnp.where(between, x, y) for x, y in zip(key, least, strict=True))
    return wide.from_key(wide.Key(*chosen))


def _ending_in_infinity(edges: wide.Wide, count: Array) -> tuple[wide.Wide, Array]:
    used = jnp.arange(len(edges.words)) < count
    words = jnp.where(used[:, None], edges.words, wide.INFINITY.words)
    return wide.Wide(words), count.astype(jnp.int32)
