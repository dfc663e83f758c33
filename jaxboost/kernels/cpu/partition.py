"""Moving rows down a tree that is growing, and adding them up in its leaves."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32, UInt

from jaxboost.data.bins import Bins, Layout
from jaxboost.kernels.cpu.bins import ByColumn
from jaxboost.kernels.cpu.workspace import BEGIN, END, LEFT, PARENT, SLOT, Workspace, node_size
from jaxboost.runtime.arrays import AnyArray
from jaxboost.runtime.intrinsics import (
    CAN_COMPRESS,
    VECTOR,
    add_pair,
    clear,
    flat,
    part_vector,
    prefetch,
)
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.threads import share
from jaxboost.tree.protocol import Splits

BLOCK = 256  # rows, whose sides are found together

_CLOSE = 8  # bytes; the processor fetches bins that lie this close together by itself
_ROWS_AHEAD = 8
_ENTRIES_WORTH_A_ROW = 0.75
_LEAF_BLOCK = 1 << 16  # rows, whose leaves stay in the second-level cache as they are written

_ROWS_PER_SUM = 32


class BinViews(NamedTuple):
    """`Bins`, with a dense table's bins by feature or by row, and a sparse one's by both."""

    layout: Layout
    dense: UInt[AnyArray, "f n"]  # or the reverse, if `by_row`
    by_row: np.bool_
    row_start: Int32[AnyArray, " n+1"]
    entries: Int32[AnyArray, " entries"]
    by_column: ByColumn

    @classmethod
    def of(cls, bins: Bins) -> "BinViews":
        by_feature, *ragged = bins.cells
        dense = by_feature if len(by_feature) else bins.index.by_row
        return cls(bins.layout, dense, np.bool_(not len(by_feature)), *ragged, bins.index.by_column)


@inline
def _column(cells: BinViews, feature: int) -> tuple[Any, Any]:
    """A row's bin is `bins[row * step]`."""
    bins, length = flat(cells.dense), cells.dense.shape[1]
    return bins[feature if cells.by_row else feature * length :], U(length if cells.by_row else 1)


@inline
def first_at_least(ascending: Any, value: int) -> int:
    return _first_in_span(ascending, 0, len(ascending), value)


@inline
def _first_in_span(ascending: Any, begin: int, end: int, value: int) -> int:
    low, size = begin, end - begin
    while size:  # with no branch that depends on the values
        half = size >> 1
        low += (size - half) * (ascending[U(low + half)] < value)
        size = half
    return low


@inline
def row_span(cells: Any, row: int) -> tuple[int, int]:
    """Where a sparse row's entries begin and end."""
    return cells.row_start[U(row)], cells.row_start[U(row + 1)]


@inline
def prefetch_entries(cells: Any, rows: Any, i: int) -> None:
    """Start to fetch the sparse rows that come a little after `rows[i]`."""
    last = len(rows) - 1
    prefetch(cells.row_start, rows[U(min(i + 2 * _ROWS_AHEAD, last))])
    first = cells.row_start[rows[U(min(i + _ROWS_AHEAD, last))]]
    for line in range(4):  # the processor goes on with a longer row by itself
        prefetch(cells.entries, first + 16 * line)


@inline
def has_category(words: Any, code: int) -> bool:
    return 0 <= code < 32 * len(words) and (words[U(code >> 5)] >> (code & 31)) & 1 != 0


@inline
def _test(layout: Layout, splits: Splits, i: int) -> tuple:
    """All that `_passes` needs of a split, read once for many rows."""
    feature, missing_left = splits.feature[U(i)], splits.missing_left[U(i)]
    first = splits.cut[U(i)] + 1
    count = layout.n_values[U(feature)] + 1 - missing_left - first
    return layout.categorical[U(feature)], splits.categories[U(i)], missing_left, first, count


@inline
def _passes(test: tuple, b: int) -> Any:
    """Whether a bin goes right. A set of categories has a bit for every bin."""
    categorical, categories, missing_left, first, count = test
    if categorical:
        return (categories[U(b >> 5)] >> (b & 31)) & 1 == missing_left
    return np.uint32(b - first) < np.uint32(count)


@inline
def _find_bin(cells: BinViews, feature: int, row: int) -> Any:
    if len(cells.row_start):
        entries, first = cells.entries, cells.layout.start[U(feature)]
        begin, end = row_span(cells, row)
        at = _first_in_span(entries, begin, end, first)
        stored = at < end and entries[U(at)] < cells.layout.start[U(feature + 1)]
        return np.int64(entries[U(at)] - first if stored else cells.layout.absent[U(feature)])
    major, minor = (U(row), U(feature)) if cells.by_row else (U(feature), U(row))
    return np.int64(cells.dense[major, minor])


