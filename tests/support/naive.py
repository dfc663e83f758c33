"""An exact-greedy tree in float64 NumPy, and a plain way to read a model's trees."""

import numpy as np


def naive_tree(
    X,
    g,
    h,
    *,
    max_depth,
    reg_lambda,
    min_child_weight,
    reg_alpha=0.0,
    gamma=0.0,
    min_child_samples=1,
    criterion=None,
):
    """Each row's Newton step. `g` and `h` are `(rows, outputs)`.

    `criterion(g, h, reg_lambda)` scores a node from its sums, in place of the usual formula.
    """

    def pull(rows):
        total = g[rows].sum(axis=0)
        return -np.sign(total) * np.maximum(np.abs(total) - reg_alpha, 0)

    def step(rows):
        return pull(rows) / (h[rows].sum(axis=0) + reg_lambda)

    def score(rows):
        if criterion:
            return criterion(g[rows].sum(axis=0), h[rows].sum(axis=0), reg_lambda).sum()
        return pull(rows) @ step(rows)

    def allowed(rows):
        return len(rows) >= min_child_samples and h[rows].sum() >= min_child_weight

    def partitions(rows):
        for x in X[rows].T:
            missing = np.isnan(x)
            for value in np.unique(x[~missing]):
                yield rows[x <= value], rows[~(x <= value)]
                if missing.any():
                    yield rows[~(x > value)], rows[x > value]

    def grow(rows, depth):
        pairs = [p for p in partitions(rows) if all(map(allowed, p))] if depth < max_depth else []
        best = max(pairs, key=lambda pair: sum(map(score, pair)), default=None)
        if best is None or sum(map(score, best)) - score(rows) <= gamma:
            steps[rows] = step(rows)
        else:
            for side in best:
                grow(side, depth + 1)

    steps = np.empty(g.shape)
    grow(np.arange(len(X)), 0)
    return steps


def trees(model):
    """Each tree as its nodes, with float64 thresholds."""
    forest = model.forest
    for root, size in zip(forest.root, forest.size, strict=True):
        yield type(forest.nodes)(*(np.asarray(a)[root : root + size] for a in forest.nodes))


def paths(tree, node=0):
    """The features on the way to each leaf."""
    if not tree.left[node]:
        return [()]
    below = paths(tree, tree.left[node]) + paths(tree, tree.left[node] + 1)
    return [(int(tree.feature[node]), *path) for path in below]


def assert_same_trees(model, other):
    """Equal to the last bit."""
    for tree, twin in zip(trees(model), trees(other), strict=True):
        for name in tree._fields:
            np.testing.assert_array_equal(getattr(tree, name), getattr(twin, name), err_msg=name)
