"""Losses as a user writes them, and one size of table, so that tests share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxboost as jb

N = 2000
X, X_NEW = np.random.default_rng(0).uniform(-1, 1, (2, N, 3))
CONSTANT = np.zeros_like(X)


def fit(loss, features, y, **options):
    return jb.fit(loss, features, y, verbose=0, **options)


def noise(seed=1, columns=None):
    return np.random.default_rng(seed).normal(size=N if columns is None else (N, columns))


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def squared(pred, y):
    return (pred - y) ** 2


def absolute(pred, y):
    return jnp.abs(pred - y)


def logistic(pred, y):
    return jnp.maximum(pred, 0) - pred * y + jnp.log1p(jnp.exp(-jnp.abs(pred)))


def poisson(pred, y):
    return jnp.exp(pred) - y * pred


def cross_entropy(pred, y):
    return -jax.nn.log_softmax(pred)[y]
