"""A fit with rows of weight zero is the fit without those rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxboost as jb
from jaxboost import xgb

RNG = np.random.default_rng(0)
N = 1000
KEPT = RNG.random(N) < 0.6
WEIGHT = KEPT * RNG.uniform(0.5, 2, N)
X = RNG.normal(size=(N, 3)).astype(np.float32)
X[np.abs(X[:, 2]) < 0.5, 2] = 0
Y = np.sin(2 * X[:, 0]) + X[:, 1] + X[:, 2] + 0.3 * RNG.normal(size=N)
# The other rows lie elsewhere, and only they have gaps and zeros in the first two columns.
X[~KEPT, :2] = RNG.choice([np.nan, 0, 0.3, 0.7, 0.7, 40], ((~KEPT).sum(), 2))
X[~KEPT] *= RNG.random(((~KEPT).sum(), 3))
Y[~KEPT] = 1e6
SMALL = {"n_estimators": 5, "max_depth": 3, "learning_rate": 0.5, "max_bin": 16, "verbose": 0}


def fit(X, y=None, **params):
    return jb.fit("squared", X, y, **SMALL | params)


def assert_same_predictions(model, other, rows=X):
    assert_allclose(model.predict(rows), other.predict(rows), atol=1e-4)


def test_a_short_stretch_of_a_time_series_gets_all_the_bins():
    time = np.arange(20_000.0)[:, None]
    y, recent = np.sin(time[:, 0] / 5), time[:, 0] >= 19_800
    model = jb.fit("squared", time, y, weight=recent, verbose=0)
    assert np.sqrt(np.mean((model.predict(time) - y)[recent] ** 2)) < 0.1


@pytest.mark.parametrize(
    ("form", "params"),
    [
        (np.asarray, {}),
        (np.asarray, {"max_bin": 256}),
        (np.asarray, {"tree_method": "exact"}),
        (np.asarray, {"kernels": "xla"}),
        (np.asarray, {"subsample": 0.5}),
        (jnp.asarray, {}),
        (sparse.csr_array, {}),
        (sparse.csr_array, {"missing": 0}),
    ],
)
def test_the_model_is_that_of_the_other_rows(form, params):
    dropped = fit(form(X[KEPT]), Y[KEPT], weight=WEIGHT[KEPT], **params)
    assert_same_predictions(fit(form(X), Y, weight=WEIGHT, **params), dropped)


def test_they_do_not_shape_the_fine_bins_of_approx():
    full, params = np.nan_to_num(X), {"tree_method": "approx"}
    dropped = fit(full[KEPT], Y[KEPT], weight=WEIGHT[KEPT], **params)
    assert_same_predictions(fit(full, Y, weight=WEIGHT, **params), dropped)


def test_groups_of_weight_zero_do_not_move_the_draws():
    group = 2 * (np.arange(N) // 20) + KEPT
    dropped = fit(X[KEPT], Y[KEPT], weight=WEIGHT[KEPT], group=group[KEPT], subsample=0.5)
    assert_same_predictions(fit(X, Y, weight=WEIGHT, group=group, subsample=0.5), dropped)


@pytest.mark.parametrize("params", [{}, {"reg_lambda": 0, "min_child_weight": 0}])
def test_a_category_that_only_they_have_is_unseen(params):
    rng = np.random.default_rng(1)
    town = np.where(KEPT, rng.choice(list("bdfh"), N), rng.choice([*"abcdefg", None], N))
    table, y = pd.DataFrame({"town": town, "x": X[:, 0]}), Y + 3 * (town == "d") - (town == "h")
    dropped = fit(table[KEPT], y[KEPT], weight=WEIGHT[KEPT], **params)
    assert_same_predictions(fit(table, y, weight=WEIGHT, **params), dropped, table)


def test_traced_features_are_binned_by_known_weights():
    found = jax.jit(lambda X: fit(X, Y, weight=WEIGHT).predict(X))(X)
    assert_allclose(found, fit(X[KEPT], Y[KEPT], weight=WEIGHT[KEPT]).predict(X), atol=1e-4)


@pytest.mark.parametrize(
    ("form", "params"),
    [(np.asarray, {}), (np.asarray, {"tree_method": "exact"}), (sparse.csr_array, {"missing": 0})],
)
def test_their_training_scores_are_still_the_predictions(form, params):
    training, rounds = jb.init("squared", form(X), Y, weight=WEIGHT, **SMALL | params), []
    for _ in range(3):
        training, result = jb.step(training)
        rounds.append(result)
    assert_allclose(training.scores, training.model(rounds).predict_raw(form(X)), atol=1e-4)


def test_kept_bins_follow_the_rows_that_count():
    data = jb.Data(X, Y)
    for weight in (None, WEIGHT, WEIGHT * (X[:, 0] > 0), None):
        assert_same_predictions(fit(data.replace(weight=weight)), fit(X, Y, weight=weight))
    assert len(data.bins) == 1


def test_cross_validation_leaves_them_out():
    def predictions(rows):
        first = np.arange(N)[rows] < N // 2
        folds = [(first, ~first), (~first, first)]
        return jb.cv(
            "squared", X[rows], Y[rows], weight=WEIGHT[rows], cv=folds, **SMALL
        ).predictions

    assert_allclose(predictions(slice(None))[KEPT], predictions(KEPT), atol=1e-4)


def test_influence_leaves_them_out():
    def influence(rows):
        train = jb.Data(X[rows], Y[rows], weight=WEIGHT[rows])
        return jb.influence("squared", train, (X[KEPT], -Y[KEPT]), **SMALL)

    assert_allclose(influence(slice(None))[KEPT], influence(KEPT), atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_adapter_cuts_where_xgboost_does(form):
    xgboost = pytest.importorskip("xgboost")
    # The rows that count have few values, and the others lie between them.
    features = form(
        np.where(KEPT[:, None], np.round(2 * X) / 2 + 10, 8 + np.arange(N)[:, None] / 250)
    )
    params, y = {"max_depth": 3, "base_score": 0}, np.where(KEPT, Y, 0)
    ours, theirs = xgb.DMatrix(features, y), xgboost.DMatrix(features, y, weight=WEIGHT)
    xgb.train(params, ours, 1)  # its bins must not outlive the change of weights
    ours.set_weight(WEIGHT)
    found, expected = xgb.train(params, ours, 3), xgboost.train(params, theirs, 3)
    assert_allclose(found.predict(ours), expected.predict(theirs), atol=1e-4)
