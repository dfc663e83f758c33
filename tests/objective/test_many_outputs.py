"""Losses of several outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxboost as jb
from tests.support.plain import X_NEW, N, X, cross_entropy, fit, noise, rms

CLASSES = np.digitize(X[:, 0] + 0.2 * noise(), [-0.3, 0.3])


@pytest.mark.parametrize("hessian", ["full", "diagonal"])
def test_vector_leaves_match_a_numpy_solve(hessian):
    start, weight = np.array([0.3, -0.2, 0.1]), np.random.default_rng(1).uniform(0.5, 2, N)
    options = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 2, "max_depth": 2}
    options |= {"step": "newton", "hessian": hessian, "base_score": start}
    model = fit(jb.Loss(cross_entropy, 3), X, CLASSES, weight=weight, **options)
    p, leaf, raw = softmax(start), model.apply(X)[:, 0], model.predict(X)
    curvature = np.diag(p) - np.outer(p, p) if hessian == "full" else np.diag(p * (1 - p))
    assert len(np.unique(leaf)) == 4
    for rows in leaf == np.unique(leaf)[:, None]:
        gradient = weight[rows] @ (p - np.eye(3)[CLASSES[rows]])
        step = np.linalg.solve(weight[rows].sum() * curvature + 2 * np.eye(3), -gradient)
        np.testing.assert_allclose(raw[rows][0], start + step, atol=2e-4)


def test_a_hundred_classes():
    y = np.floor(5 * X[:, 0] + 5) * 10 + np.floor(5 * X[:, 1] + 5)
    model = fit(jb.Loss(cross_entropy, 100), X, y, n_estimators=30)
    np.testing.assert_allclose(softmax(model.base_score), np.bincount(y.astype(int)) / N, rtol=0.01)
    assert np.mean(model.predict(X).argmax(axis=1) == y) > 0.9


def test_ten_means_and_ten_scales_start_right():
    def normals(pred, y):
        return jnp.sum(pred[10:] + ((y - pred[:10]) * jnp.exp(-pred[10:])) ** 2 / 2)

    y = (30 + noise(1, 10)) * np.logspace(-6, 6, 10)
    start = fit(jb.Loss(normals, 20), X, y, n_estimators=0).base_score
    np.testing.assert_allclose(start[:10], y.mean(axis=0), rtol=1e-3)
    np.testing.assert_allclose(np.exp(start[10:]), y.std(axis=0), rtol=0.01)


def test_one_output_per_tree_is_a_model_for_each_target():
    y = np.column_stack([np.sin(3 * X[:, 0]), 1000 * X[:, 1] ** 2])
    options = {"n_estimators": 10, "random_strength": 0}  # each tree would draw its own noise
    together = fit("squared", X, y, multi_strategy="one_output_per_tree", **options)
    assert together.apply(X).shape == (N, 20)
    for predicted, column in zip(together.predict(X).T, y.T, strict=True):
        alone = fit("squared", X, column, **options).predict(X)
        assert rms(predicted - alone) < 1e-3 * column.std()


def test_a_mixtures_components_part_without_init():
    def mixture(pred, y):
        return -jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(y, pred[:2], jnp.exp(pred[2:])))

    y = X[:, 0] + 3 * np.sign(noise(2)) + 0.3 * noise()
    raw = fit(jb.Loss(mixture, 4), X, y, n_estimators=50).predict(X_NEW)
    assert rms(np.sort(raw[:, :2]) - X_NEW[:, :1] - [-3, 3]) < 0.25
    assert np.median(np.exp(raw[:, 2:])) == pytest.approx(0.3, abs=0.1)
