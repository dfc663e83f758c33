"""Trees against a naive one, and the Numba kernels' against those of the accelerator kernels.

The Numba kernels run on the CPU, and the others on the default backend.
"""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data.bins import as_matrix, to_device
from jaxboost.data.features import read_features
from jaxboost.kernels import _BY_NAME, choose_kernels, make_bins
from jaxboost.kernels.cpu import bins as columns
from jaxboost.kernels.cpu import workspace
from jaxboost.kernels.xla import histograms as pool
from jaxboost.runtime import wide
from jaxboost.runtime.sorting import sort_by
from tests.cuda_host import CUDA, ON_GPU
from tests.naive import assert_same_trees, naive_tree, paths, trees

RULES = {"max_depth": 4, "reg_lambda": 1.0, "min_child_weight": 1.0}
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.9, "colsample_bynode": 0.7}


def squared(pred, y):
    return jnp.sum((pred - y) ** 2) / 2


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


def numeric(n=250, k=0, seed=0):
    """Continuous and low-cardinality columns, some of each with missing values."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(n, 3)), rng.integers([2, 2, 3, 5], size=(n, 4))])
    X[:, [1, 5]] = np.where(rng.random((n, 2)) < 0.2, np.nan, X[:, [1, 5]])
    shape = (k,) if k else ()
    y = np.sin(np.nan_to_num(X, nan=2.0)) @ rng.normal(size=(7, *shape))
    return X, y + rng.normal(size=y.shape), rng.uniform(0.5, 2, n)


def categorical(n=3000, k=0):
    """A column of 300 categories, from common to rare, and a small one with missing values."""
    X, y, weight = numeric(n, k)
    rng = np.random.default_rng(1)
    many = np.concatenate([np.arange(300), (300 * rng.random(n - 300) ** 4).astype(int)])
    few = rng.integers(-1, 4, n)
    table = pd.DataFrame(X[:, :2]).assign(
        many=pd.Categorical(many * 7 % 300), few=pd.Categorical.from_codes(few, list("abcd"))
    )
    effects = rng.normal(size=(300, *y.shape[1:]))
    return table, y + 2 * effects[many] + effects[few], weight


def mostly_zero(n=1000):
    _, noise, weight = numeric(n)
    rng = np.random.default_rng(2)
    X = rng.normal(size=(n, 30)) * (rng.random((n, 30)) < 0.1)
    y = X @ rng.normal(size=30) + noise / 3
    X[rng.random(X.shape) < 0.01] = np.nan
    return sparse.csr_array(X), y, weight


def mostly_constant(n=3000, k=0):
    """A dense table whose usual value is zero, a middle one, missing, or a category."""
    rng = np.random.default_rng(4)
    rare = rng.normal(size=(n, 60)) * (rng.random((n, 60)) < 0.06)
    y = rare @ rng.normal(size=(60, *[k][:k])) + rng.normal(size=(n, *[k][:k])) / 3
    table = pd.DataFrame(np.where(rare == 0, np.tile([0, 0.3, np.nan], 20), rare))
    table["category"] = pd.Categorical((2 * rare[:, 0]).round().astype(int).astype(str))
    return table.drop(columns=0), y, rng.uniform(0.5, 2, n)


def full_columns(n=9000, k=0):
    """More than a cache line of columns that fill their bins, of which a few have rare values."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(n, 70))
    y = np.sin(X[:, ::6]) @ rng.normal(size=(12, *[k][:k])) + 90 * (X[:, [69] * k or 69] > 2.4)
    return X, y, rng.uniform(0.5, 2, n)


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
    monkeypatch.setattr(columns, "_LARGE_COPY", 0)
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
    monkeypatch.setattr(columns, "_ROW_COST", X.shape[1])
    unusual, expected = train()
    assert unusual is None
    assert_same_trees(model, expected)


@pytest.mark.parametrize("n", [0, 1, 16, 63, 65, 128, 1000])
def test_categories_sort_stably(n):
    rng = np.random.default_rng(n)
    keys = rng.choice([-1e300, -0.0, 0.0, 1e-300, np.inf, *rng.normal(size=n // 2)], n)
    items = np.sort(rng.permutation(2**16)[:n]).astype(np.int32)
    expected = items[np.argsort(keys, kind="stable")]
    sort_from_python(items, keys, *np.zeros((2, n + 16), np.int64))
    assert_array_equal(items, expected)


@numba.njit
def sort_from_python(items, keys, room, more_room):
    sort_by(items, keys, room, more_room)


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


# These share all but two passes with "xla", and `test_kernel_passes` finds those exact.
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
    monkeypatch.setattr(pool, "_POOL_BYTES", 0)  # it then holds one window, and a category has more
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


def doubles():
    rng = np.random.default_rng(0)
    sizes = [0, 1e-300, 1e-40, 1, 1 + 2**-52, 2**24, 2**24 + 1, 1.7e9, 3.4e38, 1e300, np.inf]
    sizes = np.concatenate([sizes, 10 ** rng.uniform(-50, 50, 50), rng.random(50)])
    return np.concatenate([sizes, -sizes])


def test_keys_sort_as_float64_does():
    x = doubles()
    rows, across = wide.to_key(wide.Wide.of(x[:, None])), wide.to_key(wide.Wide.of(x[None]))
    assert_array_equal(wide.less(rows, across), x[:, None] < x)
    assert_array_equal(np.asarray(wide.from_key(across))[0], x)
    x = np.append(x, [np.nan, -np.nan])
    assert_array_equal(wide.is_nan(wide.Wide.of(x)), np.isnan(x))


def test_float32_converts_as_in_numpy():
    x = doubles()
    x = x[(x == 0) | np.isinf(x) | ((np.abs(x) > 1e-37) & (np.abs(x) < 1e38))]
    nearest = x.astype(np.float32)
    special = np.append(nearest, np.float32(np.nan))
    assert_array_equal(np.asarray(wide.widen(jnp.asarray(special))), special)
    towards_zero = np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, 0), nearest)
    assert_array_equal(wide.truncate(wide.Wide.of(x)), towards_zero)


def test_a_midpoint_separates_any_two_numbers():
    x = np.unique(doubles())
    lower, upper = (x[index] for index in np.triu_indices(len(x), 1))
    middle = np.asarray(jax.jit(wide.below_midpoint)(wide.Wide.of(lower), wide.Wide.of(upper)))
    assert np.all((lower <= middle) & (middle < upper))
    whole = np.isin(lower, (-1, 0)) & np.isin(upper, (0, 1))
    gap = (lower[whole] + upper[whole]) / 2 - middle[whole]
    assert np.all((gap > 0) & (gap < 1e-12))
