"""`influence` against fits with changed weights."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import jaxboost as jb

pytestmark = pytest.mark.slow


RNG = np.random.default_rng(0)
N = 2000
X = RNG.normal(size=(N, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=N)
SMALL = {"n_estimators": 10, "max_depth": 3, "verbose": 0}


def squared(pred, y):
    return (pred - y) ** 2 / 2


def test_influence_predicts_a_change_of_weight_and_finds_flipped_labels():
    labels, flipped = 1.0 * (X[:, 0] + X[:, 1] > 0), RNG.random(N) < 0.1
    train = X[:1000], np.where(flipped, 1 - labels, labels)[:1000]
    valid, options = (X[1000:], labels[1000:]), SMALL | {"n_estimators": 30}
    harm = jb.influence("logistic", train, valid, **options)
    assert roc_auc_score(flipped[:1000], harm) > 0.9

    def final_loss(weight):
        model = jb.fit("logistic", *train, weight=weight, evals={"valid": valid}, **options)
        return model.history["valid"]["loss"][-1]

    with jax.enable_x64(True):
        harm, step = jb.influence("logistic", train, valid, **options), 1e-6 * flipped[:1000]
        assert_allclose(harm @ step, final_loss(1 + step) - final_loss(1 - 0 * step), rtol=1e-2)


def test_influence_says_what_it_needs():
    with pytest.raises(TypeError, match="takes no weight"):
        jb.influence(squared, (X, Y), (X, Y), weight=np.ones(N))
    whole = jb.Loss(lambda pred, y: squared(pred, y).mean(), scope="all")
    with pytest.raises(ValueError, match="moves the weights"):
        jb.influence(whole, (X, Y), (X, Y))


def test_a_nan_target_of_weight_zero_has_no_influence():
    y, weight = np.where(np.arange(N) == 3, np.nan, Y), np.arange(N) != 3
    harm = jb.influence(squared, jb.Data(X, y, weight=weight), (X, Y), step="newton", **SMALL)
    assert harm[3] == 0 and np.isfinite(harm).all() and harm.any()
