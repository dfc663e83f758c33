"""Scoring many rows: each split near the top of a tree is put to a block of rows at once.

That asks far more questions than following each row's own path, but they are comparisons of bytes,
dozens to an instruction, with no branch and no scattered load. Rows that are not in a leaf after
those splits walk the rest of the way.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float64, Int, Int32, UInt8, UInt32

from jaxboost.data.bins import Matrix
from jaxboost.kernels.cpu.predict import add_leaves, descend
from jaxboost.runtime.arrays import AnyArray
from jaxboost.runtime.intrinsics import SWEEP_BLOCK, clear, run_tests
from jaxboost.runtime.numba_jit import U, entry, inline
from jaxboost.tree.forest import Forest

MOST_TESTS = 255  # of one tree, as a row's place in it is a byte
_FEW_EDGES = 32  # up to here, comparing with them all in vectors beats a search


class Plan(NamedTuple):
    """A *column* is a feature that some test reads, and a *lane* is a byte a row made from one.

    A numeric column gives a row the rank of its value among the column's thresholds, and each lane
    holds that rank less a base, clipped to a byte. A categorical lane has the answers to eight
    splits as bits. A row starts a tree in place 0. The tree's `j`th test moves it to place `j + 1`
    if it is in the test's place and `lane & mask > limit`; a left child keeps its parent's place.
    """

    feature: Int[np.ndarray, " columns"]  # the numeric ones come first, in ascending order
    first_edge: Int[np.ndarray, " numeric_columns+1"]  # positions in `edges`
    # Each numeric column's thresholds as a full binary search tree, padded with infinity. Its root
    # is at 1, and the children of `i` are at `2i` and `2i + 1`.
    edges: Float64[np.ndarray, " edges"]
    first_lane: Int[np.ndarray, " columns+1"]
    base: Int32[np.ndarray, " numeric_lanes"]
    missing: UInt8[np.ndarray, " numeric_lanes"]  # the byte of a missing value
    answers: UInt8[np.ndarray, "other_lanes categories+1"]  # the last is for any other value
    first_test: Int[np.ndarray, " trees+1"]  # positions in `tests`
    tests: UInt32[np.ndarray, "tests 4"]  # the lane, then the mask, limit and place in every byte
    exits: UInt32[np.ndarray, " tests+trees"]  # the node, from its root, in each place of each tree


def plan_sweep(forest: Forest) -> Plan:
    nodes = forest.nodes
    node, first_test, place, exits = _tops(forest)
    numeric = nodes.category_set[node] < 0
    a, b = node[numeric], node[~numeric]
    feature, first_edge, edges, rank = _rank(nodes.feature[a], nodes.threshold[a])
    column, to_right = np.searchsorted(feature, nodes.feature[a]), ~nodes.missing_left[a]
    lanes, lane = np.unique(column << 32 | rank // 255 << 1 | to_right, return_inverse=True)
    sets = forest.category_sets[nodes.category_set[b]]
    lane_feature, answers, bit = _tabulate(nodes.feature[b], sets, nodes.missing_left[b])
    categorical, first_answer = np.unique(lane_feature, return_index=True)

    tests = np.zeros((len(node), 4), np.uint32)
    tests[numeric, :3] = np.column_stack([lane, np.full(len(a), 255), rank % 255])
    tests[~numeric, :2] = np.column_stack([len(lanes) + bit // 8, 1 << bit % 8])
    tests[:, 3] = place
    tests[:, 1:] *= 0x01010101
    first_lane = np.searchsorted(lanes >> 32, np.arange(len(feature)))
    first_lane = np.concatenate([first_lane, len(lanes) + np.append(first_answer, len(answers))])
    base = 255 * (lanes >> 1 & 0x7FFFFFFF).astype(np.int32)
    missing = 255 * (lanes & 1).astype(np.uint8)
    feature = np.concatenate([feature, categorical])
    by_lane = first_lane, base, missing, answers
    return Plan(feature, first_edge, edges, *by_lane, first_test, tests, exits)


def _tops(forest: Forest) -> tuple[np.ndarray, ...]:
    """Each tree's first splits, parents first: their nodes, and as in `Plan`."""
    n_tests = np.minimum(forest.size // 2, MOST_TESTS).astype(np.int64)
    first_test = np.append(0, np.cumsum(n_tests))
    tree = np.repeat(np.arange(len(n_tests)), 2 * n_tests + 1)
    number = np.arange(len(tree)) - 2 * first_test[tree] - tree
    left = forest.nodes.left[forest.root[tree] + number]
    tested = (left > 0) & (left < 2 * n_tests[tree])

    # Children come in pairs from node 1 on, so test j makes nodes 2j + 1 and 2j + 2.
    origin = np.arange(len(tree))  # becomes the node at which a row entered this node's place
    origin[(origin - number + left)[tested]] = origin[tested]
    while (origin != (above := origin[origin])).any():
        origin = above
    place, order = number[origin] // 2, np.argsort((first_test[tree] + left // 2)[tested])
    exits = np.empty(len(tree) - first_test[-1], np.uint32)
    exits[(first_test[tree] + tree + place)[~tested]] = number[~tested]
    return (forest.root[tree] + number)[tested][order], first_test, place[tested][order], exits


def _rank(
    feature: Int[AnyArray, " tests"], threshold: Float[np.ndarray, " tests"]
) -> tuple[np.ndarray, ...]:
    """The features, their edges as in `Plan`, and each threshold's rank in its feature."""
    features, column = np.unique(feature, return_inverse=True)
    values, value = np.unique(threshold, return_inverse=True)
    pairs, pair = np.unique(column << 32 | value, return_inverse=True)
    owner = pairs >> 32
    first = np.searchsorted(owner, np.arange(len(features) + 1))
    rank, size = np.arange(len(pairs)) - first[owner], 1 << np.frexp(np.diff(first))[1].astype(int)
    first_edge = np.append(0, np.cumsum(size))
    edges = np.full(first_edge[-1], np.inf)
    height = (rank + 1) & -(rank + 1)  # 1 in the tree's lowest row, 2 in the next, then 4
    edges[first_edge[owner] + (size[owner] + rank + 1) // (2 * height)] = values[pairs & 0xFFFFFFFF]
    return features, first_edge, edges, rank[pair]


def _tabulate(
    feature: Int[AnyArray, " tests"], sets: AnyArray, missing_left: Bool[AnyArray, " tests"]
) -> tuple[Int[np.ndarray, " lanes"], UInt8[np.ndarray, "lanes c+1"], Int[np.ndarray, " tests"]]:
    """Each categorical lane's feature and answers, and each test's bit among all of theirs."""
    # Row by row: the feature, then a bit for each category and one more, set if it goes right.
    right = np.pad(sets, [(0, 0), (0, 1)]) ^ np.where(missing_left, 0, 2**32 - 1)[:, None]
    splits = np.ascontiguousarray(np.column_stack([feature, right]), "<u4")
    as_bytes = splits.view(f"V{4 * splits.shape[1]}")[:, 0]
    _, distinct, split = np.unique(as_bytes, return_index=True, return_inverse=True)
    distinct, split = distinct[(order := np.argsort(feature[distinct]))], np.argsort(order)[split]
    features, first, count = np.unique(feature[distinct], return_index=True, return_counts=True)
    n_lanes = -(-count // 8)
    bit = np.arange(len(distinct)) + np.repeat(8 * (np.cumsum(n_lanes) - n_lanes) - first, count)
    answers = np.zeros((n_lanes.sum(), 32 * sets.shape[1] + 1), np.uint8)
    for i in range(8):
        own = bit % 8 == i
        packed = splits[distinct[own], 1:].view(np.uint8)
        answers[bit[own] // 8] |= np.unpackbits(packed, 1, answers.shape[1], "little") << i
    return np.repeat(features, n_lanes), answers, bit[split]


@inline
def _child(edges: Any, at: Any, value: float) -> Any:
    """A step of a search, as arithmetic: LLVM would turn a choice into a branch, and miss it."""
    return at + at + U(edges[at] < value)


@inline
def _children(edges: Any, at: tuple, values: Any, i: int) -> tuple:
    return (
        _child(edges, at[0], values[U(i)]),
        _child(edges, at[1], values[U(i + 1)]),
        _child(edges, at[2], values[U(i + 2)]),
        _child(edges, at[3], values[U(i + 3)]),
    )


@inline
def _rank_all(edges: Any, values: Any, ranks: Any) -> None:
    """Count the edges below each value. Eight searches go in step, so that their loads overlap."""
    size = U(len(edges))
    if size <= _FEW_EDGES:
        clear(ranks)
        for j in range(1, len(edges)):
            edge = edges[j]
            if edge < np.inf:
                for i in range(SWEEP_BLOCK):
                    ranks[U(i)] += edge < values[U(i)]
        return
    for i in range(0, SWEEP_BLOCK, 8):
        reached = U(1)
        low = high = (reached, reached, reached, reached)
        while reached < size:
            reached += reached
            low, high = _children(edges, low, values, i), _children(edges, high, values, i + 4)
        for j in range(4):
            ranks[U(i + j)], ranks[U(i + 4 + j)] = low[j] - size, high[j] - size


@inline
def _code(rank: Any, value: float, base: Any, missing: Any) -> Any:
    clipped = min(max(np.int32(rank - base), np.int32(0)), np.int32(255))
    return np.uint8(clipped) if value == value else missing


@inline
def _encode_column(plan: Plan, column: int, values: Any, ranks: Any, lanes: Any) -> None:
    own = range(plan.first_lane[column], plan.first_lane[column + 1])
    if column + 1 < len(plan.first_edge):
        _rank_all(plan.edges[plan.first_edge[column] : plan.first_edge[column + 1]], values, ranks)
        for lane in own:
            codes, base, missing = lanes[lane], plan.base[lane], plan.missing[lane]
            for i in range(SWEEP_BLOCK):
                codes[U(i)] = _code(ranks[U(i)], values[U(i)], base, missing)
        return
    other = plan.answers.shape[1] - 1
    for i in range(len(ranks)):
        ranks[U(i)] = values[U(i)] if 0 <= values[U(i)] < other else other
    for lane in own:
        codes, answers = lanes[lane], plan.answers[lane - len(plan.base)]
        for i in range(len(codes)):
            codes[U(i)] = answers[np.uint32(ranks[U(i)])]


@inline
def _encode_entry(plan: Plan, column: int, value: float, row: int, lanes: Any) -> None:
    edges = plan.edges[plan.first_edge[column] : plan.first_edge[column + 1]]
    at = U(1)
    while at < U(len(edges)):
        at = _child(edges, at, value)
    rank = np.int32(np.int64(at) - len(edges))
    for lane in range(plan.first_lane[column], plan.first_lane[column + 1]):
        lanes[U(lane), U(row)] = _code(rank, value, plan.base[U(lane)], plan.missing[U(lane)])


@inline
def _encode_sparse(
    plan: Plan, column_of: Any, matrix: Matrix, first: int, rows: int, lanes: Any
) -> None:
    """The last byte of each lane is that of a row that stores nothing, and no real row has it."""
    for lane in range(len(lanes)):
        codes, absent = lanes[lane], lanes[lane, SWEEP_BLOCK - 1]
        for i in range(SWEEP_BLOCK):
            codes[U(i)] = absent
    for i in range(rows):
        for at in range(matrix.row_start[first + i], matrix.row_start[first + i + 1]):
            column = column_of[U(min(matrix.columns[U(at)], len(column_of) - 1))]
            if column:
                _encode_entry(plan, column - 1, np.float64(matrix.values[0, U(at)]), i, lanes)


@entry
def sweep(
    plan: Plan,
    column_of: Any,
    forest: Forest,
    matrix: Matrix,
    n_trees: int,
    begin: int,
    end: int,
    lanes: Any,
    scores: Any,
) -> None:
    """Write `scores` `(outputs, rows)`, exactly as `walk` does.

    `lanes` is scratch of shape `(lanes, BLOCK)`. For a sparse matrix, which can have no categorical
    column, `column_of` is one more than each feature's column, or zero, and ends in a zero.
    """
    sparse, value = len(matrix.row_start) > 0, forest.nodes.value
    values, totals = np.zeros(SWEEP_BLOCK), np.empty((SWEEP_BLOCK, len(scores)))
    ranks, places = np.empty(SWEEP_BLOCK, np.int32), np.empty(SWEEP_BLOCK, np.uint8)
    nodes, waiting = np.empty(SWEEP_BLOCK, np.int32), np.empty(SWEEP_BLOCK, np.int32)
    for column in range(len(plan.feature) if sparse else 0):
        _encode_entry(plan, column, np.float64(matrix.absent), SWEEP_BLOCK - 1, lanes)
    for first in range(begin, end, SWEEP_BLOCK - sparse):
        rows = min(SWEEP_BLOCK - sparse, end - first)
        if sparse:
            _encode_sparse(plan, column_of, matrix, first, rows, lanes)
        for column in range(0 if sparse else len(plan.feature)):
            feature = plan.feature[column]
            for i in range(rows):
                values[U(i)] = matrix.values[U(first + i), U(feature)]
            _encode_column(plan, column, values, ranks, lanes)
        totals.fill(0)  # with `clear`, LLVM compiles a sweep that takes half as long again
        for tree in range(n_trees):
            start, stop = plan.first_test[tree], plan.first_test[tree + 1]
            run_tests(plan.tests[start:stop], lanes, places)
            exits, deep = plan.exits[start + tree :], forest.size[tree] > 2 * (stop - start) + 1
            if not deep and value.shape[1] == 1:  # most trees, so it has a loop of its own
                own, total = value[forest.root[tree] :], totals[:, forest.output[tree]]
                for i in range(rows):
                    total[U(i)] += own[exits[places[U(i)]], 0]
                continue
            for i in range(rows):
                nodes[U(i)] = exits[places[U(i)]]
            if deep:
                descend(forest, tree, matrix, first, nodes[:rows], waiting)
            add_leaves(forest, tree, nodes[:rows], totals)
        for k in range(len(scores)):
            for i in range(rows):
                scores[U(k), U(first + i)] = totals[U(i), U(k)]
