"""Fits that would end in a poor model. Each must come out right, or say why it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from tests.support.plain import X, absolute, fit, logistic, noise, rms, squared

Y = np.sin(3 * X[:, 0]) + 0.1 * noise() + 0.5


@pytest.mark.parametrize("loss", [squared, absolute])
def test_targets_of_any_size_are_learned_or_refused(loss):
    refused = set()
    for power in (-60, -30, -22, -20, -19, -18, -17, -15, 0, 15, 16, 17, 18, 19, 20, 30, 40):
        try:
            model = fit(loss, X, Y * 10.0**power, n_estimators=50)
        except ValueError as error:
            assert "escale" in str(error)
            refused.add(power)
        else:
            assert rms(model.predict(X) / 10.0**power - Y) < 0.1, power
    assert not refused & {-15, 0, 15, 16}


def test_x64_learns_what_float32_refuses():
    with jax.enable_x64(True):
        for size in (1e-20, 1e20):
            assert rms(fit(squared, X, Y * size, n_estimators=50).predict(X) / size - Y) < 0.1


def test_tiny_targets_suit_a_loss_on_their_logarithm():
    def gamma(pred, y):
        return y * jnp.exp(-pred) + pred

    assert rms(fit(gamma, X, 1e-20 * np.exp(Y)).predict(X) - np.log(1e-20) - Y) < 0.1


@pytest.mark.parametrize("chunk", [1, 2, 30, 99])
def test_labels_coded_for_another_loss_are_refused(chunk, monkeypatch):
    # The clock decides after which rounds a fit is checked.
    monkeypatch.setattr("jaxboost.boosting.fit._next_count", lambda *_: chunk)
    with pytest.raises(FloatingPointError, match=r"unbounded below.*-1 and 1"):
        fit(logistic, X, np.where(X[:, 0] > -0.5, 1, -1))


def test_a_density_ratio_is_learned_although_single_rows_are_unbounded():
    def least_squares_ratio(pred, y):
        return jnp.where(y == 1, -pred, pred**2 / 2)

    odds = 1 + 0.6 * X[:, 0]
    y = 1 * (np.random.default_rng(2).uniform(size=len(X)) < odds / (1 + odds))
    model = fit(least_squares_ratio, X, y, max_depth=2, min_child_samples=200, n_estimators=40)
    assert rms(model.predict(X) - odds) < 0.6 * odds.std()


def test_a_bounded_loss_may_fall_a_long_way():
    def expanded(pred, y):
        return pred**2 - 2 * pred * y

    assert rms(fit(expanded, X, 1e6 * Y, base_score=0).predict(X) / 1e6 - Y) < 0.1


def test_rows_that_saturate_into_nan_are_fitted():
    def naive(pred, y):
        p = jax.nn.sigmoid(pred)
        return -y * jnp.log(p) - (1 - y) * jnp.log(1 - p)

    y = 1.0 * (X[:, 0].round(1) > 0)
    raw = fit(naive, X.round(1), y, learning_rate=1.0).predict(X.round(1))
    assert np.isnan(naive(raw, y)).any()
    assert ((raw > 0) == y).all()


def test_rows_that_leave_the_domain_are_refused():
    def on_roots(pred, y):
        return (jnp.sqrt(pred) - y) ** 2

    with pytest.raises(FloatingPointError, match=r"loss is nan in row \d+ .*domain"):
        fit(on_roots, X, np.where(X[:, 0] > 0, 3, 0.1), step="newton", learning_rate=1.0)


def test_a_line_search_stops_in_a_leaf_of_one_class():
    y = X[:, 0] + 0.3 * noise() > 0
    model = fit(logistic, X, y, step="gradient", reg_lambda=0)
    # The slope falls to 1e-4 of its size within ten of the log-odds that it starts from.
    assert np.abs(model.forest.nodes.value).max() < 0.1 * 25


def test_a_nan_target_in_a_transformation_gives_nan():
    predict = jax.jit(lambda y: fit(squared, X, y, n_estimators=5).predict(X[:9]))
    assert np.isfinite(predict(Y)).all()
    assert np.isnan(predict(np.where(np.arange(len(Y)) == 7, np.nan, Y))).all()


def test_traced_quantile_levels():
    def value(levels):
        return jb.losses.multi_quantile(levels)(jnp.array([0.0, 1.0]), 3.0)

    assert_allclose(jax.jit(jax.grad(value))(jnp.array([0.1, 0.9])), [1.5, 1])
    assert_allclose(jax.jit(value)([0.1, 0.9]), (0.1 * 3 + 0.9 * 2) / 2, rtol=1e-6)


def test_a_numpy_init_on_traced_targets_is_explained():
    with pytest.raises(TypeError, match=r"init calls NumPy.*jnp\.median"):
        jax.eval_shape(lambda y: fit(jb.Loss(squared, init=np.median), X, y), Y)
