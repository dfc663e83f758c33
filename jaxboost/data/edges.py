"""Choosing each feature's bin edges, on the host and in float64."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxboost.data.bins import Layout
from jaxboost.native import U, entry, in_threads, read_only

_SAMPLE_ROWS = 131_072
_ROWS_PER_BIN = 32
_BATCH_FEATURES = 8
_HASH = np.uint64(0x9E3779B97F4A7C15)


def find_layout(
    X: Any, n_levels: Int[np.ndarray, " f"], max_bin: int | None, absent: float, threads: int
) -> Layout:
    """Quantile bins, or one for every distinct value if they fit or `max_bin` is None."""
    if sparse.issparse(X):
        X = X.tocsc()
        sketch, batch = _sketch_sparse, max(1, X.shape[1] // (4 * threads))
    else:
        sketch, batch = _sketch_dense, max(_BATCH_FEATURES, 65_536 // max(1, len(X)))
    parts = in_threads(
        lambda start, stop: sketch(X, start, stop, n_levels, max_bin or 0, absent),
        X.shape[1],
        batch,
        threads,
    )
    edges, n_values, n_bins, absent_bin = map(np.concatenate, zip(*parts, strict=True))
    start = np.concatenate([[0], np.cumsum(n_bins)])
    if start[-1] > np.iinfo(np.int32).max:
        raise ValueError(f"X needs {start[-1]:,} bins, over the limit of 2**31. Lower max_bin.")
    return Layout(start.astype(np.int32), n_values, n_levels >= 0, absent_bin, edges)


def _sketch_sparse(
    X: Any, start: int, stop: int, n_levels: np.ndarray, max_bin: int, absent: float
) -> tuple[np.ndarray, ...]:
    bounds = X.indptr[start : stop + 1].astype(np.int64)
    values = X.data[bounds[0] : bounds[-1]].astype(np.float64)
    for low, high in zip(bounds[:-1] - bounds[0], bounds[1:] - bounds[0], strict=True):
        values[low:high].sort()
    n_absent = X.shape[0] - np.diff(bounds)
    has_missing = (n_absent > 0) & np.isnan(absent)
    n_zeros = n_absent * (absent == 0)
    return _edges(
        values, bounds - bounds[0], n_zeros, has_missing, n_levels[start:stop], max_bin, absent
    )


def _sketch_dense(
    X: np.ndarray, start: int, stop: int, n_levels: np.ndarray, max_bin: int, absent: float
) -> tuple[np.ndarray, ...]:
    X, width = X[:, start:stop], stop - start
    size = max(_SAMPLE_ROWS, _ROWS_PER_BIN * max_bin)
    has_missing = np.zeros(width, bool)
    if not max_bin or len(X) <= size:
        columns = list(np.sort(np.array(X.T, order="C")))
    else:
        # One row at random from each run: a fixed stride could fall in step with the data.
        bounds = np.arange(size + 1) * len(X) // size
        rows = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
        # A sample can miss rare values, so look for a short list of them in every row.
        seen = np.full((width, 4 << max_bin.bit_length()), np.nan)
        n_seen = _distinct_values(read_only(X), max_bin, seen, has_missing)
        columns = [
            np.sort(seen[j])[: n_seen[j]]
            if n_seen[j] + has_missing[j] <= max_bin
            else np.sort(X[rows, j])
            for j in range(width)
        ]
    bounds = np.cumsum([0, *map(len, columns)])
    values, n_zeros = np.concatenate(columns, dtype=np.float64), np.zeros(width, np.int64)
    return _edges(values, bounds, n_zeros, has_missing, n_levels[start:stop], max_bin, absent)


@entry
def _distinct_values(
    X: Float[np.ndarray, "n f"],
    limit: int,
    seen: Float[np.ndarray, "f slots"],
    has_missing: Bool[np.ndarray, " f"],
) -> Int[np.ndarray, " f"]:
    """Fill a hash set for each column until it holds more than `limit`, and return their sizes."""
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
    return sizes


@entry
def _edges(
    values: Float[np.ndarray, " n"],
    bounds: Int[np.ndarray, " f+1"],
    n_zeros: Int[np.ndarray, " f"],
    has_missing: Bool[np.ndarray, " f"],
    n_levels: Int[np.ndarray, " f"],
    max_bin: int,
    absent: float,
) -> tuple[np.ndarray, ...]:
    """The parts of a `Layout` for columns that are sorted, with NaN last, and laid end to end."""
    width, room, longest = len(n_zeros), 0, 0
    for j in range(width):
        room += max(bounds[j + 1] - bounds[j], n_levels[j]) + 2
        longest = max(longest, bounds[j + 1] - bounds[j])
    edges, used = np.empty(room), 0
    distinct, counts = np.empty(longest + 1), np.empty(longest + 1)
    n_values, n_bins, absent_bin = np.empty((3, width), np.int32)
    for j in range(width):
        column, out = values[bounds[j] : bounds[j + 1]], edges[used:]
        missing = has_missing[j] or (len(column) > 0 and column[-1] != column[-1])
        m = _count_runs(column, n_zeros[j], distinct, counts)
        if n_levels[j] >= 0 or m == 0:
            m = max(1, n_levels[j])
            for b in range(m):
                out[b] = b if n_levels[j] > 0 else np.inf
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
    m = i = 0
    while n_zeros or (i < len(column) and column[i] == column[i]):
        if n_zeros and (i == len(column) or not column[i] < 0):
            x, count, n_zeros = 0.0, n_zeros, 0
        else:
            x, count, i = column[i], 1, i + 1
        if m == 0 or distinct[m - 1] != x:
            distinct[m], counts[m] = x, 0
            m += 1
        counts[m - 1] += count
    return m


@entry
def _quantile_edges(distinct: np.ndarray, counts: np.ndarray, n_bins: int, out: np.ndarray) -> int:
    """Write edges that share the rows out evenly, midway between values, and count them."""
    # A value that fills a bin alone counts as one bin's worth, which leaves the rest to the others.
    fair = 1.0 if len(distinct) <= n_bins else np.inf
    while len(distinct) > n_bins:
        light, heavy = 0.0, 0
        for count in counts:
            light += count if count < fair else 0.0
            heavy += count >= fair
        if heavy >= n_bins or light / (n_bins - heavy) >= fair:
            break
        fair = light / (n_bins - heavy)
    m, filled = 0, 0.0
    for i in range(len(distinct) - 1):
        filled += min(counts[i], fair)
        if m < n_bins - 1 and filled + min(counts[i + 1], fair) / 2 > (m + 1) * fair:
            middle = distinct[i] / 2 + distinct[i + 1] / 2
            out[m] = middle if distinct[i] <= middle < distinct[i + 1] else distinct[i]
            m += 1
    out[m] = np.inf
    return m + 1
