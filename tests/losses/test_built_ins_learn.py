"""Every built-in loss, trained on data that suit it."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax

import jaxboost as jb
from jaxboost.losses import BUILT_IN
from tests.support.plain import X_NEW, N, X, fit, rms

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_run")]


GROUP = np.arange(N) // 16

# Each maker takes a feature, and gives targets and the ideal prediction for them.


def amounts(x, rng):
    return rng.normal(2 * x, 0.5), 2 * x


def deciles(x, rng):
    return rng.normal(2 * x, 0.5), stats.norm.ppf([0.1, 0.5, 0.9], 2 * x[:, None], 0.5)


def labels(x, rng):
    return rng.random(x.shape) < expit(5 * x), expit(5 * x)


def several_labels(x, rng):
    return labels(np.column_stack([x, -x]), rng)


def classes(x, rng):
    p = softmax(np.outer(x, [-5, 0, 5]), axis=1)
    return rng.multinomial(1, p).argmax(axis=1), p


def counts(x, rng):
    return rng.poisson(np.exp(2 + x)), np.exp(2 + x)


def sizes(x, rng):
    return rng.gamma(10, np.exp(x) / 10), np.exp(x)


def dispersed_counts(x, rng):
    mean = np.exp(3 + x)
    return rng.negative_binomial(10, 10 / (10 + mean)), np.column_stack([mean, 0.1 + 0 * x])


def spreads(x, rng):
    return rng.normal(2 * x, np.exp(x / 2 - 1)), np.column_stack([2 * x, np.exp(x / 2 - 1)])


def heavy_tails(x, rng):
    return 2 * x + 0.5 * rng.standard_t(3, N), np.column_stack([2 * x, 0.5 + 0 * x, 3 + 0 * x])


def pairs(x, rng):
    mean, errors = np.outer(x, [2, -2]), rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], N)
    return mean + errors / 2, np.hstack([mean, np.tile([0.5, 0.5, 0.6], (N, 1))])


def events(x, rng):
    time = rng.exponential(np.exp(-2 * x))
    return np.column_stack([np.minimum(time, 3), time < 3]), np.exp(2 * x)


def intervals(x, rng):
    time = np.exp(rng.normal(2 * x, 0.5))
    return np.column_stack([np.minimum(time, 10), np.where(time < 10, time, np.inf)]), np.exp(2 * x)


def relevance(x, rng):
    return np.digitize(rng.normal(x, 0.2), [-0.5, 0, 0.5]), x


MAKERS = {
    **dict.fromkeys(["squared", "absolute", "huber", "pseudo_huber", "log_cosh"], amounts),
    **dict.fromkeys(["quantile", "expectile"], amounts),
    **dict.fromkeys(["logistic", "exponential", "focal"], labels),
    **dict.fromkeys(["softmax", "ordinal"], classes),
    **dict.fromkeys(["poisson", "tweedie"], counts),
    **dict.fromkeys(["pairwise", "lambdarank", "listwise"], relevance),
    "multi_quantile": deciles,
    "multilabel": several_labels,
    "gamma": sizes,
    "negative_binomial": dispersed_counts,
    "normal": spreads,
    "student_t": heavy_tails,
    "multivariate_normal": pairs,
    "cox": events,
    "aft": intervals,
}
ORDER_ONLY = {"focal", "cox", "pairwise", "lambdarank", "listwise"}


@cache
def train(loss, make):
    rng = np.random.default_rng(1)
    (y, _), (y_new, ideal) = make(X[:, 0], rng), make(X_NEW[:, 0], rng)
    group = GROUP if make is relevance else None
    evals = {"valid": jb.Data(X_NEW, y_new, group=group)}
    model = fit(loss, X, y, group=group, evals=evals, max_depth=2, early_stopping_rounds=10)
    return model, y_new, ideal


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_learns(name):
    model, _, ideal = train(name, MAKERS[name])
    history, predicted = model.history["valid"], model.predict(X_NEW)
    assert all(np.isfinite(values).all() for values in history.values())
    assert history["loss"][model.best_iteration] < history["loss"][0]
    assert predicted.shape == ideal.shape
    if name in ORDER_ONLY:
        assert stats.spearmanr(predicted, ideal).statistic > 0.9
    else:
        for column, truth in zip(np.atleast_2d(predicted.T), np.atleast_2d(ideal.T), strict=True):
            assert np.median(np.abs(column - truth)) < 0.25 * rms(truth)


@pytest.mark.parametrize(
    "name", ["normal", "student_t", "negative_binomial", "multivariate_normal"]
)
def test_quantiles_and_samples_of_a_model_cover_new_targets(name):
    model, y, _ = train(name, MAKERS[name])
    loss, predicted = BUILT_IN[name], model.predict(X_NEW)[:500]
    low, high = np.moveaxis(loss.quantile(predicted, [0.1, 0.9]), 1, 0)
    for values in (y[:500], loss.sample(predicted, 1)[:, 0]):
        assert np.mean((low <= values) & (values <= high)) == pytest.approx(0.8, abs=0.08)


def test_a_numpyro_distribution():
    distributions = pytest.importorskip("numpyro.distributions")
    loss = jb.likelihood(
        lambda p: distributions.Laplace(p[0], p[1]),
        n_outputs=2,
        link=lambda pred: jnp.stack([pred[0], jnp.exp(pred[1])]),
    )

    def laplace(x, rng):
        return rng.laplace(2 * x, np.exp(x - 1)), np.column_stack([2 * x, np.exp(x - 1)])

    model, y, ideal = train(loss, laplace)
    predicted = model.predict(X_NEW)
    assert rms(predicted - ideal) < 0.15
    assert np.mean(y < loss.quantile(predicted, 0.9)) == pytest.approx(0.9, abs=0.03)