@inline
def _find_sparse_bins(cells: BinViews, feature: int, rows: Any, bins: Any) -> None:
    """Look for the feature's entries among the first rows or, if they are many, the reverse."""
    start, stored_rows, stored_bins = cells.by_column
    if len(start):
        block = rows[: len(bins)]
        low = _first_in_span(stored_rows, start[feature], start[feature + 1], block[0])
        high = _first_in_span(stored_rows, low, start[feature + 1], np.int64(block[-1]) + 1)
        if high - low <= _ENTRIES_WORTH_A_ROW * len(block):
            absent, first = cells.layout.absent[feature], cells.layout.start[feature]
            for j in range(len(bins)):
                bins[U(j)] = absent
            for at in range(low, high):
                j = U(first_at_least(block, stored_rows[U(at)]))
                bins[j] += (block[j] == stored_rows[U(at)]) * (stored_bins[U(at)] - first - bins[j])
            return
    for j in range(len(bins)):
        prefetch_entries(cells, rows, j)
        bins[U(j)] = _find_bin(cells, feature, rows[U(j)])


@kernel
def _find_sides(cells: BinViews, splits: Splits, i: int, rows: Any, right: Any) -> None:
    """Fill `right` with the first rows' sides, as 0 or 1, and start to fetch the next rows."""
    feature = splits.feature[U(i)]
    (bins, step), ahead = _column(cells, feature), rows[min(BLOCK, len(rows) - len(right)) :]
    if len(cells.row_start):
        _find_sparse_bins(cells, feature, rows, right)
    elif (rows[-1] - rows[0]) * step < _CLOSE * len(rows):
        for j in range(len(right)):
            right[U(j)] = bins[rows[U(j)] * step]
    else:
        for j in range(len(right)):
            prefetch(bins, ahead[U(j)] * step)
            right[U(j)] = bins[rows[U(j)] * step]
    test = _test(cells.layout, splits, i)
    for j in range(len(right)):
        right[U(j)] = _passes(test, right[U(j)])


@inline
def _part(rows: Any, right: Any, out: Any, low: int, high: int) -> tuple[int, int]:
    """Write left rows up from `low` and right ones down from `high`, and return the new ends."""
    done = 0
    while CAN_COMPRESS and done + VECTOR <= len(right) and high - low >= 2 * VECTOR:
        count = part_vector(rows, right, done, out, low, high)
        low, high, done = low + VECTOR - count, high - count, done + VECTOR
    for j in range(done, len(right)):
        out[U(low)] = out[U(high)] = rows[U(j)]
        low, high = low + 1 - right[U(j)], high - right[U(j)]
    return low, high


@inline
def _piece(
    nodes: Any, node: int, passed: int, total: int, thread: int, threads: int
) -> tuple[int, int]:
    """The span of a node's rows that falls to a thread, when `passed` rows of others come first."""
    begin, end = share(total, thread, threads)
    first, size = nodes[node, BEGIN], node_size(nodes, node)
    return first + min(max(begin - passed, 0), size), first + min(max(end - passed, 0), size)


@inline
def _rows_to_route(nodes: Any, node: Any, left: Any) -> int:
    total = 0
    for i in range(len(node)):
        if left[i]:
            total += node_size(nodes, node[i])
    return total


@kernel
def separate(
    thread: int,
    threads: int,
    cells: BinViews,
    node: Any,
    left: Any,
    splits: Splits,
    work: Workspace,
    n_left: Any,
    sides: Any,
) -> None:
    """Copy each piece to `spare`: left rows up from its start, right ones down from its end."""
    total, passed = _rows_to_route(work.nodes, node, left), 0
    for i in range(len(node)):
        if not left[i]:
            continue
        begin, end = _piece(work.nodes, node[i], passed, total, thread, threads)
        passed += node_size(work.nodes, node[i])
        rows, low, high = work.rows[begin:end], begin, end - 1
        for at in range(0, len(rows), BLOCK):
            right = sides[thread, : min(BLOCK, len(rows) - at)]
            _find_sides(cells, splits, i, rows[at:], right)
            low, high = _part(rows[at:], right, work.spare, low, high)
        n_left[thread, i] = low - begin


@kernel
def gather(thread: int, threads: int, node: Any, left: Any, n_left: Any, work: Workspace) -> None:
    """Copy the pieces back, so that each child's rows are together and ascending."""
    nodes = work.nodes
    total, passed = _rows_to_route(nodes, node, left), 0
    for i in range(len(node)):
        if not left[i]:
            continue
        parent = node[i]
        begin, end = _piece(nodes, parent, passed, total, thread, threads)
        passed += node_size(nodes, parent)
        before = all_left = 0
        for other in range(threads):
            before += n_left[other, i] * (other < thread)
            all_left += n_left[other, i]
        first, count = nodes[parent, BEGIN], n_left[thread, i]
        source, target = work.spare[begin:end], work.rows[first + before :]
        for j in range(count):
            target[U(j)] = source[U(j)]
        target = work.rows[begin + all_left - before :]
        for j in range(len(source) - count):
            target[U(j)] = source[U(len(source) - 1 - j)]
        if thread == 0:
            nodes[parent, LEFT] = left[i]
            for side in range(2):
                child = nodes[left[i] + side]
                child[BEGIN] = first + all_left * side
                child[END] = nodes[parent, END] if side else first + all_left
                child[PARENT], child[SLOT], child[LEFT] = parent, -1, 0


