"""Built-in losses keep their digits on very large and very small targets, or refuse them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxboost import losses
from jaxboost.xgb.metrics import read_metrics
from jaxboost.xgb.objectives import read_objective
from tests.support.plain import X, fit, noise, rms

COUNTS = np.float32([1, 3, 30, 1e3, 1e5, 1e7])


def derivatives(loss, pred, y):
    def of_row(pred, y):
        return loss.fn(pred, y), jax.grad(loss.fn)(pred, y), jax.hessian(loss.fn)(pred, y)

    return jax.jit(jax.vmap(of_row))(pred, y)


def tweedie(mean, y, p):
    value = mean ** (2 - p) / (2 - p) - y * mean ** (1 - p) / (1 - p)
    value += y ** (2 - p) / ((1 - p) * (2 - p))
    return value, (mean - y) * mean ** (1 - p), ((2 - p) * mean + (p - 1) * y) * mean ** (1 - p)


DEVIANCES = {
    "poisson": (losses.poisson, lambda mean, y: (special.kl_div(y, mean), mean - y, mean)),
    "gamma": (losses.gamma, lambda m, y: (y / m - np.log(y / m) - 1, 1 - y / m, y / m)),
    "tweedie": (losses.tweedie(1.1), lambda mean, y: tweedie(mean, y, 1.1)),
}


@pytest.mark.parametrize("name", DEVIANCES)
@pytest.mark.parametrize("deviations", [-1.5, 1, 3])
def test_deviances_of_large_counts_match_float64(name, deviations):
    """The mean is off by Poisson noise. A float32 score's last digit is 0.3% of that at 1e7."""
    loss, reference = DEVIANCES[name]
    pred = np.float32(np.log(COUNTS) + deviations / np.sqrt(COUNTS))
    expected = reference(np.exp(pred, dtype=float), COUNTS.astype(float))
    assert_allclose(derivatives(loss, pred, COUNTS), expected, rtol=0.02)


def test_xgboosts_poisson_metric_of_large_counts_matches_scipy():
    (metric,) = read_metrics({"eval_metric": ["poisson-nloglik"]}, read_objective({}))
    y = np.append(COUNTS, np.float32(0))
    mean = y + np.sqrt(y + 1)
    found = jax.vmap(metric.fn)(mean[:, None], y[:, None], np.ones((len(y), 1), np.float32))
    assert_allclose(found, -stats.poisson.logpmf(y.astype(float), mean.astype(float)), rtol=1e-3)


@pytest.mark.parametrize("dispersion", [1e-4, 0.05, 3])
def test_negative_binomial_of_large_counts_matches_scipy(dispersion):
    def reference(pred):
        mean, size = np.exp(pred[:, 0]), 1 / (1e-6 + np.exp(pred[:, 1]))
        return -stats.nbinom.logpmf(y.astype(float), size, size / (size + mean))

    y = np.append(COUNTS, np.float32(0))
    log_mean = np.log(y + 0.5) + 2 * np.sqrt(dispersion)
    pred = np.float32(np.column_stack([log_mean, np.full(len(y), np.log(dispersion))]))
    value, gradient, hessian = derivatives(losses.negative_binomial, pred, y)
    assert_allclose(value, reference(pred.astype(float)), rtol=1e-4)
    for j, step in enumerate(0.02 * np.eye(2)):
        low, middle, high = (reference(pred + i * step) for i in (-1, 0, 1))
        slope = (reference(pred + step / 10) - reference(pred - step / 10)) / 0.004
        assert_allclose(gradient[:, j], slope, rtol=2e-3, atol=1e-4)
        assert_allclose(hessian[:, j, j], (high - 2 * middle + low) / 4e-4, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("level", [1e7, 1e10])
def test_negative_binomial_finds_the_dispersion_of_large_counts(level):
    rng, mean = np.random.default_rng(1), level * np.exp(X[:, 0])
    prediction = fit("negative_binomial", X, rng.poisson(rng.gamma(20, mean / 20))).predict(X)
    assert np.median(prediction[:, 0] / mean) == pytest.approx(1, rel=0.03)
    assert np.median(prediction[:, 1]) == pytest.approx(0.05, rel=0.3)


@pytest.mark.parametrize("name", ["normal", "student_t", "multivariate_normal"])
def test_a_location_and_scale_are_right_or_refused(name):
    several = name == "multivariate_normal"
    y = X[:, :2] + 0.3 * noise(columns=2) if several else X[:, 0] + 0.3 * noise()
    for unit in (1e-14, 1e15):
        prediction = fit(name, X, unit * y).predict(X).astype(float) / unit
        assert rms(prediction[:, 0] - X[:, 0]) < 0.12
        assert np.median(prediction[:, 1 + several]) == pytest.approx(0.3, rel=0.25)
    for unit in (1e-30, 1e-20, 1e-17, 1e20):
        with pytest.raises(ValueError, match=r"y varies by about.*Rescale y"):
            fit(name, X, unit * y)
