"""Trees against a naive one, and the Numba kernels' against those of the accelerator kernels.

The Numba kernels run on the CPU, and the others on the default backend.
"""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.bins import as_matrix, to_device
from jaxboost.data.features import read_features
from jaxboost.kernels import _BY_NAME, choose_kernels, make_bins
from jaxboost.kernels.cpu import workspace
from jaxboost.kernels.xla import histograms
from tests.support.cuda_host import CUDA, ON_GPU
from tests.support.naive import assert_same_trees, naive_tree, paths, trees
from tests.support.tables import (
    categorical,
    full_columns,
    mostly_constant,
    mostly_zero,
    numeric,
    squared,
)

RULES = {"max_depth": 4, "reg_lambda": 1.0, "min_child_weight": 1.0}
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.9, "colsample_bynode": 0.7}


def on_device_for(kernels):
    return (
        jax.default_device(jax.devices("cpu")[0])
        if ON_GPU and kernels == "numba"
        else nullcontext()
    )


def fit(X, y, **params):
    loss = jb.Loss(squared, n_outputs=y.shape[1] if y.ndim == 2 else None)
    fixed = {"step": "newton", "hessian": "diagonal", "base_score": 0.0, "verbose": 0}
    with on_device_for(params.get("kernels")):
        return jb.fit(
            loss, X, y, **{"n_estimators": 1, "learning_rate": 1.0} | fixed | RULES | params
        )


def naive_steps(X, y, weight, **rules):
    g = -weight[:, None] * y.reshape(len(y), -1)
    return naive_tree(X, g, weight[:, None] + 0 * g, **RULES | rules).reshape(y.shape)


@pytest.mark.parametrize("kernels", ["xla", "numba"])
@pytest.mark.parametrize(
    ("k", "rules"),
    [
        (0, {}),
        (0, {"reg_alpha": 3.0}),
        (0, {"gamma": 8.0}),
        (0, {"reg_lambda": 0.0, "min_child_weight": 20.0}),
        (3, {"min_child_samples": 12}),
    ],
)
def test_a_tree_is_the_exact_greedy_one(kernels, k, rules):
    X, y, weight = numeric(k=k)
    model = fit(X, y, weight=weight, kernels=kernels, **rules)
    assert_allclose(model.predict(X), naive_steps(X, y, weight, **rules), atol=1e-5)


