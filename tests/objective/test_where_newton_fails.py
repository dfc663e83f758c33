"""Losses of one output on which a plain Newton step fails."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit

import jaxboost as jb
from tests.support.plain import (
    CONSTANT,
    X_NEW,
    N,
    X,
    absolute,
    fit,
    logistic,
    noise,
    poisson,
    rms,
    squared,
)

pytestmark = pytest.mark.usefixtures("as_users_run")


def minimiser(total, low, high):
    return minimize_scalar(total, bounds=(low, high), options={"xatol": 1e-8}).x


def test_absolute_loss_finds_conditional_medians():
    y = 100 * (X[:, 0] > 0) + np.random.default_rng(1).exponential(5, N)
    error = fit(absolute, X, y).predict(X_NEW) - (100 * (X_NEW[:, 0] > 0) + 5 * np.log(2))
    # The means are 1.5 higher.
    assert abs(np.median(error)) < 0.6
    assert np.quantile(np.abs(error), 0.9) < 3


def relative_absolute(pred, y):
    return jnp.abs(pred - y) / y


def test_relative_loss_falls_steadily_and_a_zero_is_named():
    y = 10 ** (2 + 2 * X[:, 0])
    model = fit(relative_absolute, X, y)
    losses = [np.mean(np.abs(model.predict(X, n_rounds=n) - y) / y) for n in range(0, 101, 10)]
    assert (np.diff(losses) < 0).all()
    y[17] = 0
    with pytest.raises(ValueError, match=r"row 17 \(y = 0"):
        fit(relative_absolute, X, y)


def test_relative_loss_learns_the_large_targets_too():
    y = 10 ** (2 + 2 * X[:, 0])
    assert np.mean(np.abs(fit(relative_absolute, X, y).predict(X) - y) / y) < 0.1


def test_pinball_coverage_does_not_depend_on_scale():
    def pinball(pred, y):
        return jnp.maximum(0.9 * (y - pred), 0.1 * (pred - y))

    y, y_new = np.sin(3 * X[:, 0]) + 0.3 * noise(1), np.sin(3 * X_NEW[:, 0]) + 0.3 * noise(2)
    truth = np.sin(3 * X_NEW[:, 0]) + 0.3 * 1.2816
    for scale in (0.01, 1, 10_000):
        predicted = fit(pinball, X, scale * y).predict(X_NEW) / scale
        assert np.mean(y_new < predicted) == pytest.approx(0.9, abs=0.06)
        assert rms(predicted - truth) < 0.2


def pseudo_huber(pred, y):
    return jnp.sqrt(1 + (pred - y) ** 2) - 1


def test_pseudo_huber_on_three_far_rows():
    model = fit(pseudo_huber, np.zeros((3, 1)), [200, 500, 3000])
    assert model.predict(np.zeros((1, 1)))[0] == pytest.approx(500, abs=1)


@pytest.mark.parametrize("size", [10, 100_000])
def test_pseudo_huber_near_a_million_does_not_overshoot(size):
    y = 1e6 + size * (X[:, 0] + 0.05 * noise())
    model = fit(pseudo_huber, X, y)
    assert rms(model.predict(X_NEW) - 1e6 - size * X_NEW[:, 0]) < 0.05 * size
    for n in (1, 2, 5, 20, 100):
        assert np.abs(model.predict(X, n_rounds=n) - 1e6).max() < 1.25 * size


def test_naive_log_cosh_reaches_each_group_or_names_the_overflow():
    def log_cosh(pred, y):
        return jnp.log(jnp.cosh(pred - y))

    group = np.digitize(X[:, 0], [-0.3, 0.3])
    with pytest.raises(ValueError, match=r"in row \d+ .*overflowed"):
        fit(log_cosh, X, np.array([0, 2, 200.0])[group])
    y = np.array([0, 2, 60.0])[group]
    assert np.quantile(np.abs(fit(log_cosh, X, y).predict(X) - y), 0.98) < 0.1


def test_cauchy_loss_finds_both_centres():
    y = 10 * np.sign(X[:, 0]) + 0.5 * noise()
    y[::20] = 1000 * noise(2)[::20]
    model = fit(lambda pred, y: jnp.log1p((pred - y) ** 2), X, y)
    assert np.quantile(np.abs(model.predict(X_NEW) - 10 * np.sign(X_NEW[:, 0])), 0.95) < 1


@pytest.mark.parametrize("exponent", [0, 0.01, 0.5, 2])
def test_focal_loss_stays_finite_as_it_saturates(exponent):
    power = np.array([exponent], np.float32)  # an array, so that all four share a program

    def focal(pred, y):
        p = jax.nn.sigmoid(jnp.where(y == 1, pred, -pred))
        return -((1 - p) ** power) * jnp.log(p)

    y = np.arange(N) % 2
    blobs = X + 3 * y[:, None] * [1, 0, 0]
    model = fit(focal, blobs, y, n_estimators=500)
    raw = model.predict(blobs)
    assert np.isfinite(raw).all()
    assert np.quantile(expit(raw * (2 * y - 1)), 0.01) > 0.95
    if exponent == 0:
        plain = fit(logistic, blobs, y, n_estimators=500)
        for n in (10, 500):
            ours, theirs = (expit(m.predict(blobs, n_rounds=n)) for m in (model, plain))
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_gamma_loss_over_many_rounds():
    rng, n = np.random.default_rng(1), 50_000
    features = rng.uniform(-1, 1, (2 * n, 2))
    log_mean = features.sum(axis=1)
    y = rng.exponential(np.exp(log_mean))
    model = fit(lambda pred, y: y * jnp.exp(-pred) + pred, features[:n], y[:n], n_estimators=500)

    def deviance(raw):
        ratio = y[n:] / np.exp(raw)
        return np.mean(ratio - np.log(ratio) - 1)

    assert deviance(model.predict(features[n:])) < 1.1 * deviance(log_mean[n:])


def test_training_starts_at_the_weighted_minimiser():
    rng = np.random.default_rng(1)
    weight = rng.exponential(size=N)
    cases = [
        (squared, 10_000 + noise(), lambda mean: mean),
        (logistic, rng.random(N) < 0.01, lambda mean: np.log(mean / (1 - mean))),
        (poisson, rng.poisson(300, N), np.log),
    ]
    for loss, y, to_raw in cases:
        model, best = fit(loss, X, y, weight=weight, n_estimators=1), np.average(y, weights=weight)
        assert model.base_score == pytest.approx(to_raw(best), abs=1e-4)
        assert np.median(model.predict(X)) == pytest.approx(to_raw(best), abs=0.2)
    y = 10_000 + 100 * noise()
    median = minimiser(lambda c: weight @ np.abs(y - c), 9000, 11_000)
    start = fit(absolute, X, y, weight=weight, n_estimators=1).base_score
    assert start == pytest.approx(median, abs=0.05)


@pytest.mark.parametrize("base", [squared, absolute])
def test_the_units_of_weights_and_loss_do_not_matter(base):
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.1 * noise()

    def predict(factor, weight):
        factor = np.array([factor], np.float32)
        options = {"weight": np.full(N, weight), "n_estimators": 10}
        return fit(lambda pred, y: factor * base(pred, y), X, y, **options).predict(X)

    usual = predict(1, 1)
    for factor, weight in [(1, 1 / N), (1, 1e6), (1e-6, 1), (1e6, 1)]:
        # Gradients of ±1 tie many splits, and rounding decides between them.
        assert rms(predict(factor, weight) - usual) < (1e-4 if base is squared else 0.02)


def test_weights_count_once():
    y = np.arange(N) % 2
    data = jb.Data(CONSTANT, y, weight=1 + 8 * y)
    model = fit(squared, data, None, evals={"valid": data})
    assert model.base_score == pytest.approx(0.9, abs=1e-5)
    assert model.history["valid"]["loss"][-1] == pytest.approx(0.1 * 0.81 + 0.9 * 0.01, rel=1e-4)
    from_zero = fit(squared, data, None, evals={"valid": data}, base_score=0)
    np.testing.assert_allclose(from_zero.predict(CONSTANT), 0.9, atol=1e-3)


def test_extras_follow_their_rows():
    def exposed(pred, y, exposure):
        return exposure * jnp.exp(pred) - y * pred

    rng = np.random.default_rng(1)
    features = np.vstack([X, X_NEW])
    exposure = 10 ** rng.uniform(0, 3, 2 * N)
    y = rng.poisson(exposure * np.exp(features[:, 0]))

    def take(rows):
        return jb.Data(features[rows], y[rows], extras={"exposure": exposure[rows]})

    folds = rng.permutation(2 * N).reshape(2, N)
    for train, valid in (folds, folds[::-1]):
        model = fit(exposed, take(train), None, evals={"valid": take(valid)}, subsample=0.5)
        raw = model.predict(features[valid])
        assert rms(raw - features[valid, 0]) < 0.06
        expected = np.mean(exposure[valid] * np.exp(raw) - y[valid] * raw)
        assert model.history["valid"]["loss"][-1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match=r"extras\['exposure'\] has shape \(4000,\)"):
        fit(exposed, X, y[:N], extras={"exposure": exposure})
    with pytest.raises(ValueError, match=r"evals\['valid'\].*'exposure'"):
        fit(exposed, take(folds[0]), None, evals={"valid": (X, y[:N])})


def test_a_column_of_targets_is_a_vector():
    y = X[:, 0] + noise()
    column, vector = fit(squared, X, y[:, None]), fit(squared, X, y)
    np.testing.assert_array_equal(column.predict(X_NEW), vector.predict(X_NEW), strict=True)


def test_a_small_signal_on_a_timestamp():
    y = 1.7e9 + 100 * X[:, 0]
    assert rms(fit(squared, X, y).predict(X_NEW) - 1.7e9 - 100 * X_NEW[:, 0]) < 2

    def relative(pred, y):
        return ((pred - y) / y) ** 2

    with pytest.raises(ValueError, match="x64"):
        fit(relative, X, y)
    with jax.enable_x64(True):
        assert rms(fit(relative, X, y).predict(X_NEW) - 1.7e9 - 100 * X_NEW[:, 0]) < 2


def test_rows_of_no_weight_do_not_prevent_centring():
    known = X[:, 1] > 0
    model = fit(squared, X, np.where(known, 1.7e9 + 100 * X[:, 0], 0), weight=known)
    assert rms(model.predict(X_NEW) - 1.7e9 - 100 * X_NEW[:, 0]) < 2


def test_only_a_metric_that_was_asked_for_prevents_centring():
    def percent(prediction, y):
        return jnp.mean(jnp.abs(prediction / y - 1))

    y = 1.7e9 + 100 * X[:, 0]
    model = fit(jb.Loss(squared, metric=jb.Metric(percent)), X, y, evals={"valid": (X, y)})
    assert list(model.history["valid"]) == ["loss"]
    assert model.history["valid"]["loss"][-1] == pytest.approx(rms(model.predict(X) - y) ** 2, 0.01)
    with pytest.raises(ValueError, match="x64"):
        fit(squared, X, y, evals={"valid": (X, y)}, eval_metric=percent)


def test_the_ends_of_an_interval_are_centred_together():
    def between(pred, y):
        return (pred - y[0]) ** 2 + 3 * (pred - y[1]) ** 2

    lower = 1.7e9 + 100 * X[:, 0]
    model = fit(between, X, np.column_stack([lower, lower + 40]))
    assert rms(model.predict(X) - lower - 30) < 2


def test_integer_prices_do_not_overflow():
    def expanded(pred, y):
        return (pred**2 - 2 * pred * y + y * y) / (y * y)

    prices = (200_000 + 50_000 * X[:, 0]).astype(np.int32)
    whole, real = (fit(expanded, X, y).predict(X) for y in (prices, prices.astype(float)))
    np.testing.assert_array_equal(whole, real)
    assert rms(whole - prices) < 1000


OFFSET = 0.0


@pytest.mark.parametrize("kind", [float, np.atleast_1d])
def test_a_changed_global_is_read_again(kind):
    def shifted(pred, y):
        return (pred - y - OFFSET) ** 2

    for offset in (1.0, 5.0):
        with mock.patch.dict(globals(), OFFSET=kind(offset)):
            assert rms(fit(shifted, X, X[:, 0]).predict(X) - X[:, 0] - offset) < 0.02


def test_a_censored_gamma_likelihood_has_no_hessian():
    def censored(pred, y):
        shape, (time, seen) = jnp.exp(pred), y
        survival = jnp.log(jax.scipy.special.gammaincc(shape, time))
        return -jnp.where(seen == 1, jax.scipy.stats.gamma.logpdf(time, shape), survival)

    time = np.random.default_rng(1).gamma(np.exp(1 + X[:, 0]))
    y = np.column_stack([np.minimum(time, 5), time < 5])
    model = fit(censored, X, y, n_estimators=30)
    assert rms(model.predict(X_NEW) - 1 - X_NEW[:, 0]) < 0.2
    with pytest.raises(ValueError, match="no Hessian"):
        fit(censored, X, y, step="newton")


def test_a_censoring_interval_may_be_open():
    def outside(pred, y):
        return (pred - jnp.clip(pred, y[0], y[1])) ** 2

    value, censored = 3 * X[:, 0], noise() > 0
    y = np.column_stack([value - 2 * censored, np.where(censored, np.inf, value)])
    assert rms(fit(outside, X, y).predict(X_NEW) - 3 * X_NEW[:, 0]) < 0.1


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_with_a_plain_function(label):
    raw = fit(logistic, X, np.full(N, label)).predict(X_NEW)
    assert np.isfinite(raw).all()
    np.testing.assert_allclose(expit(raw), label, atol=0.01)


def test_log_exposure_as_a_margin():
    rng = np.random.default_rng(1)
    exposure = rng.uniform(10, 100, N)
    y = rng.poisson(exposure * np.exp(X[:, 0]))
    model = fit(jb.Loss(poisson, link=jnp.exp), X, y, base_margin=np.log(exposure))
    once, twice = (model.predict(X_NEW, base_margin=np.log(m * exposure)) for m in (1, 2))
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-5)
    assert rms(np.log(once / exposure) - X_NEW[:, 0]) < 0.08
    with pytest.raises(ValueError, match="base_margin"):
        model.predict(X_NEW)
