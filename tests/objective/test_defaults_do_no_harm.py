"""Tables on which regularisation could do harm. XGBoost's defaults are the mark to meet."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import expit
from sklearn.metrics import log_loss

from tests.support.plain import fit, rms

N = 3000
XGBOOSTS_RATE = 0.3  # where 100 rounds at the default of 0.1 are too few to get as far
X, X_NEW = np.random.default_rng(0).normal(size=(2, N, 4))
NOISE = np.random.default_rng(1).normal(size=N)


def signal(rows):
    return 3 * np.sin(rows[:, 0]) + rows[:, 1]


def rival(features, y, new, objective="reg:squarederror", **rows):
    matrix = xgboost.DMatrix(features, y, **rows)
    return xgboost.train({"objective": objective}, matrix, 100).predict(xgboost.DMatrix(new))


@pytest.mark.parametrize(
    ("n_wild", "wild", "rate"),
    [(1, 99_999, 0.1), (1, -1e7, XGBOOSTS_RATE), (2, 99_999, 0.1)],
)
def test_wild_targets_spoil_only_their_neighbours(n_wild, wild, rate):
    y = signal(X) + 0.3 * NOISE
    y[:n_wild] = wild
    found = fit("squared", X, y, learning_rate=rate).predict(X_NEW), rival(X, y, X_NEW)
    ours, theirs = (np.median(np.abs(a - signal(X_NEW))) for a in found)
    assert ours < 1.05 * theirs


def test_light_rows_are_fitted_beside_heavy_ones():
    def target(rows):
        return np.where(rows[:, 2] > 0, signal(rows), 3 * np.cos(2 * rows[:, 3]) - rows[:, 1])

    y, weight = target(X) + 0.3 * NOISE, np.where(X[:, 2] > 0, 1000, 1)
    model = fit("squared", X, y, weight=weight, learning_rate=XGBOOSTS_RATE)
    found = model.predict(X_NEW), rival(X, y, X_NEW, weight=weight)
    ours, theirs = (rms((a - target(X_NEW))[X_NEW[:, 2] <= 0]) for a in found)
    assert ours < theirs


def test_one_very_heavy_row_leaves_the_others_fitted():
    y, weight = signal(X) + 0.3 * NOISE, np.where(np.arange(N) == 0, 1e8, 1)
    y[0] += 5
    found = fit("squared", X, y, weight=weight).predict(X_NEW), rival(X, y, X_NEW, weight=weight)
    ours, theirs = (rms(a - signal(X_NEW)) for a in found)
    assert ours < theirs


def test_a_rare_class_is_not_overfitted():
    rng = np.random.default_rng(2)
    features, new = rng.normal(size=(2, 200_000, 8))
    chance, truth = (expit(-9 + 1.2 * rows[:, 0] + 0.8 * rows[:, 1]) for rows in (features, new))
    y = rng.random(len(chance)) < chance
    assert 50 < y.sum() < 100
    found = fit("logistic", features, y).predict(new), rival(features, y, new, "binary:logistic")
    ours, theirs = (-np.mean(truth * np.log(p) + (1 - truth) * np.log1p(-p)) for p in found)
    assert ours < theirs < log_loss(y, np.full(len(y), y.mean())) * 1.5
    assert found[0].sum() / y.sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("level", [-3, 1])
def test_the_predicted_total_is_kept_in_every_round(loss, level):
    rng = np.random.default_rng(2)
    margin = np.log(rng.uniform(0.01, 1, N))
    y = rng.poisson(np.exp(level + margin + signal(X) / 2))
    y = y if loss == "poisson" else y > 0
    model = fit(loss, X, y, base_margin=margin)
    for n_rounds in (1, 2, 5, 10, 25, 100):
        total = model.predict(X, base_margin=margin, n_rounds=n_rounds).sum()
        assert total == pytest.approx(y.sum(), rel=0.005)


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_four_clean_rows_are_fitted(loss):
    features, y = np.arange(4.0)[:, None], np.arange(4.0) ** 2
    np.testing.assert_allclose(fit(loss, features, y).predict(features), y, atol=0.05)


@pytest.mark.parametrize("copies", [2, 4])
def test_many_small_clean_categories_are_fitted(copies):
    codes = np.repeat(np.arange(500), copies)
    table, y = pd.DataFrame({"level": codes.astype(str)}).radd("c"), NOISE[codes]
    assert rms(fit("squared", table, y).predict(table) - y) < 0.05


def test_a_penalty_leaves_the_other_regularisers_on():
    def predict(**options):
        return fit("squared", X, signal(X) + 3 * NOISE, reg_lambda=1, **options).predict(X_NEW)

    usual = rms(predict() - signal(X_NEW))
    assert usual < rms(predict(path_smooth=0) - signal(X_NEW))
    assert rms(predict(random_strength=0) - predict()) > 0.01
