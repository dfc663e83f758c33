"""The shortcuts that only large tables take, and the cheap forms of the Hessian's diagonal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.objective.bind import bind
from jaxboost.objective.derivatives import differentiate, separable_parts
from jaxboost.objective.objective import Objective
from tests.support.plain import N, X, absolute, cross_entropy, fit, noise, poisson, rms

pytestmark = pytest.mark.slow


K = 12
MIXING = np.random.default_rng(0).normal(size=(K, K))
LARGE, LARGE_NEW = np.random.default_rng(0).uniform(-1, 1, (2, 40_000, 3))


@pytest.mark.parametrize(
    ("loss", "n_hubs"),
    [
        (cross_entropy, 1),
        (lambda pred, y: jax.nn.logsumexp(pred) - pred[y], 1),
        (lambda pred, y: jnp.sum(jax.nn.softplus(pred * y)), 0),
        (lambda pred, y: jnp.sum((jax.nn.softmax(pred) - jax.nn.one_hot(y, K)) ** 2), ...),
        (lambda pred, y: jnp.sum(jnp.exp(pred - pred[0] * y / K)), ...),
        (lambda pred, y: jnp.sum(jnp.cosh(pred[::-1] - pred)) * y, None),
        (lambda pred, y: jnp.sum(jnp.tanh(MIXING @ pred)) * y, None),
    ],
)
def test_the_diagonal_is_that_of_the_whole_hessian(loss, n_hubs):
    rng = np.random.default_rng(0)
    y, weight, scores = rng.integers(K, size=20), rng.random(20), rng.normal(size=(K, 20))
    objective = bind(jb.Loss(loss, K), jb.Data(X[:20], y, weight=weight), K, 20)
    parts = separable_parts(objective, K)
    assert n_hubs is ... or (parts and len(parts.hubs)) == n_hubs
    hessians = jax.jit(jax.vmap(jax.hessian(loss)))(scores.T, y)
    found = jax.jit(differentiate, static_argnums=2)(objective, scores.astype("f4"), not parts)[1]
    assert_allclose(found, weight * np.einsum("nkk->kn", hessians), rtol=1e-3, atol=1e-4)


def test_a_changed_derivative_rule_is_used():
    def loss_that_pulls(slope):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda tangent, *_: slope * tangent)
        return lambda pred, y: (scaled(pred) - y) ** 2

    options = {"step": "newton", "n_estimators": 1, "base_score": 0.0, "reg_lambda": 0}
    y = X[:, 0] + noise() / 10
    whole, half = (fit(loss_that_pulls(s), X, y, **options).predict(X) for s in (1.0, 2.0))
    assert_allclose(half, whole / 2, rtol=1e-4)


def test_a_changed_rule_of_a_root_is_used():
    def gradient(slope):
        def loss(pred, y):
            root = jax.lax.custom_root(
                lambda x: x - pred, 0.0, lambda f, x: x - f(x), lambda _, b: slope * b
            )
            return (root - y) ** 2

        objective = bind(jb.Loss(loss), jb.Data(X[:20], np.ones(20)), None, 20)
        return jax.jit(Objective.evaluate)(objective, jnp.zeros((1, 20)))[1]

    assert_allclose(gradient(1.0), -2)
    assert_allclose(gradient(3.0), -6)


def test_tallied_labels_give_the_weighted_intercept():
    rng = np.random.default_rng(0)
    y, weight = rng.poisson(3, N), rng.random(N)
    model = fit(poisson, X, y, weight=weight, n_estimators=0)
    assert np.exp(model.base_score) == pytest.approx(np.average(y, weights=weight), rel=1e-5)


def wave(rows):
    return np.sin(3 * rows[:, 0]) + rows[:, 1]


def test_a_loose_line_search_finds_the_medians():
    y = 10 * wave(LARGE) + np.random.default_rng(1).exponential(size=len(LARGE))
    error = fit(absolute, LARGE, y).predict(LARGE_NEW) - 10 * wave(LARGE_NEW) - np.log(2)
    assert rms(error) < 0.25


def test_one_trial_keeps_rare_large_counts_in_bounds():
    def log_mean(rows):
        return wave(rows) - 3 + 7 * (rows[:, 2] > 0.99)

    y = np.random.default_rng(1).poisson(np.exp(log_mean(LARGE)))
    error = fit(poisson, LARGE, y).predict(LARGE_NEW) - log_mean(LARGE_NEW)
    assert rms(error) < 0.5
    assert np.median(np.abs(error[LARGE_NEW[:, 2] > 0.995])) < 0.25


def test_refined_diagonal_steps_come_near_the_true_probabilities():
    def logits(rows):
        return 3 * np.column_stack([rows, wave(rows)])

    gumbel = np.random.default_rng(1).gumbel(size=(2, len(LARGE), 4))
    y, y_new = np.argmax(gumbel + np.stack([logits(LARGE), logits(LARGE_NEW)]), axis=2)
    raw = fit(jb.Loss(cross_entropy, 4), LARGE, y).predict(LARGE_NEW)
    found, best = (jax.vmap(cross_entropy)(a, y_new).mean() for a in (raw, logits(LARGE_NEW)))
    assert found < 1.02 * best


def test_a_sample_of_groups_measures_the_safeguards():
    def centred(pred, y, mask):
        error = pred - y
        return jnp.sum((error - jnp.mean(error, where=mask)) ** 2, where=mask)

    rng = np.random.default_rng(1)
    group = rng.integers(2000, size=len(LARGE))
    y = 1000 * (wave(LARGE) + rng.normal(size=2000)[group] + rng.normal(size=len(LARGE)) / 3)
    predicted = fit(jb.Loss(centred, scope="group"), LARGE, y, group=group).predict(LARGE_NEW)
    assert np.std(predicted / 1000 - wave(LARGE_NEW)) < 0.05
