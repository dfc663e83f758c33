"""`refit` solves the leaves again, and leaves the splits alone."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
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


NEWTON = SMALL | {"step": "newton", "reg_lambda": 3, "learning_rate": 0.5}


def naive_scores(model, x, y, weight=1.0, rate=0.5, xp=np):
    """Newton's steps for squared error, on the leaves that `model` sends the rows to."""
    weight = weight * xp.ones(len(y))
    scores = xp.average(y, weights=weight)
    for leaf in model.apply(x).T:
        member = 1.0 * (leaf == np.unique(leaf)[:, None])
        scores += rate * (member @ (weight * (y - scores)) / (member @ weight + 3)) @ member
    return scores


def test_a_model_of_no_rounds_gets_a_new_intercept():
    model = jb.fit(squared, X, Y, **SMALL | {"n_estimators": 0})
    again = jb.refit(model, squared, (X, 2 * Y + 5))
    assert (again.n_rounds, again.best_iteration) == (0, -1)
    assert_allclose(again.predict(X), np.mean(2 * Y + 5), rtol=1e-5)
    in_jit = jax.jit(lambda y: jb.refit(model, squared, (X, y)).predict(X))
    assert_allclose(in_jit(2 * Y + 5), np.mean(2 * Y + 5), rtol=1e-5)


def test_a_model_that_stopped_early_keeps_only_its_best_rounds():
    options = NEWTON | {"n_estimators": 50, "early_stopping_rounds": 3}
    model = jb.fit(squared, X, Y, evals={"valid": (X, Y / 2)}, **options)
    again = jb.refit(model, squared, (X, Y**2))
    assert again.n_rounds == again.best_iteration + 1 == model.best_iteration + 1 < model.n_rounds
    assert again.history == {}
    assert_allclose(again.predict(X), naive_scores(model, X, Y**2), atol=1e-4)


@pytest.mark.parametrize("traced", ["targets", "rows", "model", "fit"])
def test_refit_inside_jit(traced):
    x, y = X.astype(np.float32), Y**2
    model = jb.fit(squared, x, Y, **NEWTON)
    run, argument = {
        "targets": (lambda y: jb.refit(model, squared, (x, y)), y),
        "rows": (lambda x: jb.refit(model, squared, (x, y)), x),
        "model": (lambda model: jb.refit(model, squared, (x, y)), model),
        "fit": (lambda old: jb.refit(jb.fit(squared, x, old, **NEWTON), squared, (x, y)), Y),
    }[traced]
    assert_allclose(jax.jit(run)(argument).predict(x), naive_scores(model, x, y), atol=1e-4)


def test_the_gradients_of_refit_are_those_of_the_naive_version():
    model = jb.fit(squared, X, Y, **NEWTON)

    def refitted(y, weight, rate):
        return jb.refit(model, squared, jb.Data(X, y, weight=weight), learning_rate=rate).predict(X)

    def naive(y, weight, rate):
        return naive_scores(model, X, y, weight, rate, jnp)

    point = Y**2, np.linspace(0.5, 2, N), 0.4
    found, expected = (
        jax.jit(jax.grad(lambda *a, fn=fn: jnp.sin(fn(*a)).sum(), (0, 1, 2)))(*point)
        for fn in (refitted, naive)
    )
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_categories_are_matched_by_value_and_unseen_ones_are_missing(kernels):
    code = np.arange(N) % 41  # more than one word of a set holds
    town = np.array([*(f"town {i}" for i in range(40)), None])[code]
    table = pd.DataFrame({"x": X[:, 0], "town": town})
    model = jb.fit(squared, table, X[:, 0] + 3 * np.sin(code), **NEWTON)
    assert (model.forest.nodes.category_set >= 0).sum() > 10

    # Half the towns are gone, so the codes of the others differ from those in training.
    rows = code % 2 == 0
    known, y = table[rows], (Y + np.cos(code))[rows]
    given = known.fillna({"town": "a new town"})[["town", "x"]]
    again = jb.refit(model, squared, (given, y), kernels=kernels)
    assert_array_equal(again.apply(table), model.apply(table))
    assert_allclose(again.predict(known), naive_scores(model, known, y), atol=1e-4)
    in_jit = jax.jit(lambda y: jb.refit(model, squared, (given, y), kernels=kernels))
    assert_allclose(in_jit(y).predict(table), again.predict(table), atol=1e-4)


@pytest.mark.parametrize("route", ["as fitted", "saved", "pickled", "on the device"])
def test_a_traced_model_may_have_trees_of_unequal_size(route, tmp_path):
    x, y = X.astype(np.float32), Y**2
    model = jb.fit(squared, x, Y, **SMALL | {"max_depth": 6, "gamma": 5.0})
    assert model.forest.size.max() > model.forest.size.mean() + 2
    model.save(tmp_path / "model.npz")
    given = {
        "as fitted": model,
        "saved": jb.load(tmp_path / "model.npz"),
        "pickled": pickle.loads(pickle.dumps(model)),
        "on the device": jax.device_put(model),
    }[route]
    refitted = jax.jit(lambda model: jb.refit(model, squared, (x, y)))(given)
    assert_allclose(refitted.predict(x), jb.refit(model, squared, (x, y)).predict(x), atol=1e-4)
