"""Losses and targets on which a fit could stall, and return a constant or little better."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xgboost
from jax.experimental.ode import odeint
from sklearn.metrics import f1_score

import jaxboost as jb
from tests.support.plain import fit, rms

N = 3000
X, X_NEW = np.random.default_rng(0).normal(size=(2, N, 4))
NOISE, NEW_NOISE = np.random.default_rng(1).normal(size=(2, N))


def share_removed(model, y_new):
    """Of the best constant's absolute error."""
    return 1 - np.abs(model.predict(X_NEW) - y_new).sum() / np.abs(y_new - np.median(y_new)).sum()


@pytest.mark.parametrize("loss", ["absolute", "quantile", lambda pred, y: jnp.abs(pred - y)])
def test_a_start_on_the_kink_of_most_rows_finds_the_step(loss):
    y, y_new = (5 + 10 * (rows[:, 0] > 0.5) for rows in (X, X_NEW))
    assert share_removed(fit(loss, X, y), y_new) > 0.98


def test_ratings_that_are_mostly_five():
    y, y_new = (
        np.clip(np.round(5.5 + 2 * rows[:, 0] + rows[:, 1] + 0.4 * noise), 1, 5)
        for rows, noise in [(X, NOISE), (X_NEW, NEW_NOISE)]
    )
    assert np.mean(y == 5) == pytest.approx(2 / 3, abs=0.03)
    rival = xgboost.XGBRegressor(objective="reg:absoluteerror").fit(X, y)
    assert share_removed(fit("absolute", X, y), y_new) > share_removed(rival, y_new) > 0.7


@pytest.mark.xfail(strict=True, reason="Early stopping keeps one round, which costs about 0.5%.")
def test_a_low_quantile_of_counts_that_are_mostly_zero_is_no_worse_than_the_constant():
    rng, loss = np.random.default_rng(2), jb.losses.quantile(0.1)
    y, y_new = (rng.poisson(0.3 * np.exp(rows[:, 0] / 2)) for rows in (X, X_NEW))
    model = fit(loss, X, y, evals={"valid": (X_NEW, y_new)}, early_stopping_rounds=10)
    assert loss(model.predict(X_NEW), y_new) <= 1.0001 * loss(np.zeros(N), y_new)


def labels(cut):
    return (1 * (X[:, 0] + 0.1 * NOISE > cut), 1 * (X_NEW[:, 0] + 0.1 * NEW_NOISE > cut))


@pytest.mark.parametrize("cut", [0.52, 1.55], ids=["30%", "6%"])
def test_a_hinge_on_unbalanced_classes_nears_the_bayes_error(cut):
    y, y_new = labels(cut)
    raw = fit(lambda pred, y: jnp.maximum(0, 1 - (2 * y - 1) * pred), X, y).predict(X_NEW)
    assert np.mean((raw > 0) != y_new) < 1.3 * np.mean((X_NEW[:, 0] > cut) != y_new)


def soft_f1(pred, y):
    p = jax.nn.sigmoid(pred)
    return 1 - 2 * jnp.sum(p * y) / jnp.sum(p + y)


BOUNDED = {
    "sigmoid": lambda pred, y: jax.nn.sigmoid(-(2 * y - 1) * pred),
    "ramp": lambda pred, y: jnp.clip(1 - (2 * y - 1) * pred, 0, 2),
    "soft F1": jb.Loss(soft_f1, scope="all"),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_bounded_loss_does_not_start_at_infinity(name):
    y, y_new = labels(0.67)
    guess = fit(BOUNDED[name], X, y).predict(X_NEW) > 0
    assert f1_score(y_new, guess) > 0.98 * f1_score(y_new, X_NEW[:, 0] > 0.67)


def test_a_policy_does_not_start_saturated():
    reward, new = (np.tanh(rows) + 0.3 * np.eye(4)[0] for rows in (X, X_NEW))
    loss = jb.Loss(lambda pred, y: -jax.nn.softmax(pred) @ y, 4)
    action = fit(loss, X, reward).predict(X_NEW).argmax(axis=1)
    assert new[np.arange(N), action].mean() > 0.98 * new.max(axis=1).mean()


def test_five_marked_rows_far_away_are_reached():
    marked = np.arange(N) < 5
    features, y = np.column_stack([X[:, :3], marked]), X[:, 0] + 0.3 * NOISE + 100 * marked
    error = np.abs(fit("absolute", features, y).predict(features) - y)[marked]
    assert np.median(error) < 1 and error.max() < 10


def squared_log(pred, y):
    return (jnp.log1p(pred) - jnp.log1p(y)) ** 2


def amounts(rows, noise):
    return np.minimum(np.floor(np.exp(4 + 3 * rows[:, 0] + 0.5 * noise)), 1e6)


@pytest.mark.parametrize("options", [{}, {"subsample": 0.8}])
def test_a_squared_log_error_trains_inside_its_domain(options):
    y, y_new = amounts(X, NOISE), amounts(X_NEW, NEW_NOISE)
    found = fit(squared_log, X, y, **options)
    assert found.predict(X).min() > -1
    on_logs = fit("squared", X, np.log1p(y), **options).predict(X_NEW)
    error = rms(np.log1p(found.predict(X_NEW).clip(0)) - np.log1p(y_new))
    assert error < 1.2 * rms(on_logs - np.log1p(y_new))


@pytest.mark.xfail(strict=True, reason="In many fits, a few new rows of 3,000 fall below -1.")
def test_a_squared_log_error_keeps_new_rows_inside_its_domain():
    for seed in range(12):
        rows, new, noise = np.random.default_rng(seed).normal(size=(3, N, 4))
        model = fit(squared_log, rows, amounts(rows, noise[:, 0]), subsample=0.8)
        assert model.predict(new).min() > -1


def test_a_well_is_found_across_flat_ground():
    y, y_new = (500 * (rows[:, 0] > 0.5) + rows[:, 1] for rows in (X, X_NEW))
    model = fit(lambda pred, y: jnp.minimum((pred - y) ** 2, 9), X, y)
    assert np.mean(np.abs(model.predict(X_NEW) - y_new) < 1) > 0.95


def test_a_loss_with_only_a_reverse_rule_trains():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (square(x), x), lambda x, change: (2 * x * change,))
    model = fit(lambda pred, y: square(pred - y), X, np.tanh(X[:, 0]) + 0.1 * NOISE)
    assert rms(model.predict(X_NEW) - np.tanh(X_NEW[:, 0])) < 0.05


def test_a_loss_that_solves_a_differential_equation_trains():
    def decay(pred, y):
        path = odeint(lambda x, t, rate: -rate * x, 1.0, jnp.array([0.0, 1.0]), pred, rtol=1e-4)
        return (path[-1] - y) ** 2

    rate, new = (1 + np.tanh(rows[:500, 0]) / 2 for rows in (X, X_NEW))
    model = fit(decay, X[:500], np.exp(-rate), n_estimators=50)
    assert rms(model.predict(X_NEW[:500]) - new) < 0.03


@pytest.mark.parametrize("with_mean", [False, True])
def test_an_output_at_its_kink_does_not_hold_back_the_others(with_mean):
    def loss(pred, y):
        last = (pred[2] - y) ** 2 / 100 if with_mean else abs(pred[2] - y)
        return jb.losses.quantile(0.1)(pred[0], y) + jb.losses.quantile(0.9)(pred[1], y) + last

    y = 5 + 40.0 * (X[:200, 0] > 0.3)
    found = fit(jb.Loss(loss, 3), X[:200], y).predict(X[:200])
    assert np.abs(found - y[:, None]).mean(axis=0).max() < 0.2
