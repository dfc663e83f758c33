"""Building a node's histogram from its rows."""

from typing import Any

from jaxboost.data.bins import Cells, Layout
from jaxboost.kernels.cpu.columns import LINE, Columns
from jaxboost.kernels.cpu.intrinsics import (
    FULL_COLUMN,
    FULL_GROUP,
    GROUP,
    add_rows,
    flat,
    prefetch,
)
from jaxboost.kernels.cpu.pool import BUILT, node_size
from jaxboost.kernels.cpu.routing import prefetch_entries, row_span
from jaxboost.kernels.cpu.workspace import (
    BEGIN,
    NARROW_ROWS,
    SLOT,
    Packed,
    Work,
    add_word,
    word_layout,
    word_offset,
)
from jaxboost.native import U, inline, kernel, share

_BLOCK_ROWS = 256  # for each word of a vector: enough to pay for loading a group's cells
_CACHED_WORDS = 1 << 17  # about what a second-level cache holds


@kernel
def build(
    thread: int,
    threads: int,
    layout: Layout,
    cells: Cells,
    columns: Columns,
    packed: Packed,
    first: int,
    count: int,
    source: Any,
    work: Work,
    local: Any,
    partial: Any,
    partial_node: Any,
) -> None:
    """Share the rows of the nodes to build evenly among the threads.

    The thread that starts a node writes its slot. One that joins later writes its own `partial`
    histogram, which the search adds. So a thread needs one copy however many nodes there are.
    """
    total = 0
    for i in range(count):
        total += node_size(work.nodes, first + i) * (source[i] == BUILT)
    begin, end = share(total, thread, threads)
    for other in range(thread, len(partial_node), threads):
        partial_node[other] = -1
    n_lanes, narrow = len(packed.unit), packed.narrow[0]
    n_words, width = word_layout(n_lanes, narrow)
    scratch = local[thread, : -(-n_words // width) * width * columns.start[-1]]
    same_bins = len(columns.start) == len(layout.start) and columns.start[-1] == layout.start[-1]
    # Then the words lie just as the histogram does.
    direct, passed = same_bins and width == n_lanes and not narrow, 0
    for i in range(count):
        if source[i] != BUILT:
            continue
        node, size = first + i, node_size(work.nodes, first + i)
        low, high = max(begin - passed, 0), min(end - passed, size)
        passed += size
        if low >= high and (size or thread):  # the first thread clears the slots of empty nodes
            continue
        histogram = work.pool[work.nodes[node, SLOT]]
        if low > 0:
            histogram, partial_node[thread] = partial[thread], node
        _clear(histogram[: layout.start[-1] * n_lanes])
        rows = work.rows[work.nodes[node, BEGIN] :][low : max(low, high)]
        run, target = NARROW_ROWS if narrow else max(1, len(rows)), histogram if direct else scratch
        for at in range(0, len(rows), run):
            _clear(scratch[: 0 if direct else len(scratch)])
            if len(cells.row_start):
                _add_sparse(cells, rows[at : at + run], packed, columns.start[-1], target)
            else:
                _add_dense(columns, rows, at, min(at + run, len(rows)), packed, target)
            if not direct:
                _flush(layout, columns, scratch, n_lanes, narrow, histogram)


@inline
def _clear(words: Any) -> None:
    for i in range(len(words)):
        words[U(i)] = 0


@kernel
def _add_dense(
    columns: Columns, rows: Any, begin: int, end: int, packed: Packed, scratch: Any
) -> None:
    """Add `rows[begin:end]`: a cache line of each at a time, in blocks that stay in the cache."""
    (n, stride), start = columns.by_row.shape, columns.start
    codes, n_columns = flat(columns.by_row), len(start) - 1
    n_words, width = word_layout(len(packed.unit), packed.narrow[0])
    size = _BLOCK_ROWS * width
    for first in range(0, n_columns, LINE):
        count, group = min(LINE, n_columns - first), GROUP if width > 1 else FULL_GROUP
        for column in range(first, first + count):
            if start[column + 1] - start[column] != FULL_COLUMN:
                group = GROUP
        n_groups = -(-count // group)
        for row in rows[begin : begin + (size if begin == 0 or n_columns > LINE else 0)]:
            prefetch(codes, row * stride + first + count - 1)
            prefetch(packed.words, row * width)
        for at in range(begin, end, size):
            block = rows[at : min(at + size, end)]
            ahead = rows[min(at + len(block), len(rows) - len(block)) :]
            for word in range(0, n_words, width):
                cells = scratch[word_offset(word, start[-1]) :]
                words = packed.words[word_offset(word, n) :]
                for index in range(n_groups):
                    low, high = share(count, index, n_groups)
                    starts, own = start[first + low : first + high], codes[first + low :]
                    last = index == n_groups - 1
                    add_rows(cells, starts, own, stride, block, ahead, words, width, last)


@kernel
def _add_sparse(cells: Cells, rows: Any, packed: Packed, n_bins: int, scratch: Any) -> None:
    n_words, width = word_layout(len(packed.unit), packed.narrow[0])
    for word in range(0, n_words, 2):
        target = scratch[word_offset(word, n_bins) :]
        words = packed.words[word_offset(word, len(cells.row_start) - 1) :]
        paired = word + 1 < n_words
        for i in range(len(rows)):
            prefetch_entries(cells, rows, i)
            if n_bins * width > _CACHED_WORDS:
                for at in range(*row_span(cells, rows[U(min(i + 2, len(rows) - 1))])):
                    prefetch(target, cells.entries[U(at)] * width)
            row = rows[U(i)]
            even, odd = words[U(row * width)], words[U(row * width + paired)]
            if width == 1:  # as a constant, this saves a third of the instructions
                for at in range(*row_span(cells, row)):
                    target[U(cells.entries[U(at)])] += even
                continue
            for at in range(*row_span(cells, row)):
                cell = cells.entries[U(at)] * width
                target[U(cell)] += even
                target[U(cell + paired)] += odd * paired


@kernel
def _flush(
    layout: Layout, columns: Columns, scratch: Any, n_lanes: int, narrow: bool, histogram: Any
) -> None:
    """Add the columns' sums to the features' histograms, one int64 for each lane."""
    n_words, width = word_layout(n_lanes, narrow)
    for first in range(0, n_words, width):
        words, count = scratch[word_offset(first, columns.start[-1]) :], min(width, n_words - first)
        for feature in range(len(columns.column)):
            codes = words[columns.start[columns.column[feature]] * width :]
            target, stride = histogram[layout.start[feature] * n_lanes :], columns.stride[feature]
            n_bins = layout.start[feature + 1] - layout.start[feature]
            if stride == width == 1:  # as constants, these let the loop vectorise
                for b in range(n_bins):
                    add_word(target, 2 * b, 0, codes[U(b)], True)
                continue
            # Each run of `stride` codes is one bin. Folded onto the first run, they leave the
            # histogram of the column's remaining features.
            for b in range(n_bins):
                run = codes[b * stride * width :]
                for j in range(count):
                    total = run[U(j)]
                    for rest in range(1, stride):
                        total += run[U(rest * width + j)]
                    add_word(target, b * n_lanes, first + j, total, narrow)
                for i in range(stride * width if b and stride > 1 else 0):
                    codes[U(i)] += run[U(i)]