@kernel
def find_leaves(
    thread: int,
    threads: int,
    cells: BinViews,
    left: Any,
    splits: Splits,
    rows: Any,
    nodes: Any,
    n_real: int,
    leaf: Any,
    sides: Any,
) -> None:
    """Write `leaf` a run at a time, and find that run's rows in every span by bisection."""
    size = max(_LEAF_BLOCK, 256 * len(left))  # bisection must cost little beside the rows
    begin, end = share(np.int64(n_real), thread, threads)
    for first in range(begin, end, size):
        last = min(first + size, end)
        _write_run(cells, left, splits, rows, nodes, first, last, leaf, sides[thread])
    node = 0
    while left[node]:  # the padding's rows are all alike
        node = _child(cells, left, splits, node, len(leaf) - 1)
    padding = leaf[n_real:]
    for i in range(*share(len(padding), thread, threads)):
        padding[U(i)] = node


@inline
def _child(cells: BinViews, left: Any, splits: Splits, node: int, row: int) -> int:
    b = _find_bin(cells, splits.feature[U(node)], row)
    return left[U(node)] + _passes(_test(cells.layout, splits, node), b)


@inline
def _write_run(
    cells: BinViews,
    left: Any,
    splits: Splits,
    rows: Any,
    nodes: Any,
    begin: int,
    end: int,
    leaf: Any,
    sides: Any,
) -> None:
    node = 0
    while node >= 0:
        if nodes[node, LEFT]:
            node = nodes[node, LEFT]
            continue
        span = rows[nodes[node, BEGIN] : nodes[node, END]]
        span = span[first_at_least(span, begin) : first_at_least(span, end)]
        _descend(cells, left, splits, node, span, leaf, sides)
        while node > 0 and node % 2 == 0:  # climb out of right children, which are even
            node = nodes[node, PARENT]
        node = node + 1 if node else -1
    span = rows[nodes[0, END] : len(leaf)]
    span = span[first_at_least(span, begin) : first_at_least(span, end)]
    _descend(cells, left, splits, 0, span, leaf, sides)


@kernel
def _descend(
    cells: BinViews, left: Any, splits: Splits, node: int, rows: Any, leaf: Any, sides: Any
) -> None:
    child = left[node]
    if child == 0:
        for row in rows:
            leaf[row] = node
    elif left[child] == left[child + 1] == 0:
        for at in range(0, len(rows), BLOCK):
            right = sides[: min(BLOCK, len(rows) - at)]
            _find_sides(cells, splits, node, rows[at:], right)
            for j in range(len(right)):
                leaf[rows[U(at + j)]] = child + right[U(j)]
    else:
        for at in range(0, len(rows), 64):  # one depth at a time, so that the rows' loads overlap
            block, moving = rows[at : at + 64], True
            for row in block:
                leaf[row] = node
            while moving:
                moving = False
                for row in block:
                    here = leaf[row]
                    if left[U(here)]:
                        here = _child(cells, left, splits, here, row)
                        leaf[row], moving = here, moving | (left[U(here)] != 0)


def count_blocks(n_rows: int, n_nodes: int) -> int:
    """Each block of rows has its own sums. Together they take less memory than the rows."""
    return max(1, min(128, n_rows // max(8192, _ROWS_PER_SUM * n_nodes)))


def count_copies(n_rows: int, n_nodes: int) -> int:
    """Rows take turns at copies of the sums, so that in a large leaf no add waits for the last."""
    return 4 if n_rows >= _ROWS_PER_SUM * n_nodes else 1


@kernel
def sum_blocks(thread: int, threads: int, leaf: Any, values: tuple, sums: Any) -> None:
    """`values` are arrays `(k, rows)`, and `sums` is `(blocks, k, copies, nodes, arrays)`.

    The first copy ends up with the block's sums.
    """
    copies, size = sums.shape[2], sums.shape[3] * len(values)
    for block in range(*share(len(sums), thread, threads)):
        begin, end = share(len(leaf), block, len(sums))
        for k in range(sums.shape[1]):
            out = flat(sums[block, k])
            clear(out)
            for row in range(begin, end):
                at = (row & (copies - 1)) * size + leaf[U(row)] * len(values)
                if len(values) == 2:
                    add_pair(out, at, values[0][U(k), U(row)], values[-1][U(k), U(row)])
                    continue
                for index in range(len(values)):
                    out[U(at + index)] += values[index][U(k), U(row)]
            for copy in range(1, copies):
                for i in range(size):
                    out[U(i)] += out[U(copy * size + i)]


@kernel
def add_blocks(thread: int, threads: int, sums: Any, out: Any) -> None:
    """`out` is `(arrays, nodes, k)`."""
    begin, end = share(out.shape[1], thread, threads)
    for k in range(out.shape[2]):
        for node in range(begin, end):
            for index in range(len(out)):
                total = 0.0
                for block in range(len(sums)):
                    total += sums[U(block), U(k), 0, U(node), U(index)]
                out[index, node, k] = total
