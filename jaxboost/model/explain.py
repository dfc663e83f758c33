"""Explaining trees: importances, a table of nodes, and exact path-dependent SHAP values.

For a leaf and a feature on its path, let `z` be the share of cover that follows the feature's
splits, and `o` be 1 if the row does and 0 if not. Shapley's weights are Beta integrals, so the leaf
gives feature `i`

    value * (o_i - z_i) * ∫ prod(f_j(t) for j != i) dt,   with f(t) = z (1 - t) + o t on [0, 1].

The integrand is a polynomial, which Gauss-Legendre quadrature sums exactly with half as many points
as the path has features. At each point, one pass down the tree multiplies up the `f`, and the pass
back adds up the leaves below each branch and credits its feature with `(o - z) / f` of them, less
what that feature's previous branch will get. A tree costs nodes × depth, and no step depends on the
row except by choosing one of three numbers, so a block of rows goes through in vector instructions.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxboost.data.bins import Matrix, count_rows
from jaxboost.kernels.cpu.predict import goes_right, host_forest
from jaxboost.model.spec import Spec
from jaxboost.runtime.numba_jit import U, entry, inline, kernel
from jaxboost.runtime.threads import in_threads
from jaxboost.tree.forest import Forest, along_paths, categories_in, depths, parents

KINDS = ("weight", "gain", "cover", "total_gain", "total_cover")

_BLOCK = 128
_SCRATCH_CELLS = 1 << 22  # for each thread; very deep trees get smaller blocks


def importances(forest: Forest, n_features: int, kind: str) -> Float[np.ndarray, " features"]:
    """`forest` is compact. A feature with no split gets zero."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
    nodes = forest.nodes
    inner = nodes.left != 0
    count = np.bincount(nodes.feature[inner], minlength=n_features).astype(np.float64)
    if kind == "weight":
        return count
    amount = nodes.gain if kind.endswith("gain") else nodes.cover
    total = np.bincount(nodes.feature[inner], amount[inner], n_features).astype(np.float64)
    return total if kind.startswith("total") else total / np.maximum(count, 1)


def trees_table(forest: Forest, spec: Spec, names: list[str]) -> dict[str, Any]:
    """`forest` is compact. Columns of numbers are arrays, and the others are lists."""
    nodes, tree = forest.nodes, np.repeat(np.arange(len(forest.root)), forest.size)
    inner, width = nodes.left != 0, nodes.value.shape[1]
    categories: list[list[str] | None] = [None] * len(tree)
    for node in np.flatnonzero(nodes.category_set >= 0):
        codes = categories_in(forest.category_sets[nodes.category_set[node]])
        known = spec.schema.categories and spec.schema.categories[nodes.feature[node]]
        categories[node] = [str(known[code] if known else code) for code in codes]
    value = np.where(inner[:, None], np.nan, nodes.value.astype(np.float64))
    return {
        "tree": tree,
        "round": tree // spec.trees_per_round,
        "output": forest.output[tree],
        "node": np.arange(len(tree)) - forest.root[tree],
        "depth": depths(forest),
        "feature": [names[j] if j >= 0 else None for j in np.where(inner, nodes.feature, -1)],
        "threshold": np.where(
            inner & (nodes.category_set < 0), np.asarray(nodes.threshold), np.nan
        ),
        "levels": categories,
        "left": np.where(inner, nodes.left, -1),
        "right": np.where(inner, nodes.left + 1, -1),
        "missing": np.where(inner, nodes.left + ~nodes.missing_left, -1),
        "gain": np.where(inner, nodes.gain.astype(np.float64), np.nan),
        "cover": nodes.cover.astype(np.float64),
        **{"value" if width == 1 else f"value_{k}": value[:, k].copy() for k in range(width)},
    }


class _Quadrature(NamedTuple):
    """Tree `i` uses the `count[i]` points and weights from `start[i]` on."""

    points: Float[np.ndarray, " points"]
    weights: Float[np.ndarray, " points"]
    start: Int[np.ndarray, " trees"]
    count: Int[np.ndarray, " trees"]


