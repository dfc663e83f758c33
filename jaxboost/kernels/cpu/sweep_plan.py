"""The tops of a forest's trees, as tests on bytes: what `sweep` runs."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxboost.kernels.forest import Forest

MOST_TESTS = 255  # of one tree, as a row's place in it is a byte


class Plan(NamedTuple):
    """A *column* is a feature that some test reads, and a *lane* is a byte a row made from one.

    A numeric column gives a row the rank of its value among the column's thresholds, and each lane
    holds that rank less a base, clipped to a byte. A categorical lane has the answers to eight
    splits as bits. A row starts a tree in place 0. The tree's `j`th test moves it to place `j + 1`
    if it is in the test's place and `lane & mask > limit`; a left child keeps its parent's place.

    Attributes:
        feature: `(columns,)`. The numeric ones come first, in ascending order.
        first_edge: `(numeric columns + 1,)` positions in `edges`.
        edges: Each numeric column's thresholds as a full binary search tree, padded with infinity.
            Its root is at 1, and the children of `i` are at `2i` and `2i + 1`.
        first_lane: `(columns + 1,)`.
        base: `(numeric lanes,)`.
        missing: `(numeric lanes,)`, the byte of a missing value.
        answers: `(categorical lanes, levels + 1)`. The last is for any other value.
        first_test: `(trees + 1,)` positions in `tests`.
        tests: `(tests, 4)` uint32: the lane, then the mask, limit and place in every byte.
        exits: `(tests + trees,)` the node, counted from its root, in each place of each tree.
    """

    feature: Any
    first_edge: Any
    edges: Any
    first_lane: Any
    base: Any
    missing: Any
    answers: Any
    first_test: Any
    tests: Any
    exits: Any


def plan_sweep(forest: Forest) -> Plan:
    nodes = forest.nodes
    node, first_test, place, exits = _tops(forest)
    numeric = nodes.level_set[node] < 0
    a, b = node[numeric], node[~numeric]
    feature, first_edge, edges, rank = _rank(nodes.feature[a], nodes.threshold[a])
    column, to_right = np.searchsorted(feature, nodes.feature[a]), ~nodes.missing_left[a]
    lanes, lane = np.unique(column << 32 | rank // 255 << 1 | to_right, return_inverse=True)
    lane_feature, answers, bit = _tabulate(
        nodes.feature[b], forest.level_sets[nodes.level_set[b]], nodes.missing_left[b]
    )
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
    return Plan(
        feature, first_edge, edges, first_lane, base, missing, answers, first_test, tests, exits
    )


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
    feature: Int[np.ndarray, " tests"], threshold: Float[np.ndarray, " tests"]
) -> tuple[np.ndarray, ...]:
    """The features, their edges as in `Plan`, and each threshold's rank in its feature."""
    features, column = np.unique(feature, return_inverse=True)
    values, value = np.unique(threshold, return_inverse=True)
    pairs, pair = np.unique(column << 32 | value, return_inverse=True)
    owner = pairs >> 32
    first = np.searchsorted(owner, np.arange(len(features) + 1))
    rank, room = np.arange(len(pairs)) - first[owner], 1 << np.frexp(np.diff(first))[1].astype(int)
    first_edge = np.append(0, np.cumsum(room))
    edges = np.full(first_edge[-1], np.inf)
    height = (rank + 1) & -(rank + 1)  # 1 in the tree's lowest row, 2 in the next, then 4
    edges[first_edge[owner] + (room[owner] + rank + 1) // (2 * height)] = values[pairs & 0xFFFFFFFF]
    return features, first_edge, edges, rank[pair]


def _tabulate(
    feature: Int[np.ndarray, " tests"], sets: np.ndarray, missing_left: Bool[np.ndarray, " tests"]
) -> tuple[
    Int[np.ndarray, " lanes"], UInt8[np.ndarray, "lanes levels+1"], Int[np.ndarray, " tests"]
]:
    """Each categorical lane's feature and answers, and each test's bit among all of theirs."""
    # Row by row: the feature, then a bit for each level and one more, set if it goes right.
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
