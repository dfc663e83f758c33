"""Sending rows of raw values down finished trees."""

from typing import Any

import numpy as np

from jaxboost.data.matrix import Matrix, count_rows
from jaxboost.kernels.cpu.routing import first_at_least, has_level
from jaxboost.kernels.forest import Forest
from jaxboost.native import U, entry, in_threads, inline, read_only, share

_BLOCK = 64
_BATCH_VISITS = 1 << 19


def host_forest(forest: Forest) -> Forest:
    """The forest as `walk` takes it."""
    return Forest(type(forest.nodes)(*map(read_only, forest.nodes)), *map(read_only, forest[1:]))


def walk_on_host(
    forest: Forest,
    matrix: Matrix,
    n_trees: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    threads: int,
) -> None:
    in_threads(
        lambda begin, end: walk(forest, matrix, n_trees, begin, end, scores, leaves),
        count_rows(matrix),
        max(_BLOCK, _BATCH_VISITS // max(1, n_trees)),
        threads,
    )


@entry
def walk_task(
    thread: int, threads: int, forest: Forest, matrix: Matrix, scores: Any, leaves: Any
) -> None:
    begin, end = share(scores.shape[1], thread, threads)
    walk(forest, matrix, len(forest.root), begin, end, scores, leaves)


@inline
def _sparse_value(matrix: Matrix, row: int, feature: int) -> float:
    first = matrix.row_start[row]
    columns = matrix.columns[first : matrix.row_start[row + 1]]
    at = first_at_least(columns, feature)
    stored = at < len(columns) and columns[at] == feature
    return np.float64(matrix.values[0, first + at] if stored else matrix.absent)


@inline
def goes_right(forest: Forest, matrix: Matrix, node: Any, row: int, plain: bool) -> bool:
    """The test of a split. `plain` promises a dense matrix and a numeric split."""
    nodes = forest.nodes
    if plain or len(matrix.row_start) == 0:
        x = np.float64(matrix.values[U(row), U(nodes.feature[node])])
    else:
        x = _sparse_value(matrix, row, nodes.feature[node])
    if plain or nodes.level_set[node] < 0:
        return (x > nodes.threshold[node]) | ((x != x) & (not nodes.missing_left[node]))
    level = np.int64(x) if 0 <= x < 2**31 else -1
    return has_level(forest.level_sets[U(nodes.level_set[node])], level) == nodes.missing_left[node]


@inline
def _step(forest: Forest, matrix: Matrix, root: int, first: int, at: Any, plain: bool) -> bool:
    """Move a block of rows down one level, and say whether any is still above a leaf."""
    nodes, moving = forest.nodes, False
    for i in range(len(at)):
        node = U(root + at[U(i)])
        left, right = nodes.left[node], goes_right(forest, matrix, node, first + i, plain)
        at[U(i)] = left + right if left else at[U(i)]
        moving |= nodes.left[U(root + at[U(i)])] != 0
    return moving


@inline
def _first_levels(forest: Forest, tree: int, X: Any, at: Any) -> bool:
    """`_step` through the levels that a tree of this size must have, for rows with no NaN.

    It is the same test with less to load, and most trees end here.
    """
    root, nodes = forest.root[tree], forest.nodes
    left, feature, threshold = nodes.left[root:], nodes.feature[root:], nodes.threshold[root:]
    size = forest.size[tree]
    for i in range(len(at) if size > 1 else 0):
        at[U(i)] = left[0] + (X[U(i), U(feature[0])] > threshold[0])
    while size > 3:
        size >>= 1
        for i in range(len(at)):
            node = np.uint32(at[U(i)])
            child = left[node] + (X[U(i), np.uint32(feature[node])] > threshold[node])
            at[U(i)] = max(child * (left[node] != 0), node)
    inner = 0
    for i in range(len(at)):
        inner |= left[np.uint32(at[U(i)])]
    return inner != 0


@inline
def _has_nan(X: Any) -> bool:
    found = False
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            found |= X[U(i), U(j)] != X[U(i), U(j)]
    return found


@entry
def walk(
    forest: Forest, matrix: Matrix, n_trees: int, begin: int, end: int, scores: Any, leaves: Any
) -> None:
    """Write `scores` `(outputs, rows)` and `leaves` `(trees, rows)`. Either may be empty."""
    plain = len(matrix.row_start) == 0 and forest.level_sets.size == 0
    value, width = forest.nodes.value, forest.nodes.value.shape[1]
    block, totals = np.empty(_BLOCK, np.int32), np.empty((_BLOCK, len(scores)))
    for first in range(begin, end, _BLOCK):
        at = block[: min(_BLOCK, end - first)]
        totals[: len(at)] = 0.0
        X = matrix.values[first : first + len(at)]
        complete = plain and X.shape[1] <= 4 * n_trees and not _has_nan(X)  # if looking is worth it
        for tree in range(n_trees):
            root, output = forest.root[tree], forest.output[tree]
            at[:] = 0
            moving = not complete or _first_levels(forest, tree, X, at)
            while moving and plain:  # as a constant, this drops the other cases from the loop
                moving = _step(forest, matrix, root, first, at, True)
            while moving:
                moving = _step(forest, matrix, root, first, at, False)
            for i in range(len(at) if len(leaves) else 0):
                leaves[U(tree), U(first + i)] = at[U(i)]
            for k in range(width if len(scores) else 0):
                for i in range(len(at)):
                    totals[U(i), U(output + k)] += value[U(root + at[U(i)]), U(k)]
        for k in range(len(scores)):
            for i in range(len(at)):
                scores[U(k), U(first + i)] = totals[U(i), U(k)]
