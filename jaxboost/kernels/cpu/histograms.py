"""A node's histogram: built from its rows, subtracted from its parent's, or listed by bin."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32, Int64

from jaxboost.data.bins import Cells, Layout
from jaxboost.kernels.cpu.bins import LINE, Bundles
from jaxboost.kernels.cpu.partition import first_at_least, prefetch_entries, row_span
from jaxboost.kernels.cpu.workspace import (
    BEGIN,
    NARROW_ROWS,
    PARENT,
    SLOT,
    Packed,
    TreeData,
    Workspace,
    add_word,
    node_size,
    word_layout,
    word_offset,
)
from jaxboost.runtime import intrinsics
from jaxboost.runtime.intrinsics import clear, flat, prefetch
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.runtime.threads import share
from jaxboost.tree.protocol import Window

# A listed node has no histogram: the search visits its rows. As it does so, it takes them from a
# deducted sibling's, which starts as their parent's.
LISTED, BUILT, SUBTRACTED, DEDUCTED = range(4)

_BLOCK_ROWS = 256  # for each word of a vector: enough to pay for loading a group's cells
_CACHED_WORDS = 1 << 17  # about what a second-level cache holds


class Unmerged(NamedTuple):
    """Each thread's part of a node that another thread started, which the search has to add."""

    histogram: Int64[np.ndarray, "threads bins*lanes"]
    node: Int32[np.ndarray, " threads"]  # or -1


@inline
def take_slot(free: Any) -> int:
    free[0] -= 1
    return free[free[0] + 1]


@inline
def release_slot(work: Workspace, node: int) -> None:
    if work.nodes[node, SLOT] >= 0:
        work.free[0] += 1
        work.free[work.free[0]], work.nodes[node, SLOT] = work.nodes[node, SLOT], -1


@kernel
def plan(
    thread: int,
    threads: int,
    window: Window,
    root_totals: Any,
    few_rows: float,
    work: Workspace,
    source: Any,
) -> None:
    """Give the window's nodes their totals, their sources and their slots of the pool."""
    nodes, sums, first, count = work.nodes, work.sums, window.first, window.size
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
        listed = kept and node_size(nodes, small) <= few_rows
        if node_size(nodes, large) <= few_rows or work.free[0] < 2 - kept - listed:
            release_slot(work, parent)
            continue
        if not listed:
            source[small - first], nodes[small, SLOT] = BUILT, take_slot(work.free)
        source[large - first] = DEDUCTED if listed else SUBTRACTED if kept else BUILT
        nodes[large, SLOT] = nodes[parent, SLOT] if kept else take_slot(work.free)
        nodes[parent, SLOT] = -1


@kernel
def complete(
    work: Workspace, node: int, source: int, unmerged: Unmerged, begin: int, end: int
) -> None:
    """Finish words `begin` to `end` of a node's histogram, after those of a built sibling."""
    histogram = work.pool[work.nodes[node, SLOT], begin:end]
    if source == SUBTRACTED:
        sibling = work.pool[work.nodes[node + 1 if node % 2 else node - 1, SLOT], begin:end]
        for i in range(len(histogram)):
            histogram[U(i)] -= sibling[U(i)]
    for thread in range(len(unmerged.node)):
        if unmerged.node[thread] == node:
            part = unmerged.histogram[thread, begin:end]
            for i in range(len(histogram)):
                histogram[U(i)] += part[U(i)]


