"""Limits on trees, sampling, bins and learning rates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.config import read_params
from jaxboost.data.edges import find_layout
from jaxboost.tree.sampling import sample_rows
from tests.support.naive import assert_same_trees, paths, trees

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 8))
Y = np.sin(2 * X).sum(axis=1) + RNG.normal(size=500) / 3


def squared(pred, y):
    return jnp.sum((pred - y) ** 2) / 2


def fit(X=X, y=Y, loss=squared, **params):
    plain = {"step": "newton", "base_score": 0.0, "reg_lambda": 0.0, "min_child_weight": 0.0}
    return jb.fit(loss, X, y, **plain | {"n_estimators": 10, "verbose": 0} | params)


def test_max_leaves_is_reached_and_best_first_uses_it_better():
    by_depth, best = (
        fit(max_leaves=13, max_depth=0, grow_policy=policy) for policy in ("depthwise", "lossguide")
    )
    for model in (by_depth, best):
        assert {len(paths(tree)) for tree in trees(model)} == {13}
    assert {len(path) for tree in trees(by_depth) for path in paths(tree)} <= {1, 2, 3, 4, 5}
    assert next(trees(best)).gain.sum() > next(trees(by_depth)).gain.sum()


@pytest.mark.parametrize("least", [2, 7, 40])
def test_min_child_samples_counts_rows_whatever_they_weigh(least):
    weight = np.exp(2 * np.random.default_rng(1).normal(size=500)) * (np.arange(500) % 5 > 0)
    leaves = fit(weight=weight, min_child_samples=least).apply(X[weight > 0])
    assert min(np.unique(tree, return_counts=True)[1].min() for tree in leaves.T) == least


def features_by_depth(tree):
    depths = {}
    for path in paths(tree):
        for depth, feature in enumerate(path):
            depths.setdefault(depth, set()).add(feature)
    return depths.values()


def test_columns_are_drawn_for_each_tree_then_depth():
    model = fit(colsample_bytree=0.5, colsample_bylevel=0.5, n_estimators=30)
    depths = [features_by_depth(tree) for tree in trees(model)]
    assert max(len(used) for tree in depths for used in tree) == 2
    assert max(len(set().union(*tree)) for tree in depths) == 4
    assert set().union(*(used for tree in depths for used in tree)) == set(range(8))


def test_columns_are_drawn_for_each_node():
    y = X[:, 0]  # so a node takes column 0 whenever it may
    model = fit(y=y, colsample_bynode=0.25, n_estimators=400, learning_rate=0.0)
    top = np.array([tree.feature[:3] == 0 for tree in trees(model) if tree.left[:3].all()])
    assert_allclose(top.mean(axis=0), 0.25, atol=0.07)
    assert_allclose((top[:, 1] & top[:, 2]).mean(), 0.25**2, atol=0.04)


def test_rows_are_drawn_anew_for_each_tree_and_seed():
    model = fit(subsample=0.4, n_estimators=50, random_state=1)
    counts = model.forest.nodes.cover[model.forest.root]
    assert_allclose([counts.mean(), counts.std()], [200, np.sqrt(500 * 0.4 * 0.6)], atol=5)
    assert_same_trees(model, fit(subsample=0.4, n_estimators=50, random_state=1))
    assert (model.predict(X) != fit(subsample=0.4, n_estimators=50).predict(X)).all()


def test_gradient_based_draws_favour_large_gradients_without_bias():
    g, present = jnp.asarray(Y[None] ** 3, jnp.float32), np.arange(500) < 400
    params = read_params({"subsample": 0.3, "sampling_method": "gradient_based"})
    draw = jax.vmap(lambda key: sample_rows(key, params, g * present, present, None).factor)
    draws = np.asarray(jax.jit(draw)(jax.random.split(jax.random.key(0), 4000)))
    assert not draws[:, ~present].any()
    assert_allclose((draws[:, present] > 0).mean(), 0.3, atol=0.005)
    assert_allclose(draws[:, present].mean(axis=0), 1, atol=0.35)
    assert_allclose(draws[:, present].mean(), 1, atol=0.01)
    assert_array_equal(draws[:, np.abs(Y * present).argmax()], 1)


def test_gradient_based_sampling_beats_uniform_sampling_on_rare_events():
    y = 10.0 * (X[:, 0] > 2)
    errors = [
        np.mean(
            (fit(y=y, subsample=0.1, sampling_method=name, n_estimators=20).predict(X) - y) ** 2
        )
        for name in ("gradient_based", "uniform")
    ]
    assert errors[0] < errors[1] / 2


def test_max_bin_above_256_resolves_every_value():
    x = np.arange(1000.0)[:, None]
    for step in (257, 601, 998):
        y = 1.0 * (x[:, 0] > step)
        assert_allclose(
            fit(x, y, max_bin=1000, n_estimators=1, learning_rate=1).predict(x), y, atol=1e-7
        )


def edges_of(x, max_bin):
    layout = find_layout(x[:, None], np.array([-1]), max_bin, 0.0, 1)
    return layout.edges[: layout.n_values[0]], layout.start[1]


def test_rare_values_in_a_big_table_have_their_own_bins():
    x = np.zeros(1_000_000, np.float32)
    x[np.random.default_rng(0).choice(len(x), 255, replace=False)] = [*range(1, 255), np.nan]
    edges, n_bins = edges_of(x, 256)
    assert_array_equal(np.searchsorted(edges, np.arange(255)), np.arange(255))
    assert n_bins == 256


@pytest.mark.parametrize("n", [10_000, 400_000])
def test_bins_share_out_the_rows_that_a_common_value_leaves(n):
    x = np.random.default_rng(0).lognormal(size=n) * (np.arange(n) % 2)
    counts = np.bincount(np.searchsorted(edges_of(x, 64)[0], x))
    assert counts[0] == n / 2
    assert_allclose(counts[1:], np.full(63, n / 2 / 63), rtol=0.15)


def test_approx_puts_its_bins_where_the_curvature_is():
    x = np.arange(1000.0)[:, None]
    y, weight = 1.0 * (x[:, 0] > 504), np.where(np.abs(x[:, 0] - 505) < 4, 1e4, 1)
    model = fit(
        x, y, weight=weight, tree_method="approx", max_bin=16, n_estimators=1, learning_rate=1
    )
    assert_allclose(model.predict(x), y, atol=1e-7)


def test_each_output_has_its_own_rate():
    y, loss = np.column_stack([Y, 2 * Y + 1]), jb.Loss(squared, n_outputs=2)
    still = fit(y=y, loss=loss, learning_rate=[0.1, 0.0], base_score=[0.0, 3.0]).predict(X)
    assert_array_equal(still[:, 1], 3)
    assert_allclose(still[:, 0], fit().predict(X), atol=1e-5)
    whole, part = (
        fit(y=y, loss=loss, learning_rate=rate, n_estimators=1).predict(X)
        for rate in (1, [0.5, 0.2])
    )
    assert_allclose(part, whole * [0.5, 0.2], atol=1e-6)


@pytest.mark.parametrize("form", ["list", "schedule", "continued"])
def test_each_round_has_its_own_rate(form):
    """Each round takes its rate's share off a constant residual."""
    schedule, y = optax.linear_schedule(0.5, 0.05, 9), np.ones(500)
    rates = np.linspace(0.5, 0.05, 10)
    if form == "continued":
        first = fit(y=y, learning_rate=schedule, n_estimators=4)
        model = fit(y=y, learning_rate=schedule, n_estimators=6, init_model=first, base_score=None)
    else:
        model = fit(y=y, learning_rate=schedule if form == "schedule" else list(rates))
    residuals = [1 - model.predict(X[:1], n_rounds=i + 1)[0] for i in range(10)]
    assert_allclose(residuals, np.cumprod(1 - rates), atol=1e-6)
