"""Assigning values to bins, on the host."""

from typing import Any

import numpy as np

from jaxboost.data.bins import Cells, Layout
from jaxboost.data.matrix import Matrix, count_rows
from jaxboost.data.padding import aligned_zeros, pad_rows, padded_size
from jaxboost.kernels.cpu.intrinsics import VECTOR, count_below
from jaxboost.native import U, entry, in_threads, inline

_BLOCK = 256
_FEW_EDGES = 4
_BATCH_CELLS = 1 << 20


def assign_bins(matrix: Matrix, layout: Layout, n_rows: int, dtype: Any, threads: int) -> Cells:
    n_features, edges = len(layout.n_values), np.asarray(layout.edges)
    limits = layout.start, layout.n_values, edges
    nothing = np.zeros(0, np.int32)
    if len(matrix.row_start):
        entries = aligned_zeros((padded_size(len(matrix.columns)),), np.int32)
        in_threads(
            lambda begin, end: _assign_sparse(
                matrix.values[0], matrix.columns, *limits, begin, end, entries
            ),
            len(matrix.columns),
            _BATCH_CELLS,
            threads,
        )
        return Cells(np.zeros((0, 0), dtype), pad_rows(matrix.row_start, n_rows + 1), entries)
    by_feature = aligned_zeros((n_features, n_rows), dtype)
    in_threads(
        lambda begin, end: _assign_dense(matrix.values, *limits, begin, end, by_feature),
        count_rows(matrix),
        max(_BLOCK, _BATCH_CELLS // n_features),
        threads,
    )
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
    for run in range(VECTOR):
        table[lasts + run] = table[VECTOR * run + VECTOR - 1]
    for i in range(len(values)):
        first = VECTOR * count_below(table, lasts, values[U(i)])
        bins[U(i)] = first + count_below(table, first, values[U(i)])


@entry
def _assign_dense(
    X: Any, start: Any, n_values: Any, edges: Any, begin: int, end: int, by_feature: Any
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
    values: Any,
    columns: Any,
    start: Any,
    n_values: Any,
    edges: Any,
    begin: int,
    end: int,
    entries: Any,
) -> None:
    """As `_bisect`, but each entry of a block searches its own feature's edges."""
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