class _Path(NamedTuple):
    """The state of each node from the root, at depth 0, down to the one being visited."""

    node: Int[np.ndarray, " depths"]  # its position in the forest
    visited: Int[np.ndarray, " depths"]  # how many of its children have been entered
    # The depth of the previous branch on the same feature as the one into this node; or 0, where
    # `z` and `o` are 1.
    earlier: Int[np.ndarray, " depths"]
    latest: Int[np.ndarray, " features"]  # the depth of the last branch on each feature, or 0
    z: Float[np.ndarray, " depths"]  # for the feature of the branch into the node
    o: Float[np.ndarray, "depths rows"]
    right: Float[np.ndarray, "depths rows"]  # 1 where the node's own split sends the row right
    product: Float[np.ndarray, "depths points rows"]  # of `f` over the features so far
    below: Float[np.ndarray, "depths width points rows"]  # the sum of value × product so far


def shap_values(
    forest: Forest, matrix: Matrix, n_outputs: int, n_features: int, threads: int
) -> Float[np.ndarray, "rows outputs features+1"]:
    """`forest` is compact. The last column has the trees' mean over their cover."""
    values = np.zeros((count_rows(matrix), n_outputs, n_features + 1))
    if not len(forest.root) or not len(values):
        return values
    share, depth, width = _cover_shares(forest), depths(forest), forest.nodes.value.shape[1]
    values[:, :, -1] = _mean(forest, share, n_outputs)
    rule = _quadrature(np.minimum(np.maximum.reduceat(depth, forest.root), n_features))
    n_depths, points, trees = depth.max() + 1, rule.count.max(), host_forest(forest)
    row_cells = n_depths * points * (width + 1) + n_outputs * n_features

    def explain(first: int, stop: int) -> None:
        rows = stop - first
        path = _Path(
            *np.zeros((3, n_depths), np.int64),
            latest=np.zeros(n_features, np.int64),
            z=np.ones(n_depths),
            o=np.ones((n_depths, rows)),
            right=np.empty((n_depths, rows)),
            product=np.ones((n_depths, points, rows)),
            below=np.empty((n_depths, width, points, rows)),
        )
        credit = np.zeros((n_outputs, n_features, rows))
        _explain_block(trees, share, rule, matrix, first, path, credit)
        values[first:stop, :, :-1] = credit.transpose(2, 0, 1)

    in_threads(explain, len(values), int(np.clip(_SCRATCH_CELLS // row_cells, 1, _BLOCK)), threads)
    return values


def _cover_shares(forest: Forest) -> Float[np.ndarray, " nodes"]:
    """Each node's share of the cover of it and its sibling: a half if they have none."""
    cover, parent = np.maximum(forest.nodes.cover.astype(np.float64), 0), parents(forest)
    both = np.bincount(parent + 1, cover)[parent + 1]
    share = np.divide(cover, both, out=np.full(len(cover), 0.5), where=both > 0)
    return np.where(parent < 0, 1.0, share)


def _mean(forest: Forest, share: Float[np.ndarray, " nodes"], k: int) -> Float[np.ndarray, " k"]:
    weighted = along_paths(forest, np.multiply, share)[:, None] * forest.nodes.value
    outputs = forest.output[:, None] + np.arange(weighted.shape[1])
    return np.bincount(outputs.ravel(), np.add.reduceat(weighted, forest.root).ravel(), k)


def _quadrature(most_features: np.ndarray) -> _Quadrature:
    counts, which = np.unique(np.maximum(1, (most_features + 1) // 2), return_inverse=True)
    rules = map(np.polynomial.legendre.leggauss, counts)
    points, weights = map(np.concatenate, zip(*rules, strict=True))
    start = counts.cumsum() - counts
    return _Quadrature((points + 1) / 2, weights / 2, start[which], counts[which])


@entry
def _explain_block(
    forest: Forest,
    share: Any,
    rule: _Quadrature,
    matrix: Matrix,
    first: int,
    path: _Path,
    credit: Any,
) -> None:
    """Add to `credit`, `(outputs, features, rows)`, for the rows from `first` on."""
    for tree in range(len(forest.root)):
        used = slice(rule.start[tree], rule.start[tree] + rule.count[tree])
        points, weights, own = rule.points[used], rule.weights[used], credit[forest.output[tree] :]
        _explain_tree(forest, forest.root[tree], share, points, weights, matrix, first, path, own)


@kernel
def _explain_tree(
    forest: Forest,
    root: int,
    share: Any,
    points: Any,
    weights: Any,
    matrix: Matrix,
    first: int,
    path: _Path,
    credit: Any,
) -> None:
    nodes, depth = forest.nodes, 0
    path.node[0], path.visited[0] = root, 0
    while True:
        node, side = path.node[depth], path.visited[depth]
        if nodes.left[node] and side < 2:
            if side == 0:
                _test_rows(forest, matrix, node, first, path.right[depth])
            child, feature = root + nodes.left[node] + side, nodes.feature[node]
            path.visited[depth] += 1
            depth += 1
            path.node[depth], path.visited[depth] = child, 0
            path.earlier[depth], path.latest[feature] = path.latest[feature], depth
            _descend(path, depth, side, share[child], points)
        elif depth:
            feature = nodes.feature[path.node[depth - 1]]
            for k in range(nodes.value.shape[1]):
                # A leaf's sum is its own product, times its value.
                sums = path.below[depth, k] if nodes.left[node] else path.product[depth]
                scale = 1.0 if nodes.left[node] else np.float64(nodes.value[node, k])
                _ascend(path, depth, k, sums, scale, points, weights, credit[k, feature])
            path.latest[feature] = path.earlier[depth]
            depth -= 1
        else:
            return


@inline
def _test_rows(forest: Forest, matrix: Matrix, node: int, first: int, right: Any) -> None:
    if len(matrix.row_start) == 0 and forest.nodes.category_set[node] < 0:
        for i in range(len(right)):
            right[U(i)] = goes_right(forest, matrix, U(node), first + i, True)
    else:
        for i in range(len(right)):
            right[U(i)] = goes_right(forest, matrix, U(node), first + i, False)


@inline
def _descend(path: _Path, depth: int, side: int, share: float, points: Any) -> None:
    """Swap the feature's earlier `f` in the product for its new one."""
    o, old_o, right = path.o[depth], path.o[path.earlier[depth]], path.right[depth - 1]
    old_z = path.z[path.earlier[depth]]
    z = path.z[depth] = old_z * share
    for i in range(len(o)):
        o[U(i)] = old_o[U(i)] * (right[U(i)] == side)
    for q in range(len(points)):
        t, above, product = points[q], path.product[depth - 1, q], path.product[depth, q]
        old_f = old_z * (1 - t) + t
        follows, leaves = (z * (1 - t) + t) / old_f, z * (1 - t) / old_f
        for i in range(len(o)):
            factor = leaves if old_o[U(i)] else share
            product[U(i)] = above[U(i)] * (follows if o[U(i)] else factor)


@inline
def _ascend(
    path: _Path, depth: int, k: int, sums: Any, scale: float, points: Any, weights: Any, credit: Any
) -> None:
    """Credit the branch into a finished node, and pass its `scale * sums` up to its parent."""
    o, old_o = path.o[depth], path.o[path.earlier[depth]]
    z, old_z, second = path.z[depth], path.z[path.earlier[depth]], path.visited[depth - 1] == 2
    for q in range(len(points)):
        t, weight, own, above = points[q], scale * weights[q], sums[q], path.below[depth - 1, k, q]
        old = (1 - old_z) / (old_z * (1 - t) + t)
        follows, leaves = weight * ((1 - z) / (z * (1 - t) + t) - old), weight * (1 / (t - 1) - old)
        for i in range(len(o)):
            credit[U(i)] += own[U(i)] * old_o[U(i)] * (follows if o[U(i)] else leaves)
        for i in range(len(o)):
            above[U(i)] = scale * own[U(i)] + (above[U(i)] if second else 0.0)
