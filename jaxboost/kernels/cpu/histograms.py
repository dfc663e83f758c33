"""Building histograms: the smaller sibling from its rows, the larger from its parent's."""

from typing import Any

from jaxboost.data.bins import Cells, Layout
from jaxboost.kernels.cpu.columns import Columns
from jaxboost.kernels.cpu.intrinsics import GROUP, add_rows
from jaxboost.kernels.cpu.workspace import (
    BEGIN,
    END,
    NARROW_ROWS,
    PARENT,
    SLOT,
    Packed,
    Work,
    add_word,
    word_layout,
    word_offset,
)
from jaxboost.native import U, inline, kernel, share

# Where a node's histogram comes from. A listed node has none: the search visits its rows.
LISTED, BUILT, SUBTRACTED = range(3)

_BLOCK_BYTES = 1 << 18  # of rows, which stay in the second-level cache from group to group


@inline
def node_size(nodes: Any, node: int) -> int:
    return nodes[node, END] - nodes[node, BEGIN]


@inline
def take_slot(free: Any) -> int:
    free[0] -= 1
    return free[free[0] + 1]


@inline
def release_slot(work: Work, node: int) -> None:
    if work.nodes[node, SLOT] >= 0:
        work.free[0] += 1
        work.free[work.free[0]], work.nodes[node, SLOT] = work.nodes[node, SLOT], -1


@kernel
def plan(
    thread: int,
    threads: int,
    first: int,
    count: int,
    root_totals: Any,
    few_rows: float,
    work: Work,
    source: Any,
) -> None:
    """Give the window's nodes their totals, their sources and their slots of the pool."""
    nodes, sums = work.nodes, work.sums
    for i in range(len(source)):
        source[i] = LISTED
    if first == 0:
        for lane in range(sums.shape[2]):
            sums[0, 0, lane] = 0
            for part in range(len(root_totals)):
                sums[0, 0, lane] += root_totals[part, lane]
        if count and work.free[0] and node_size(nodes, 0) > few_rows:
            source[0], nodes[0, SLOT] = BUILT, take_slot(work.free)
        return
    for left in range(first, first + count, 2):
        parent = nodes[left, PARENT]
        for lane in range(sums.shape[2]):
            sums[left, 0, lane] = sums[parent, 1, lane]
            sums[left + 1, 0, lane] = sums[parent, 0, lane] - sums[parent, 1, lane]
        right_smaller = node_size(nodes, left + 1) < node_size(nodes, left)
        small, large = left + right_smaller, left + 1 - right_smaller
        kept = nodes[parent, SLOT] >= 0
        if node_size(nodes, parent) <= few_rows or work.free[0] < 2 - kept:
            release_slot(work, parent)
            continue
        source[small - first], nodes[small, SLOT] = BUILT, take_slot(work.free)
        source[large - first] = SUBTRACTED if kept else BUILT
        nodes[large, SLOT] = nodes[parent, SLOT] if kept else take_slot(work.free)
        nodes[parent, SLOT] = -1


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
    passed = 0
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
        run = NARROW_ROWS if narrow else max(1, len(rows))
        for at in range(0, len(rows), run):
            _clear(scratch)
            if len(cells.row_start):
                _add_sparse(cells, rows[at : at + run], packed, columns.start[-1], scratch)
            else:
                _add_dense(columns, rows[at : at + run], packed, scratch)
            _flush(layout, columns, scratch, n_lanes, narrow, histogram)


@inline
def _clear(words: Any) -> None:
    for i in range(len(words)):
        words[U(i)] = 0


@kernel
def _add_dense(columns: Columns, rows: Any, packed: Packed, scratch: Any) -> None:
    n, n_columns = columns.by_row.shape
    codes = columns.by_row.reshape(n * n_columns)
    n_words, width = word_layout(len(packed.unit), packed.narrow[0])
    n_groups = -(-n_columns // (GROUP if width < 4 else GROUP // 2))
    size = max(256, _BLOCK_BYTES // (128 + n_columns))
    for at in range(0, len(rows), size):
        block = rows[at : at + size]
        for word in range(0, n_words, width):
            target = scratch[word_offset(word, columns.start[-1]) :]
            words = packed.words[word_offset(word, n) :]
            for group in range(n_groups):
                low, high = share(n_columns, group, n_groups)
                add_rows(
                    target, columns.start[low:high], codes[low:], n_columns, block, words, width
                )


@kernel
def _add_sparse(cells: Cells, rows: Any, packed: Packed, n_bins: int, scratch: Any) -> None:
    n_words, width = word_layout(len(packed.unit), packed.narrow[0])
    for word in range(n_words):
        target = scratch[word_offset(word, n_bins) :]
        words = packed.words[word_offset(word, len(cells.row_start) - 1) :]
        for row in rows:
            value = words[U(row * width)]
            for entry in range(cells.row_start[row], cells.row_start[row + 1]):
                target[U(cells.entries[U(entry)] * width)] += value


@kernel
def _flush(
    layout: Layout, columns: Columns, scratch: Any, n_lanes: int, narrow: bool, histogram: Any
) -> None:
    """Add the columns' sums to the features' histograms, one int64 for each lane."""
    n_words, width = word_layout(n_lanes, narrow)
    for word in range(n_words):
        words = scratch[word_offset(word, columns.start[-1]) :]
        for feature in range(len(columns.column)):
            codes = words[columns.start[columns.column[feature]] * width :]
            target, stride = histogram[layout.start[feature] * n_lanes :], columns.stride[feature]
            n_bins = layout.start[feature + 1] - layout.start[feature]
            if stride == 1 and n_lanes == 2 and not narrow:  # the words lie as the lanes do
                both = scratch[columns.start[columns.column[feature]] * width :]
                for i in range(2 * n_bins * (word == 1)):  # only then have both been folded
                    target[U(i)] += both[U(i)]
            elif stride == 1 and width == 1:  # as constants, these let the loop vectorise
                for b in range(n_bins):
                    add_word(target, 2 * b, 0, codes[U(b)], True)
            elif stride == 1:
                for b in range(n_bins):
                    add_word(target, b * n_lanes, word, codes[U(b * width)], narrow)
            else:
                # Each run of `stride` codes is one bin. Folded onto the first run, they leave the
                # histogram of the column's remaining features.
                for b in range(n_bins):
                    total = 0
                    for rest in range(stride):
                        value = codes[U((b * stride + rest) * width)]
                        total += value
                        codes[U(rest * width)] += value if b else 0
                    add_word(target, b * n_lanes, word, total, narrow)


@kernel
def complete(
    work: Work, node: int, source: int, partial: Any, partial_node: Any, begin: int, end: int
) -> None:
    """Finish words `begin` to `end` of a node's histogram, after those of a built sibling."""
    histogram = work.pool[work.nodes[node, SLOT], begin:end]
    if source == SUBTRACTED:
        sibling = work.pool[work.nodes[node + 1 if node % 2 else node - 1, SLOT], begin:end]
        for i in range(len(histogram)):
            histogram[U(i)] -= sibling[U(i)]
    for thread in range(len(partial_node)):
        if partial_node[thread] == node:
            part = partial[thread, begin:end]
            for i in range(len(histogram)):
                histogram[U(i)] += part[U(i)]