@kernel
def build(
    thread: int,
    threads: int,
    data: TreeData,
    window: Window,
    source: Any,
    work: Workspace,
    local: Any,
    unmerged: Unmerged,
) -> None:
    """Share the rows of the nodes to build evenly among the threads. The first writes the slot."""
    (layout, cells, bundles, packed), (partial, partial_node) = data, unmerged
    first, count, total = window.first, window.size, 0
    for i in range(count):
        total += node_size(work.nodes, first + i) * (source[i] == BUILT)
    begin, end = share(total, thread, threads)
    for other in range(thread, len(partial_node), threads):
        partial_node[other] = -1
    n_lanes, narrow = len(packed.unit), packed.narrow[0]
    n_words, width = word_layout(n_lanes, narrow)
    scratch = local[thread, : -(-n_words // width) * width * bundles.start[-1]]
    same_bins = len(bundles.start) == len(layout.start) and bundles.start[-1] == layout.start[-1]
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
        clear(histogram[: layout.start[-1] * n_lanes])
        rows = work.rows[work.nodes[node, BEGIN] :][low : max(low, high)]
        run, target = NARROW_ROWS if narrow else max(1, len(rows)), histogram if direct else scratch
        for at in range(0, len(rows), run):
            clear(scratch[: 0 if direct else len(scratch)])
            if len(cells.row_start):
                _add_sparse(cells, rows[at : at + run], packed, bundles.start[-1], target)
            else:
                _add_dense(bundles, rows, at, min(at + run, len(rows)), packed, target)
            if not direct:
                _flush(layout, bundles, scratch, n_lanes, narrow, histogram)


@kernel
def _add_dense(
    bundles: Bundles, rows: Any, begin: int, end: int, packed: Packed, scratch: Any
) -> None:
    """Add `rows[begin:end]`: a cache line of each at a time, in blocks that stay in the cache."""
    (n, stride), start = bundles.by_row.shape, bundles.start
    codes, n_bundles = flat(bundles.by_row), len(start) - 1
    n_words, width = word_layout(len(packed.unit), packed.narrow[0])
    size = _BLOCK_ROWS * width
    for first in range(0, n_bundles, LINE):
        count = min(LINE, n_bundles - first)
        group = intrinsics.GROUP if width > 1 else intrinsics.FULL_GROUP
        for bundle in range(first, first + count):
            if start[bundle + 1] - start[bundle] != intrinsics.FULL_BUNDLE:
                group = intrinsics.GROUP
        n_groups = -(-count // group)
        for row in rows[begin : begin + (size if begin == 0 or n_bundles > LINE else 0)]:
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
                    intrinsics.add_rows(
                        cells, starts, own, stride, block, ahead, words, width, last
                    )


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
    layout: Layout, bundles: Bundles, scratch: Any, n_lanes: int, narrow: bool, histogram: Any
) -> None:
    """Add the bundles' sums to the features' histograms, one int64 for each lane."""
    n_words, width = word_layout(n_lanes, narrow)
    for first in range(0, n_words, width):
        words, count = scratch[word_offset(first, bundles.start[-1]) :], min(width, n_words - first)
        for feature in range(len(bundles.bundle)):
            codes = words[bundles.start[bundles.bundle[feature]] * width :]
            target, stride = histogram[layout.start[feature] * n_lanes :], bundles.stride[feature]
            n_bins = layout.start[feature + 1] - layout.start[feature]
            if stride == width == 1:  # as constants, these let the loop vectorise
                for b in range(n_bins):
                    add_word(target, 2 * b, 0, codes[U(b)], True)
                continue
            # Each run of `stride` codes is one bin. Folded onto the first run, they leave the
            # histogram of the bundle's remaining features.
            for b in range(n_bins):
                run = codes[b * stride * width :]
                for j in range(count):
                    total = run[U(j)]
                    for rest in range(1, stride):
                        total += run[U(rest * width + j)]
                    add_word(target, b * n_lanes, first + j, total, narrow)
                for i in range(stride * width if b and stride > 1 else 0):
                    codes[U(i)] += run[U(i)]


@inline
def occupy(cells: Any, occupied: Any, b: int, n_lanes: int) -> None:
    """Mark a bin, and clear what it held if it was unmarked. So `cells` never needs clearing."""
    word = occupied[U(b >> 6)]
    occupied[U(b >> 6)] = word | (1 << (b & 63))
    keep = intrinsics.opaque(-((word >> (b & 63)) & 1))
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
def list_dense(data: TreeData, rows: Any, feature: int, cells: Any, occupied: Any) -> None:
    layout, (by_feature, _, _), bundles, packed = data
    n, n_lanes, narrow = by_feature.shape[1], len(packed.unit), packed.narrow[0]
    bins, step = flat(by_feature)[feature * n :], 1
    bundle = bundles.bundle[feature]
    n_codes = bundles.start[bundle + 1] - bundles.start[bundle]
    alone = n_codes == layout.start[feature + 1] - layout.start[feature]
    alone |= len(bundles.start) == len(layout.start)
    # A few rows' cache lines serve every feature.
    if alone and (64 * len(rows) < n or not len(by_feature)):
        bins, step = flat(bundles.by_row)[bundle:], bundles.by_row.shape[1]
    if n_lanes == 2:  # as a constant, this unrolls the commonest case
        for row in rows:
            _add_row(cells, occupied, bins[U(row * step)], packed.words, row, n, 2, narrow)
    else:
        for row in rows:
            _add_row(cells, occupied, bins[U(row * step)], packed.words, row, n, n_lanes, narrow)


@kernel
def list_sparse(data: TreeData, rows: Any, begin: int, end: int, cells: Any, occupied: Any) -> None:
    """List the bins from `begin` to `end`, counted from `begin`."""
    _, table, _, packed = data
    n, n_lanes, narrow = len(table.row_start) - 1, len(packed.unit), packed.narrow[0]
    for i, row in enumerate(rows):
        prefetch_entries(table, rows, i)
        start, stop = row_span(table, row)
        entries = table.entries[start:stop]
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
            out[U(m)] = (index << 6) + intrinsics.lowest_bit(word) - begin
            m, word = m + 1, word & (word - 1)
    return m
