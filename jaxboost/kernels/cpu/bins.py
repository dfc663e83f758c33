"""Assigning values to bins, and the other layouts of them that the CPU's passes read."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, Int32, UInt, UInt32
from scipy import sparse

from jaxboost.data.bins import Bins, Cells, Layout, Matrix, count_rows
from jaxboost.runtime.arrays import (
    AnyArray,
    aligned_zeros,
    is_traced,
    pad_rows,
    padded_size,
    read_only,
)
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.ffi import empty, run
from jaxboost.runtime.intrinsics import FULL_BUNDLE, VECTOR, clear, count_below, flat
from jaxboost.runtime.numba_jit import U, entry, inline, kernel
from jaxboost.runtime.threads import in_threads, share

_BLOCK = 256
_FEW_EDGES = 4
_BATCH_CELLS = 1 << 20

_SAMPLE_ROWS = 512

LINE = 64  # the one-byte codes in a cache line

_BUNDLE_BLOCK = 512
_BLOCK_OF_LONG_ROWS = 16  # whose cache lines compete for a few places in the cache
_LARGE_COPY = 128 << 20  # bytes
# What a sparse row and each of its entries cost in a histogram, in dense bundles.
_ROW_COST, _ENTRY_COST = 16, 2
_ROWS_PER_CODE = 32  # a joint histogram pays only if it has far fewer cells than there are rows


def assign_bins(matrix: Matrix, layout: Layout, n_rows: int, dtype: Any, threads: int) -> Cells:
    n_features, edges = len(layout.n_values), np.asarray(layout.edges)
    limits = layout.start, layout.n_values, edges
    nothing = np.zeros(0, np.int32)
    if len(matrix.row_start):
        entries = aligned_zeros((padded_size(len(matrix.columns)),), np.int32)
        assign = partial(_assign_sparse, matrix.values[0], matrix.columns, limits, entries)
        in_threads(assign, len(matrix.columns), _BATCH_CELLS, threads)
        return Cells(np.zeros((0, 0), dtype), pad_rows(matrix.row_start, n_rows + 1), entries)
    by_feature = aligned_zeros((n_features, n_rows), dtype)
    assign = partial(_assign_dense, matrix.values, *limits, by_feature)
    in_threads(assign, count_rows(matrix), max(_BLOCK, _BATCH_CELLS // n_features), threads)
    return Cells(by_feature, nothing, nothing)


@inline
def _bisect(edges: Any, values: Any, bins: Any) -> None:
    """Search for all values in step, with no branch, so that their loads overlap."""
    for i in range(len(values)):
        bins[U(i)] = 0
    size = len(edges)
    while size > 1:
        half = size >> 1
        size -= half
        for i in range(len(values)):
            b = bins[U(i)]
            bins[U(i)] = b + half * (edges[U(b + half - 1)] < values[U(i)])


@inline
def _search_runs(edges: Any, values: Any, bins: Any, table: Any) -> None:
    """As `_bisect`, in two comparisons of vectors: with each run's last edge, then within a run."""
    lasts = VECTOR * VECTOR
    for i in range(len(edges) - 1):
        table[U(i)] = edges[U(i)]
    for i in range(len(edges) - 1, lasts):
        table[U(i)] = np.inf
    for i in range(VECTOR):
        table[lasts + i] = table[VECTOR * i + VECTOR - 1]
    for i in range(len(values)):
        first = VECTOR * count_below(table, lasts, values[U(i)])
        bins[U(i)] = first + count_below(table, first, values[U(i)])


