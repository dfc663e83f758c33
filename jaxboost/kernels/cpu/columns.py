"""A row-major copy of the bins, in which features with few bins share a byte."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.bins import Bins, Cells, Layout
from jaxboost.kernels.cpu.bridge import empty, run
from jaxboost.kernels.cpu.intrinsics import FULL_COLUMN, flat
from jaxboost.kernels.cpu.programs import kept
from jaxboost.kernels.cpu.sparsity import NO_COLUMNS, ByColumn, Unusual, by_column, find_unusual
from jaxboost.native import U, kernel, share
from jaxboost.pytrees import is_traced

LINE = 64  # the one-byte codes in a cache line

_BLOCK = 512
_BLOCK_OF_LONG_ROWS = 16  # whose cache lines compete for a few places in the cache
_LARGE_COPY = 128 << 20  # bytes
# What a sparse row and each of its entries cost in a histogram, in dense columns.
_ROW_COST, _ENTRY_COST = 16, 2
_ROWS_PER_CODE = 32  # a joint histogram pays only if it has far fewer cells than there are rows


class Columns(NamedTuple):
    """A column's code is the sum of its features' bins times their strides.

    Attributes:
        by_row: `(rows, columns)` codes, padded so that a row crosses few cache lines. Empty if
            sparse, where each feature is its own column.
        column: `(features,)` int32.
        stride: `(features,)` int32. Within a column, an earlier feature has the larger one.
        start: `(columns + 1,)` int32, each column's first place on the axis of all codes.
        room: An empty array whose second axis is at least as long as that of all codes.
        n_real: The number of rows before padding.
        by_column: Empty unless the table is sparse and was known before tracing.
        unusual: If it is not None, histograms read this as a sparse table, and `by_row` is empty.
    """

    by_row: Any
    column: Any
    stride: Any
    start: Any
    room: Any
    n_real: Any
    by_column: ByColumn
    unusual: Unusual | None

    def by_feature(self, n_features: int) -> Any:
        """For a table that `drop_copy` has left with only these."""
        return self.by_row[:, :n_features].T


def drop_copy(bins: Bins) -> Bins:
    """Keep a large table only by row, if its columns are its features. Routing is then slower."""
    by_feature = bins.cells.by_feature
    if bins.index.by_row.nbytes < _LARGE_COPY or len(bins.index.start) != len(bins.layout.start):
        return bins
    return replace(bins, cells=bins.cells._replace(by_feature=by_feature[:0]))


def for_histograms(bins: Bins) -> Bins:
    if (unusual := bins.index.unusual) is None:
        return bins
    layout, index = bins.layout._replace(absent=unusual.usual), bins.index._replace(unusual=None)
    return replace(bins, layout=layout, cells=unusual.cells, index=index)


def index_columns(layout: Layout, cells: Cells, n_real: int, threads: int) -> Columns:
    n_features, (_, n_rows) = len(layout.n_values), cells.by_feature.shape
    room, start = len(layout.edges.words), layout.start
    column, stride = np.arange(n_features, dtype=np.int32), np.ones(n_features, np.int32)
    dense, columns, unusual = cells.by_feature, NO_COLUMNS, None
    if n_rows and not is_traced(start):
        shared = _share_columns(np.diff(start), min(FULL_COLUMN, n_rows // _ROWS_PER_CODE))
        if not is_traced(cells):
            most = _entries_worth_listing(dense, n_columns=len(shared[2]) - 1)
            unusual = find_unusual(layout, cells, n_real, most, threads)
        if unusual is None:
            column, stride, start = shared
            room = max(room, -(-int(start[-1]) // 1024) * 1024)
        else:
            dense = unusual.cells.by_feature
    elif not n_rows and not is_traced((start, cells)):
        columns = by_column(layout, cells)
    by_row = _transpose(dense, column, stride, _row_length(len(start) - 1), threads)
    room = np.zeros((0, room), bool)
    return Columns(by_row, column, stride, start, room, np.int32(n_real), columns, unusual)


def _entries_worth_listing(by_feature: Any, n_columns: int) -> float:
    """The most in a row that beat its dense columns, and that add little to a large table."""
    quicker = (n_columns - _ROW_COST) / _ENTRY_COST
    return quicker if by_feature.nbytes < _LARGE_COPY else min(quicker, len(by_feature) / 8)


def _row_length(n_columns: int) -> int:
    aligned = min(1 << (n_columns - 1).bit_length(), -(-n_columns // LINE) * LINE)
    return aligned if aligned <= max(16, 1.25 * n_columns) else n_columns


def _share_columns(n_bins: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill each column with the largest feature left, then the smallest ones that still fit."""
    order, members = np.argsort(n_bins, kind="stable").tolist(), []
    n_bins, smallest = n_bins.tolist(), 0
    while smallest < len(order):
        features = [order.pop()]
        size = n_bins[features[0]]
        while smallest < len(order) and size * n_bins[order[smallest]] <= limit:
            features.append(order[smallest])
            size, smallest = size * n_bins[order[smallest]], smallest + 1
        members.append(sorted(features))
    column, stride = np.empty((2, len(n_bins)), np.int32)
    start = [0]
    for index, features in enumerate(sorted(members)):
        size = 1
        for feature in reversed(features):
            column[feature], stride[feature] = index, size
            size *= n_bins[feature]
        # Full columns take fewer passes, and the cells that they waste only have to be cleared.
        filled = limit == FULL_COLUMN and (size > FULL_COLUMN // 2 or len(members) <= LINE)
        start.append(start[-1] + max(size, filled * FULL_COLUMN))
    return column, stride, np.array(start, np.int32)


@kept(static_argnums=(3, 4))
def _transpose(by_feature: Any, column: Any, stride: Any, n_columns: int, threads: int) -> Any:
    by_row = empty((by_feature.shape[1], n_columns), by_feature.dtype)
    return run(_join, threads, (by_feature, column, stride), writes=(by_row,))[0]


@kernel
def _join(
    thread: int, threads: int, by_feature: Any, column: Any, stride: Any, by_row: Any
) -> None:
    begin, end = share(len(by_row), thread, threads)
    n_columns = by_row.shape[1]
    size = _BLOCK if n_columns <= LINE else _BLOCK_OF_LONG_ROWS
    for first in range(begin, end, size):
        block = by_row[first : min(first + size, end)]
        codes = flat(block)
        for i in range(len(codes)):
            codes[U(i)] = 0
        for feature in range(len(by_feature)):
            bins, at, step = by_feature[feature, first:], column[feature], stride[feature]
            for i in range(len(block)):
                codes[U(i * n_columns + at)] += bins[U(i)] * step
