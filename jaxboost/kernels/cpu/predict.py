"""Sending rows of raw values down finished trees."""

from typing import Any

import numpy as np

from jaxboost.data.bins import Matrix, count_rows
from jaxboost.kernels.cpu.partition import first_at_least, has_category
from jaxboost.runtime.arrays import read_only
from jaxboost.runtime.intrinsics import clear
from jaxboost.runtime.numba_jit import U, entry, inline
from jaxboost.runtime.threads import in_threads, share
from jaxboost.tree.forest import Forest, Nodes

_BLOCK = 64
_BATCH_VISITS = 1 << 19


def host_forest(forest: Forest) -> Forest:
    """The forest as `walk` takes it."""
    return Forest(Nodes._make(map(read_only, forest.nodes)), *map(read_only, forest[1:]))


def walk_on_host(
    forest: Forest,
    matrix: Matrix,
    n_trees: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    threads: int,
) -> None:
    work = lambda begin, end: walk(forest, matrix, n_trees, begin, end, scores, leaves)
    in_threads(work, count_rows(matrix), max(_BLOCK, _BATCH_VISITS // max(1, n_trees)), threads)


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
def _above(x: float, threshold: float, missing_left: bool) -> bool:
    return (x > threshold) | ((x != x) & (not missing_left))


@inline
def goes_right(forest: Forest, matrix: Matrix, node: Any, row: int, plain: bool) -> bool:
    """The test of a split. `plain` promises a dense matrix and a numeric split."""
    nodes = forest.nodes
    if plain or len(matrix.row_start) == 0:
        x = np.float64(matrix.values[U(row), U(nodes.feature[node])])
    else:
        x = _sparse_value(matrix, row, nodes.feature[node])
    if plain or nodes.category_set[node] < 0:
        return _above(x, nodes.threshold[node], nodes.missing_left[node])
    category = np.int64(x) if 0 <= x < 2**31 else -1
    listed = has_category(forest.category_sets[U(nodes.category_set[node])], category)
    return listed == nodes.missing_left[node]


@inline
def _step(
    forest: Forest, root: int, matrix: Matrix, first: int, at: Any, waiting: Any, plain: bool
) -> Any:
    """Move the waiting rows down one node. Those still above a leaf stay, and are counted."""
    left, count = forest.nodes.left, 0
    for j in range(len(waiting)):
        i = np.uint32(waiting[U(j)])
        node = U(root + at[i])
        child = left[node] + goes_right(forest, matrix, node, first + i, plain)
        at[i], waiting[U(count)] = child, i
        count += left[U(root + child)] != 0
    return count


@inline
def descend(forest: Forest, tree: int, matrix: Matrix, first: int, at: Any, waiting: Any) -> None:
    """Move the rows from `first` on, which are `at` these nodes, down to their leaves."""
    root, count = forest.root[tree], 0
    for i in range(len(at)):
        waiting[U(count)] = i
        count += forest.nodes.left[U(root + at[U(i)])] != 0
    plain = len(matrix.row_start) == 0 and forest.category_sets.size == 0
    while count and plain:  # as a constant, this drops the other cases from the loop
        count = _step(forest, root, matrix, first, at, waiting[:count], True)
    while count:
        count = _step(forest, root, matrix, first, at, waiting[:count], False)


@inline
def add_leaves(forest: Forest, tree: int, at: Any, totals: Any) -> None:
    """Add to `totals`, `(rows, outputs)`."""
    value, output = forest.nodes.value[forest.root[tree] :], forest.output[tree]
    for k in range(value.shape[1]):
        for i in range(len(at)):
            totals[U(i), U(output + k)] += value[np.uint32(at[U(i)]), U(k)]


@inline
def _walk_top(forest: Forest, tree: int, X: Any, at: Any, complete: bool) -> bool:
    """Descend to the depth that a tree of this size must have, and say if any row is not done.

    It is the plain test with less to load, and most trees end here. `complete` promises no NaN.
    """
    root, nodes = forest.root[tree], forest.nodes
    left, feature, threshold = nodes.left[root:], nodes.feature[root:], nodes.threshold[root:]
    missing_left, size = nodes.missing_left[root:], forest.size[tree]
    for i in range(len(at) if size > 1 else 0):
        x = X[U(i), U(feature[0])]
        at[U(i)] = left[0] + _above(x, threshold[0], complete or missing_left[0])
    while size > 3:
        size >>= 1
        for i in range(len(at)):
            node = np.uint32(at[U(i)])
            x = X[U(i), np.uint32(feature[node])]
            child = left[node] + _above(x, threshold[node], complete or missing_left[node])
            at[U(i)] = max(child * (left[node] != 0), node)
    inner = 0
    for i in range(len(at)):
        inner |= left[np.uint32(at[U(i)])]
    return bool(inner)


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
    plain = len(matrix.row_start) == 0 and forest.category_sets.size == 0
    block, waiting = np.empty(_BLOCK, np.int32), np.empty(_BLOCK, np.int32)
    totals = np.empty((_BLOCK, len(scores)))
    for first in range(begin, end, _BLOCK):
        at = block[: min(_BLOCK, end - first)]
        clear(totals)
        X = matrix.values[first : first + len(at)]
        complete = plain and X.shape[1] <= 4 * n_trees and not _has_nan(X)  # if looking is worth it
        for tree in range(n_trees):
            clear(at)
            if complete:  # as a constant, this drops the test for NaN from the loop
                unfinished = _walk_top(forest, tree, X, at, True)
            else:
                unfinished = not plain or _walk_top(forest, tree, X, at, False)
            if unfinished:
                descend(forest, tree, matrix, first, at, waiting)
            for i in range(len(at) if len(leaves) else 0):
                leaves[U(tree), U(first + i)] = at[U(i)]
            if len(scores):
                add_leaves(forest, tree, at, totals)
        for k in range(len(scores)):
            for i in range(len(at)):
                scores[U(k), U(first + i)] = totals[U(i), U(k)]