@entry
def _assign_dense(
    X: Any, start: Any, n_values: Any, edges: Any, by_feature: Any, begin: int, end: int
) -> None:
    values, bins = np.empty(_BLOCK), np.empty(_BLOCK, np.int64)
    table = np.empty(VECTOR * (VECTOR + 1))
    for first in range(begin, end, _BLOCK):
        size = min(_BLOCK, end - first)
        for feature in range(len(n_values)):
            for i in range(size):
                values[U(i)] = X[U(first + i), U(feature)]
            own = edges[start[feature] :][: n_values[feature]]
            if _FEW_EDGES < len(own) <= VECTOR * VECTOR:
                _search_runs(own, values[:size], bins, table)
            else:
                _bisect(own, values[:size], bins)
            out = by_feature[feature, first:]
            for i in range(size):
                out[U(i)] = bins[U(i)] if values[U(i)] == values[U(i)] else len(own)


@entry
def _assign_sparse(
    values: Any, columns: Any, limits: tuple, entries: Any, begin: int, end: int
) -> None:
    """As `_bisect`, but each entry of a block searches its own feature's edges."""
    start, n_values, edges = limits
    sizes = np.empty(_BLOCK, np.int64)
    for first in range(begin, end, _BLOCK):
        block, widest = range(first, min(first + _BLOCK, end)), 1
        for i in block:
            entries[i], sizes[i - first] = start[columns[i]], n_values[columns[i]]
            widest = max(widest, sizes[i - first])
        while widest > 1:
            widest -= widest >> 1
            for i in block:
                half = sizes[U(i - first)] >> 1
                sizes[U(i - first)] -= half
                entries[U(i)] += half * (edges[U(entries[U(i)] + half - (half > 0))] < values[U(i)])
        for i in block:
            if values[i] != values[i]:
                entries[i] = start[columns[i]] + n_values[columns[i]]


class ByColumn(NamedTuple):
    """A sparse table's entries, feature by feature."""

    start: Int32[AnyArray, " f+1"]  # the positions of each feature's entries
    rows: UInt32[AnyArray, " entries"]  # ascending within a feature
    bins: Int32[AnyArray, " entries"]  # on the axis of all bins


class Unusual(NamedTuple):
    """The cells of a dense table that are not in their feature's `usual` bin, as sparse `cells`."""

    usual: Int32[AnyArray, " f"]
    cells: Cells


NO_COLUMNS = ByColumn(np.zeros(0, np.int32), np.zeros(0, np.uint32), np.zeros(0, np.int32))


def by_column(layout: Layout, cells: Cells) -> ByColumn:
    row_start, n_features = np.asarray(cells.row_start), len(layout.n_values)
    bins = np.asarray(cells.entries)[: row_start[-1]]
    feature = np.repeat(np.arange(n_features, dtype=np.int32), np.diff(layout.start)).take(bins)
    table = sparse.csr_array((bins, feature, row_start), (len(row_start) - 1, n_features)).tocsc()
    rows, bins = (pad_rows(a, len(cells.entries), 0) for a in (table.indices, table.data))
    return ByColumn(table.indptr.astype(np.int32), rows.astype(np.uint32), bins)