@pytest.mark.parametrize("kernels", ["xla", "numba"])
def test_an_outlier_does_not_round_the_other_rows_away(kernels):
    X, y, weight = numeric()
    y[X[:, 0].argmax()] = 1e9
    model = fit(X, y, weight=weight, kernels=kernels, min_child_weight=0.0)
    expected = naive_steps(X, y, weight, min_child_weight=0.0)
    assert len(np.unique(expected)) > 5
    assert_allclose(model.predict(X), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kernels", ["xla", "numba"])
@pytest.mark.parametrize("spread", ["even", "one heavy row"])
def test_weights_over_twelve_orders(kernels, spread):
    X, y, weight = numeric()
    if spread == "even":
        weight = 10 ** np.random.default_rng(0).uniform(-6, 6, len(y))
    else:
        row, weight = X[:, 0].argmax(), weight * 1e-6
        y[row], weight[row] = 0, 1e6
        y += 5 * (y != 0)
    rules = {"reg_lambda": 0.0, "min_child_weight": 0.0, "gamma": 1e-9 * np.median(weight)}
    if spread == "even":  # among light rows, splits tie to more digits than a float32 has
        rules["min_child_weight"] = 1e6
    model = fit(X, y, weight=weight, kernels=kernels, **rules)
    leaf = model.apply(X)[:, 0]
    means = np.bincount(leaf, weight * y)[leaf] / np.bincount(leaf, weight)[leaf]
    assert len(np.unique(leaf)) > 5
    assert_allclose(model.predict(X), means, atol=1e-5)
    errors = [weight @ (y - steps) ** 2 for steps in (means, naive_steps(X, y, weight, **rules))]
    assert_allclose(*errors, rtol=1e-4)


@pytest.mark.parametrize("k", [0, 2, 3, 9])
def test_every_width_of_vector_sums_its_rows(k):
    """A split's gain is worked out from histograms, and here again from the rows."""
    X, y, weight = full_columns(k=k)
    options = {"step": "auto", "path_smooth": 0, "n_estimators": 1}
    nodes = fit(X, y, weight=weight, kernels="numba", **options).forest.nodes
    g = weight[:, None] * y.reshape(len(y), -1)

    def score(rows):
        return np.sum(g[rows].sum(axis=0) ** 2) / (weight[rows].sum() + 1)

    members = {0: np.ones(len(y), bool)}
    for node in np.flatnonzero(nodes.left):
        rows, left = members[node], nodes.left[node]
        right = X[:, nodes.feature[node]] > np.asarray(nodes.threshold)[node]
        members[left], members[left + 1] = rows & ~right, rows & right
        gain = score(rows & ~right) + score(rows & right) - score(rows)
        assert nodes.gain[node] == pytest.approx(gain, rel=2e-3)
    assert members[2].sum() < 128  # so few that they are listed, and deducted from the root's
    assert len(members) > 12


def test_a_table_kept_only_by_row_gives_the_same_trees(monkeypatch):
    X, y, weight = full_columns()
    options = {"step": "auto", "path_smooth": 0, "n_estimators": 3, "kernels": "numba"}

    def train():
        with on_device_for("numba"):
            bins = make_bins(*read_features(X), 256, choose_kernels("numba", 2, "cpu"), 2)
        return bins, fit(X, y, weight=weight, **options)

    both, expected = train()
    monkeypatch.setattr("jaxboost.kernels.cpu.bins._LARGE_COPY", 0)
    lean, model = train()
    assert lean.cells.by_feature.size == 0
    assert_array_equal(lean.by_feature, both.cells.by_feature)
    assert_same_trees(model, expected)


@pytest.mark.parametrize(("k", "params"), [(0, SAMPLING), (3, {"min_child_samples": 5})])
def test_skipping_each_features_usual_bin_gives_the_same_trees(monkeypatch, k, params):
    X, y, weight = mostly_constant(k=k)

    def train():
        with on_device_for("numba"):
            bins = make_bins(*read_features(X), 256, choose_kernels("numba", 2, "cpu"), 2)
        options = params | {"n_estimators": 3, "max_depth": 8, "kernels": "numba"}
        return bins.index.unusual, fit(X, y, weight=weight, **options)

    unusual, model = train()
    assert unusual.cells.row_start[-1] < X.size / 10
    monkeypatch.setattr("jaxboost.kernels.cpu.bins._ROW_COST", X.shape[1])
    unusual, expected = train()
    assert unusual is None
    assert_same_trees(model, expected)


@pytest.mark.parametrize("max_bin", [16, 256, None])
@pytest.mark.parametrize("table", [numeric, categorical, mostly_zero])
def test_both_kernels_bin_alike(table, max_bin):
    X, schema = read_features(table()[0])
    with on_device_for("numba"):
        fast = make_bins(X, schema, max_bin, choose_kernels("numba", 2, "cpu"), 2).cells
    portable = make_bins(X, schema, max_bin, choose_kernels("xla"), 2).cells
    n, stored = X.shape[0], getattr(X, "nnz", 0)
    assert_array_equal(fast.by_feature[:, :n], portable.by_feature[:, :n])
    assert_array_equal(fast.entries[:stored], portable.entries[:stored])


def assert_kernels_agree(X, y, weight, other="xla", **params):
    """Splits that tie may differ, so this compares what they do to the training rows."""
    fast, portable = (
        fit(X, y, weight=weight, n_estimators=3, learning_rate=0.5, kernels=name, **params)
        for name in ("numba", other)
    )
    assert_array_equal(fast.forest.size, portable.forest.size)
    assert_allclose(fast.predict(X), portable.predict(X), atol=1e-4)

    matrix = as_matrix(read_features(X, fast.spec.schema)[0], fast.spec.schema)
    for name in ("numba", "xla"):
        with on_device_for(name):
            predict = jax.jit(choose_kernels(name, 2, "cpu").predict, static_argnums=2)
            scores = predict(jax.device_put(fast.forest), to_device(matrix, len(y)), y[0].size)
        assert_allclose(scores.T.reshape(y.shape), fast.predict(X), atol=1e-5)
    return fast, portable


CASES = {
    "joined columns": (numeric(2000), {}),
    "sampled and counted": (numeric(2000), SAMPLING | {"min_child_samples": 40}),
    "monotone with missing": (numeric(2000), {"monotone_constraints": {1: 1, 5: -1}}),
    "categorical": (categorical(), {"min_child_weight": 30.0}),
    "categorical vectors": (categorical(k=5), {"min_child_weight": 150.0}),
    "sparse": (mostly_zero(), {"max_depth": 7}),
    "mostly constant": (mostly_constant(), {"max_depth": 7, "min_child_weight": 10.0}),
    "sparse approx, zero missing": (
        mostly_zero(),
        {"tree_method": "approx", "max_bin": 16, "missing": 0.0},
    ),
    "lossguide": (numeric(2000), {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0}),
    "exact": (numeric(2000), {"tree_method": "exact", "gamma": 15.0}),
    "approx": (numeric(2000), {"tree_method": "approx", "max_bin": 32}),
}


# These share all but two passes with "xla", and `test_passes` finds those exact.
ON_ANY_MACHINE = {
    "xla-matmul": ["categorical vectors"],
    "cuda": ["sampled and counted", "lossguide"],
}
PAIRS = [
    (case, other)
    for case in CASES
    for other in ("xla", *ON_ANY_MACHINE)
    if ON_GPU or case in ON_ANY_MACHINE.get(other, CASES)
]


@pytest.mark.parametrize(("case", "other"), PAIRS)
def test_both_kernels_grow_and_predict_alike(case, other, monkeypatch):
    monkeypatch.setitem(_BY_NAME, "cuda", CUDA)
    rows, params = CASES[case]
    fast, portable = assert_kernels_agree(*rows, other, **params)
    assert fast.forest.size.min() > 7
    assert_allclose(fast.forest.nodes.gain, portable.forest.nodes.gain, rtol=1e-3, atol=1e-2)
    assert_array_equal(fast.forest.nodes.left, portable.forest.nodes.left)


def test_deep_trees_agree_even_when_the_pool_runs_out(monkeypatch):
    X, y, weight = numeric(3000)
    params = {"max_bin": 16, "min_child_weight": 4.0}
    monkeypatch.setattr(
        histograms, "_POOL_BYTES", 0
    )  # it then holds one window, and a depth has more
    fast, _ = assert_kernels_agree(X, y, weight, max_depth=20, **params)
    depths = [len(path) for path in paths(next(trees(fast)))]
    assert np.bincount(depths).max() > 64
    assert max(depths) < 20

    monkeypatch.setattr(workspace, "_POOL_BYTES", 20_000)  # about four histograms
    # Another depth limit, which no tree reaches, compiles the loop anew.
    params["kernels"] = "numba"
    starved = fit(X, y, weight=weight, n_estimators=3, learning_rate=0.5, max_depth=21, **params)
    assert_same_trees(fast, starved)


@pytest.mark.parametrize("kernels", ["xla", "numba"])
@pytest.mark.parametrize("outlier", [0.0, 1e9])
def test_a_large_table_loses_nothing_to_narrow_sums(kernels, outlier):
    X, y, weight = numeric(40_000)
    X = X.round()
    X[0, 0], y[0] = 10, outlier
    model = fit(X, y, weight=weight, kernels=kernels, min_child_weight=0.0)
    expected = naive_steps(X, y, weight, min_child_weight=0.0)
    assert_allclose(model.predict(X), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("table", "params"),
    [
        (lambda: numeric(40_000), {"max_depth": 9, "subsample": 0.8}),
        (lambda: mostly_zero(21_000), {"max_depth": 9}),
        (lambda: categorical(21_000, 3), {"min_child_samples": 5}),
    ],
    ids=["dense", "sparse", "categorical vectors"],
)
def test_threads_do_not_change_the_model(table, params):
    (X, y, weight), params = table(), params | {"kernels": "numba"}
    one, *others = (fit(X, y, weight=weight, n_estimators=3, n_jobs=n, **params) for n in (1, 2, 5))
    for other in others:
        assert_same_trees(one, other)
        assert_array_equal(one.predict(X), other.predict(X))
