"""Losses of several outputs, or of coupled rows, on which a plain Newton step fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxboost as jb
from tests.support.plain import X_NEW, N, X, cross_entropy, fit, noise, rms


def test_a_normal_likelihood_scales_with_y():
    def normal(pred, y):
        return pred[1] + ((y - pred[0]) * jnp.exp(-pred[1])) ** 2 / 2

    y = 2 * X[:, 0] + np.exp(X[:, 1] - 1) * noise()
    for scale in (1, 1e-6, 1e6):
        raw = fit(jb.Loss(normal, 2), X, scale * y, n_estimators=40).predict(X_NEW)
        assert rms(raw[:, 0] / scale - 2 * X_NEW[:, 0]) < 0.2
        assert rms(raw[:, 1] - np.log(scale) - (X_NEW[:, 1] - 1)) < 0.4


def test_softmax_on_separable_classes():
    y = np.digitize(X[:, 0], [-0.3, 0.3])
    raw = fit(jb.Loss(cross_entropy, 3), X, y, n_estimators=1000).predict(X)
    assert np.isfinite(raw).all()
    assert np.mean(raw.argmax(axis=1) == y) > 0.99
    assert -log_softmax(raw, axis=1)[np.arange(N), y].mean() < 0.02


@pytest.mark.parametrize("penalty", ["auto", 0])
def test_an_ignored_output_stays_put(penalty):
    loss = jb.Loss(lambda pred, y: (pred[0] - y) ** 2, 2)
    raw = fit(loss, X, X[:, 0], reg_lambda=penalty).predict(X_NEW)
    assert rms(raw[:, 0] - X_NEW[:, 0]) < 0.02
    assert (raw[:, 1] == 0).all()


def test_cox_loss_with_ties_and_few_events():
    def cox(pred, y):
        order = jnp.argsort(-y[:, 0])
        pred, (time, event) = pred[order], y[order].T
        at_risk = jnp.cumsum(jnp.exp(pred))[jnp.searchsorted(-time, -time, side="right") - 1]
        return jnp.sum(event * (jnp.log(at_risk) - pred)) / jnp.maximum(event.sum(), 1)

    rng, n = np.random.default_rng(1), 5000
    features = rng.uniform(-1, 1, (n + N, 3))
    time = np.ceil(rng.exponential(500 * np.exp(-2 * features[:, 0])))
    end = rng.integers(1, 16, n + N)
    y = np.column_stack([np.minimum(time, end), time <= end])
    assert 0.02 < y[:, 1].mean() < 0.04
    evals = {"quiet": (features[n:], y[n:] * [1, 0]), "valid": (features[n:], y[n:])}
    first, second = (
        fit(jb.Loss(cox, scope="all"), features[rows], y[rows], evals=evals, n_estimators=10)
        for rows in (np.arange(n), rng.permutation(n))
    )
    raw = first.predict(features[n:])
    assert np.corrcoef(raw, features[n:, 0])[0, 1] > 0.5
    assert rms(raw - second.predict(features[n:])) < 0.01 * raw.std()
    assert (first.history["quiet"]["loss"] == 0).all()
    own = [np.log(np.exp(raw[y[n:, 0] >= t]).sum()) for t in y[n:, 0]] - raw
    assert first.history["valid"]["loss"][-1] == pytest.approx(own[y[n:, 1] == 1].mean(), rel=1e-4)


def test_whole_groups_reach_a_listwise_loss():
    def listwise(pred, y, mask):
        return -jnp.sum(y * jax.nn.log_softmax(jnp.where(mask, pred, -1e9)), where=mask)

    rng = np.random.default_rng(1)
    group = rng.permutation(np.repeat(7 * np.arange(200), rng.integers(2, 31, 200)))
    features, members = rng.uniform(-1, 1, (len(group), 3)), group == np.unique(group)[:, None]
    y = np.zeros(len(group))
    y[np.where(members, features[:, 0], -2).argmax(axis=1)] = 1
    data = jb.Data(features, y, group=group)
    model = fit(jb.Loss(listwise, scope="group"), data, None, evals={"train": data})
    raw = model.predict(features)
    expected = np.mean([-y[rows] @ log_softmax(raw[rows]) for rows in members])
    assert model.history["train"]["loss"][-1] == pytest.approx(expected, rel=1e-3)
    assert np.mean([y[rows][raw[rows].argmax()] for rows in members]) > 0.9


def test_quantiles_never_cross():
    loss, y = jb.losses.multi_quantile([0.05, 0.5, 0.55, 0.95]), (X[:, 0] + noise())[:50]
    quantiles = fit(loss, X[:50], y).predict(X_NEW)
    assert (np.diff(quantiles, axis=1) >= 0).all()
    assert np.mean(quantiles[:, 3] - quantiles[:, 0]) > 0.5