def find_unusual(
    layout: Layout, cells: Cells, n_real: int, most_entries: float, threads: int
) -> Unusual | None:
    """None if the average row has more than `most_entries` of them."""
    if most_entries < 1:
        return None
    by_feature, start = read_only(cells.by_feature), layout.start
    sample = by_feature[:, : n_real : -(-n_real // _SAMPLE_ROWS)] + start[:-1, None]
    counts = np.bincount(sample.ravel(), minlength=start[-1])
    most = np.maximum.reduceat(counts, start[:-1])
    if len(sample) - most.sum() / sample.shape[1] > most_entries:
        return None
    commonest = np.flatnonzero(counts == np.repeat(most, np.diff(start)))
    usual = (commonest[np.searchsorted(commonest, start[:-1])] - start[:-1]).astype(np.int32)

    ends, batch = np.zeros(by_feature.shape[1] + 1, np.int64), _BLOCK + _BATCH_CELLS // len(usual)
    in_threads(lambda *span: _count(by_feature, usual, *span, ends[1:]), n_real, batch, threads)
    np.cumsum(ends, out=ends)
    if ends[-1] > min(most_entries * n_real, 2**30 - 1):
        return None
    # A power of two lets like tables share a program. Pages that are never written take no memory.
    entries = aligned_zeros((1 << int(ends[-1]).bit_length(),), np.int32)
    row_start = ends.astype(np.int32)
    arrays = by_feature, start, usual, ends, entries
    in_threads(lambda *span: _list(*arrays, *span), n_real, batch, threads)
    listed = Cells(np.zeros((0, 0), by_feature.dtype), row_start, entries)
    return Unusual(usual, jax.device_put(listed, may_alias=True))


@entry
def _count(
    by_feature: UInt[np.ndarray, "f n"],
    usual: Int[np.ndarray, " f"],
    begin: int,
    end: int,
    counts: Int[np.ndarray, " n"],
) -> None:
    own = counts[begin:end]
    for feature in range(len(usual)):
        bins, skipped = by_feature[feature, begin:end], usual[feature]
        for i in range(len(own)):
            own[U(i)] += bins[U(i)] != skipped


@entry
def _list(
    by_feature: UInt[np.ndarray, "f n"],
    start: Int[np.ndarray, " f+1"],
    usual: Int[np.ndarray, " f"],
    places: Int[np.ndarray, " n+1"],
    entries: Int[np.ndarray, " entries"],
    begin: int,
    end: int,
) -> None:
    """Write each row's entries from its place on."""
    found = np.empty(_BLOCK, np.uint32)
    for first in range(begin, end, _BLOCK):
        own = places[first : min(first + _BLOCK, end)]
        for feature in range(len(usual)):
            bins, skipped, count = by_feature[feature, first:], usual[feature], 0
            for i in range(len(own)):
                found[U(count)] = i
                count += bins[U(i)] != skipped
            for row in found[:count]:
                entries[U(own[row])] = start[feature] + bins[row]
                own[row] += 1


class Bundles(NamedTuple):
    """The bins by row, with features of few bins bundled into one byte.

    A bundle's code is the sum of its features' bins times their strides. In a sparse table each
    feature is its own bundle, and `by_row` is empty.
    """

    by_row: UInt[AnyArray, "n bundles"]  # padded so that a row crosses few cache lines
    bundle: Int32[AnyArray, " f"]
    stride: Int32[AnyArray, " f"]  # within a bundle, an earlier feature has the larger one
    start: Int32[AnyArray, " bundles+1"]  # each bundle's first place on the axis of all codes
    n_codes: Bool[AnyArray, "0 codes"]  # its shape bounds the length of that axis
    n_real: Int32[AnyArray, ""]  # the number of rows before padding
    by_column: ByColumn  # empty unless the table is sparse and was known before tracing
    unusual: Unusual | None  # if there is one, histograms read it as a sparse table

    def by_feature(self, n_features: int) -> Any:
        """For a table that `drop_copy` has left with only these."""
        return self.by_row[:, :n_features].T


def drop_copy(bins: Bins) -> Bins:
    """Keep a large table only by row, if its bundles are its features. Routing is then slower."""
    by_feature = bins.cells.by_feature
    if bins.index.by_row.nbytes < _LARGE_COPY or len(bins.index.start) != len(bins.layout.start):
        return bins
    return replace(bins, cells=bins.cells._replace(by_feature=by_feature[:0]))


def for_histograms(bins: Bins) -> Bins:
    if (unusual := bins.index.unusual) is None:
        return bins
    layout, index = bins.layout._replace(absent=unusual.usual), bins.index._replace(unusual=None)
    return replace(bins, layout=layout, cells=unusual.cells, index=index)


def bundle_features(layout: Layout, cells: Cells, n_real: int, threads: int) -> Bundles:
    n_features, (_, n_rows) = len(layout.n_values), cells.by_feature.shape
    n_codes, start, known = len(layout.edges.words), layout.start, not is_traced(layout.start)
    bundle, stride = np.arange(n_features, dtype=np.int32), np.ones(n_features, np.int32)
    columns, unusual = NO_COLUMNS, None
    if known and not n_rows and not is_traced(cells):
        columns = by_column(layout, cells)
    if known and n_rows:
        bundled = _choose_bundles(np.diff(start), min(FULL_BUNDLE, n_rows // _ROWS_PER_CODE))
        if not is_traced(cells):
            most = _entries_worth_listing(cells.by_feature, n_bundles=len(bundled[2]) - 1)
            unusual = find_unusual(layout, cells, n_real, most, threads)
        if unusual is None:
            bundle, stride, start = bundled
            n_codes = max(n_codes, -(-int(start[-1]) // 1024) * 1024)
    dense = (cells if unusual is None else unusual.cells).by_feature
    by_row = _transpose(dense, bundle, stride, _row_length(len(start) - 1), threads)
    sizes = np.zeros((0, n_codes), bool), np.array(n_real, np.int32)
    return Bundles(by_row, bundle, stride, start, *sizes, columns, unusual)


def _entries_worth_listing(by_feature: Any, n_bundles: int) -> float:
    """The most in a row that beat its dense bundles, and that add little to a large table."""
    quicker = (n_bundles - _ROW_COST) / _ENTRY_COST
    return quicker if by_feature.nbytes < _LARGE_COPY else min(quicker, len(by_feature) / 8)


def _row_length(n_bundles: int) -> int:
    aligned = min(1 << (n_bundles - 1).bit_length(), -(-n_bundles // LINE) * LINE)
    return aligned if aligned <= max(16, 1.25 * n_bundles) else n_bundles


def _choose_bundles(n_bins: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill each bundle with the largest feature left, then the smallest ones that still fit."""
    order, members = np.argsort(n_bins, kind="stable").tolist(), []
    n_bins, smallest = n_bins.tolist(), 0
    while smallest < len(order):
        features = [order.pop()]
        size = n_bins[features[0]]
        while smallest < len(order) and size * n_bins[order[smallest]] <= limit:
            features.append(order[smallest])
            size, smallest = size * n_bins[order[smallest]], smallest + 1
        members.append(sorted(features))
    bundle, stride = np.empty((2, len(n_bins)), np.int32)
    start = [0]
    for index, features in enumerate(sorted(members)):
        size = 1
        for feature in reversed(features):
            bundle[feature], stride[feature] = index, size
            size *= n_bins[feature]
        # Full bundles take fewer passes, and the cells that they waste only have to be cleared.
        filled = limit == FULL_BUNDLE and (size > FULL_BUNDLE // 2 or len(members) <= LINE)
        start.append(start[-1] + max(size, filled * FULL_BUNDLE))
    return bundle, stride, np.array(start, np.int32)


@cached_jit(static_argnums=(3, 4))
def _transpose(by_feature: Any, bundle: Any, stride: Any, n_bundles: int, threads: int) -> Any:
    by_row = empty((by_feature.shape[1], n_bundles), by_feature.dtype)
    return run(_join, threads, (by_feature, bundle, stride), writes=(by_row,))[0]


@kernel
def _join(
    thread: int, threads: int, by_feature: Any, bundle: Any, stride: Any, by_row: Any
) -> None:
    begin, end = share(len(by_row), thread, threads)
    n_bundles = by_row.shape[1]
    size = _BUNDLE_BLOCK if n_bundles <= LINE else _BLOCK_OF_LONG_ROWS
    for first in range(begin, end, size):
        block = by_row[first : min(first + size, end)]
        codes = flat(block)
        clear(codes)
        for feature in range(len(by_feature)):
            bins, at, step = by_feature[feature, first:], bundle[feature], stride[feature]
            for i in range(len(block)):
                codes[U(i * n_bundles + at)] += bins[U(i)] * step
