"""`refit` solves the leaves again, and leaves the splits alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_run")]


RNG = np.random.default_rng(0)
N = 2000
X = RNG.normal(size=(N, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=N)
SMALL = {"n_estimators": 10, "max_depth": 3, "verbose": 0}


def squared(pred, y):
    return (pred - y) ** 2 / 2


def test_refitting_on_the_same_rows_changes_nothing(tmp_path):
    model = jb.fit(squared, X, Y, learning_rate=0.3, **SMALL)
    model.save(tmp_path / "model")
    again = jb.refit(jb.load(tmp_path / "model"), squared, (X, Y))
    assert_allclose(again.predict(X), model.predict(X), atol=1e-5)


def test_refit_equals_a_naive_version_and_an_empty_leaf_keeps_its_value():
    model = jb.fit(squared, X, Y, step="newton", reg_lambda=3, learning_rate=0.5, **SMALL)
    rows = X[:, 1] > 0
    x, y = X[rows], 2 * Y[rows] + X[rows, 2]
    expected, scores, empty = model.forest.nodes.value[:, 0].copy(), np.full(len(y), y.mean()), 0
    for root, leaf, seen in zip(model.forest.root, model.apply(x).T, model.apply(X).T, strict=True):
        for node in np.unique(leaf):
            expected[root + node] = (
                0.5 * (y - scores)[leaf == node].sum() / (np.sum(leaf == node) + 3)
            )
        scores += expected[root + leaf]
        empty += len(np.setdiff1d(seen, leaf))
    again = jb.refit(model, squared, (x, y))
    assert empty > 0
    assert_allclose(again.forest.nodes.value[:, 0], expected, atol=1e-5)
    assert_allclose(again.predict(x), scores, atol=1e-4)


def test_refit_to_a_new_loss_keeps_the_monotone_constraints():
    model = jb.fit(squared, X, Y, monotone_constraints={0: 1}, **SMALL | {"n_estimators": 60})
    upper = jb.refit(model, jb.losses.quantile(0.9), (X, Y))
    assert_array_equal(upper.apply(X), model.apply(X))
    assert_allclose(np.mean(upper.predict(X) >= Y), 0.9, atol=0.03)
    grid = np.repeat(X[:50], 40, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 40), 50)
    assert np.diff(upper.predict(grid).reshape(50, 40)).min() >= -1e-6
