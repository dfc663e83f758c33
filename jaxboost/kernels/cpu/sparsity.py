"""Other views of a mostly empty table: histograms are quickest by row, routing by column."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt
from scipy import sparse

from jaxboost.data.bins import Cells, Layout
from jaxboost.data.padding import aligned_zeros, pad_rows
from jaxboost.native import U, entry, in_threads, read_only

_SAMPLE_ROWS = 512
_BLOCK = 256
_BATCH_CELLS = 1 << 20


class ByColumn(NamedTuple):
    """A sparse table's entries, feature by feature.

    Attributes:
        start: `(features + 1,)` int32 positions of each feature's entries.
        rows: `(entries,)` uint32, ascending within a feature.
        bins: `(entries,)` int32 on the axis of all bins.
    """

    start: Any
    rows: Any
    bins: Any


class Unusual(NamedTuple):
    """The cells of a dense table that are not in their feature's `usual` bin, as sparse `cells`."""

    usual: Any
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
