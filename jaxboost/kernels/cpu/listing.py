"""Histograms of only the occupied bins, for nodes with fewer rows than there are bins."""

from typing import Any

from jaxboost.data.bins import Cells, Layout
from jaxboost.kernels.cpu.columns import Columns
from jaxboost.kernels.cpu.intrinsics import flat, lowest_bit, opaque, prefetch
from jaxboost.kernels.cpu.routing import first_at_least, prefetch_entries
from jaxboost.kernels.cpu.workspace import Packed, add_word, word_layout, word_offset
from jaxboost.native import U, inline, kernel


@inline
def occupy(cells: Any, occupied: Any, b: int, n_lanes: int) -> None:
    """Mark a bin, and clear what it held if it was unmarked. So `cells` never needs clearing."""
    word = occupied[U(b >> 6)]
    occupied[U(b >> 6)] = word | (1 << (b & 63))
    keep = opaque(-((word >> (b & 63)) & 1))
    for lane in range(n_lanes):
        cells[U(b * n_lanes + lane)] &= keep


@inline
def _add_row(
    cells: Any, occupied: Any, b: int, words: Any, row: int, n: int, n_lanes: int, narrow: bool
) -> None:
    occupy(cells, occupied, b, n_lanes)
    n_words, width = word_layout(n_lanes, narrow)
    for word in range(n_words):
        add_word(cells, b * n_lanes, word, words[U(word_offset(word, n) + row * width)], narrow)


@inline
def list_dense(
    layout: Layout,
    by_feature: Any,
    columns: Columns,
    packed: Packed,
    rows: Any,
    feature: int,
    cells: Any,
    occupied: Any,
) -> None:
    n, n_lanes, narrow = by_feature.shape[1], len(packed.unit), packed.narrow[0]
    bins, step = flat(by_feature)[feature * n :], 1
    column = columns.column[feature]
    n_codes = columns.start[column + 1] - columns.start[column]
    alone = n_codes == layout.start[feature + 1] - layout.start[feature]
    alone |= len(columns.start) == len(layout.start)
    # A few rows' cache lines serve every feature.
    if alone and (64 * len(rows) < n or not len(by_feature)):
        bins, step = flat(columns.by_row)[column:], columns.by_row.shape[1]
    if n_lanes == 2:  # as a constant, this unrolls the commonest case
        for row in rows:
            _add_row(cells, occupied, bins[U(row * step)], packed.words, row, n, 2, narrow)
    else:
        for row in rows:
            _add_row(cells, occupied, bins[U(row * step)], packed.words, row, n, n_lanes, narrow)


@kernel
def list_sparse(
    table: Cells, packed: Packed, rows: Any, begin: int, end: int, cells: Any, occupied: Any
) -> None:
    """List the bins from `begin` to `end`, counted from `begin`."""
    n, n_lanes, narrow = len(table.row_start) - 1, len(packed.unit), packed.narrow[0]
    for i, row in enumerate(rows):
        prefetch_entries(table, rows, i)
        entries = table.entries[table.row_start[row] : table.row_start[row + 1]]
        entries = entries[first_at_least(entries, begin) : first_at_least(entries, end)]
        for b in entries:  # nearly every cell misses the cache, so let the misses overlap
            prefetch(cells, (b - begin) * n_lanes)
        for b in entries:
            if n_lanes == 2:
                _add_row(cells, occupied, b - begin, packed.words, row, n, 2, narrow)
            else:
                _add_row(cells, occupied, b - begin, packed.words, row, n, n_lanes, narrow)


@inline
def any_marked(occupied: Any, begin: int, end: int) -> bool:
    """False only if no bin from `begin` to `end` is marked."""
    found = 0
    for index in range(begin >> 6, (end + 63) >> 6):
        found |= occupied[U(index)]
    return found != 0


@inline
def drain(occupied: Any, begin: int, end: int, out: Any) -> int:
    """Unmark the bins from `begin` to `end`, the lowest marked, and list them from `begin`."""
    m = 0
    for index in range(begin >> 6, (end + 63) >> 6):
        word, beyond = occupied[U(index)], end - (index << 6)
        later = word & (-1 << beyond) if beyond < 64 else 0
        occupied[U(index)], word = later, word ^ later
        while word:
            out[U(m)] = (index << 6) + lowest_bit(word) - begin
            m, word = m + 1, word & (word - 1)
    return m
