"""The best split of each node in a window, with features and nodes shared among threads."""

from typing import Any

import numpy as np

from jaxboost.data.bins import Bins
from jaxboost.kernels.cpu import histograms, scan
from jaxboost.kernels.cpu.histograms import DEDUCTED, LISTED, SUBTRACTED, any_marked, drain, occupy
from jaxboost.kernels.cpu.scan import BestSplit, Node, Scratch
from jaxboost.kernels.cpu.workspace import BEGIN, END, SLOT, TreeData, Workspace, node_size
from jaxboost.runtime.ffi import empty
from jaxboost.runtime.intrinsics import clear, flat
from jaxboost.runtime.numba_jit import U, inline, kernel
from jaxboost.tree.gain import ROUNDING, leaf_score
from jaxboost.tree.protocol import SplitParams, Splits, Window

_BINS_WORTH_A_FEATURE = 128


def describe_search(bins: Bins, n_lanes: int, width: int, threads: int) -> tuple:
    """Scratch for each thread, and a best split for each node and run of features."""
    runs = min(threads, bins.n_features)
    listed = bins.widest + (2 * bins.n_bins // runs + 2 if bins.sparse else 0)
    spacing = 16  # keeps the threads off each other's cache lines
    scratch = Scratch(
        cells=empty((threads, listed * n_lanes + spacing), "int64"),
        occupied=empty((threads, listed // 64 + spacing), "int64"),
        bins=empty((threads, 3, bins.widest + spacing), np.int32),
        prefix=empty((threads, n_lanes, bins.widest + spacing), "int64"),
        scores=empty((threads, bins.widest + spacing), "float64"),
        jittered=empty((threads, bins.widest + spacing), "float64"),
        missing=empty((threads, n_lanes + spacing), "int64"),
    )
    return scratch, BestSplit(
        score=empty((runs, width + spacing, 1), "float64"),
        split=empty((runs, width + spacing, 4), np.int32),
        left=empty((runs, width + spacing, n_lanes), "int64"),
        categories=empty((runs, width + spacing, bins.category_words), np.uint32),
    )


@inline
def _first_feature(start: Any, run: int, runs: int) -> int:
    """Runs take equal work, and so none has more than twice its share of the bins."""
    n_features, n_bins = len(start) - 1, np.int64(start[-1])
    low, high, overhead = 0, n_features, min(_BINS_WORTH_A_FEATURE, n_bins // n_features)
    while low < high:
        middle = (low + high) // 2
        if (start[middle] + middle * overhead) * runs < (n_bins + n_features * overhead) * run:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _own_score(node: Node, params: SplitParams) -> float:
    score, n_outputs = 0.0, len(params.l2)
    for k in range(n_outputs):
        g, h = node.total[k] * node.unit[k], node.total[n_outputs + k] * node.unit[n_outputs + k]
        score += leaf_score(g, h, *scan.terms(params, node, k))
    return score


@inline
def _own_scratch(shared: Scratch, t: int) -> Scratch:
    cells, occupied, bins, prefix, scores, jittered, missing = shared
    return Scratch(cells[t], occupied[t], bins[t], prefix[t], scores[t], jittered[t], missing[t])


@kernel
def search_features(
    thread: int,
    threads: int,
    data: TreeData,
    window: Window,
    params: SplitParams,
    source: Any,
    unmerged: histograms.Unmerged,
    work: Workspace,
    shared: Scratch,
    found: BestSplit,
) -> None:
    """Each thread takes a run of the features, in some of the nodes."""
    layout, packed, sparse = data.layout, data.packed, len(data.cells.row_start) > 0
    runs, n_lanes = len(found.score), len(packed.unit)
    team, run, teams = thread // runs, thread % runs, threads // runs
    low, high = _first_feature(layout.start, run, runs), _first_feature(layout.start, run + 1, runs)
    begin, end = np.int64(layout.start[low]), np.int64(layout.start[high])
    scratch = _own_scratch(shared, thread)
    clear(scratch.occupied)
    for b in range(scratch.bins.shape[1]):
        scratch.bins[0, U(b)] = b

    for turn in range(window.size):
        if turn // 2 % teams != team:
            continue
        i = turn ^ (source[turn & ~1] >= SUBTRACTED)  # such a node needs its sibling first
        index, listed, deducts = window.first + i, source[i] == LISTED, source[i ^ 1] == DEDUCTED
        node = Node(index, work.sums[index, 0], packed.unit, window.bounds[i])
        at = run, i
        best = BestSplit(found.score[at], found.split[at], found.left[at], found.categories[at])
        own = _own_score(node, params)
        best.score[0], best.split[scan.FEATURE] = own + ROUNDING * abs(own), -1
        rows = work.rows[work.nodes[index, BEGIN] : work.nodes[index, END]]
        allowed = window.allowed[i if len(window.allowed) > 1 else 0]
        if not listed:
            histograms.complete(work, index, source[i], unmerged, begin * n_lanes, end * n_lanes)
        elif len(rows) < 2 - deducts:
            continue
        elif sparse:
            histograms.list_sparse(data, rows, begin, end, scratch.cells, scratch.occupied)

        for feature in range(low, high):
            first = np.int64(layout.start[feature])
            n_bins = layout.start[feature + 1] - first
            if listed:
                at = first - begin if sparse else 0
                if sparse:
                    if not any_marked(scratch.occupied, at, at + n_bins):
                        continue
                    occupy(scratch.cells, scratch.occupied, at + layout.absent[feature], n_lanes)
                elif allowed[feature] or deducts:
                    histograms.list_dense(data, rows, feature, scratch.cells, scratch.occupied)
                cells = scratch.cells[at * n_lanes :]
                bins = scratch.bins[1, : drain(scratch.occupied, at, at + n_bins, scratch.bins[1])]
                if deducts:
                    sibling = work.pool[work.nodes[window.first + (i ^ 1), SLOT]]
                    _deduct(sibling[first * n_lanes :], cells, bins, n_lanes)
            else:
                cells = work.pool[work.nodes[index, SLOT], first * n_lanes :]
                bins = scratch.bins[0, :n_bins]
            if len(bins) < 2 or not allowed[feature]:
                continue
            if sparse:
                _fill_absent(cells, bins, len(bins) == n_bins, layout.absent[feature], node.total)
            kind = layout.n_values[feature], layout.categorical[feature]
            scan.scan_feature(cells, bins, feature, *kind, node, params, scratch, best)


@inline
def _deduct(histogram: Any, cells: Any, bins: Any, n_lanes: int) -> None:
    for lane in range(0, n_lanes, 2):
        for b in bins:
            cell = b * n_lanes + lane
            histogram[U(cell)] -= cells[U(cell)]
            histogram[U(cell + 1)] -= cells[U(cell + 1)]


@inline
def _fill_absent(cells: Any, bins: Any, every_bin: bool, absent: int, total: Any) -> None:
    """Rows with no entry are whatever the node holds beyond its entries."""
    n_lanes = len(total)
    for lane in range(0, n_lanes, 2):
        if every_bin and n_lanes == 2:  # as constants, these let the loop vectorise
            even, odd = _add_lanes(cells, bins, True, 2)
        else:
            even, odd = _add_lanes(cells[lane:], bins, False, n_lanes)
        cells[absent * n_lanes + lane] += total[lane] - even
        cells[absent * n_lanes + lane + 1] += total[lane + 1] - odd


@inline
def _add_lanes(cells: Any, bins: Any, every_bin: bool, n_lanes: int) -> tuple[int, int]:
    even = odd = 0
    for j in range(len(bins)):
        cell = (j if every_bin else bins[U(j)]) * n_lanes
        even, odd = even + cells[U(cell)], odd + cells[U(cell + 1)]
    return even, odd


@kernel
def pick_best(
    thread: int,
    threads: int,
    unit: Any,
    window: Window,
    params: SplitParams,
    found: BestSplit,
    few_rows: float,
    work: Workspace,
    splits: Splits,
) -> None:
    """Choose among the runs of features, and free the histograms that no child will use."""
    n_outputs = len(params.l2)
    for i in range(len(splits.gain)):
        index, chosen = window.first + i, -1
        for run in range(len(found.score) if i < window.size else 0):
            if found.split[run, i, scan.FEATURE] >= 0 and (
                chosen < 0 or found.score[run, i, 0] > found.score[chosen, i, 0]
            ):
                chosen = run
        if i < window.size and (
            chosen < 0 or window.final[i] or node_size(work.nodes, index) <= few_rows
        ):
            histograms.release_slot(work, index)
        split, exists = found.split[chosen, i], chosen >= 0
        splits.feature[i], splits.gain[i] = exists * split[scan.FEATURE], 0
        splits.cut[i], splits.after[i] = exists * split[scan.CUT], exists * split[scan.AFTER]
        splits.missing_left[i] = exists * split[scan.MISSING_LEFT]
        for word in range(splits.categories.shape[1]):
            splits.categories[i, word] = exists * found.categories[chosen, i, word]
        sums = flat(splits.sums[i])
        clear(sums)
        if not exists:
            continue
        total, left = work.sums[index, 0], found.left[chosen, i]
        own = _own_score(Node(index, total, unit, window.bounds[i]), params)
        splits.gain[i] = found.score[chosen, i, 0] - own
        for lane in range(len(unit)):
            work.sums[index, 1, lane] = left[lane]
        for lane in range(2 * n_outputs):
            sums[lane] = left[lane] * unit[lane]
            sums[2 * n_outputs + lane] = (total[lane] - left[lane]) * unit[lane]
