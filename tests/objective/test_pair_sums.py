"""Restated sums over pairs, against the same functions as they are written."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.objective import rewrites
from jaxboost.objective.bind import bind
from jaxboost.objective.derivatives import differentiate
from jaxboost.runtime.cached_jit import TUNING


def ranknet(pred, y):
    beats = y[:, None] > y
    return jnp.sum(beats * jnp.log1p(jnp.exp(pred - pred[:, None]))) / beats.sum()


def soft_ranks(pred, y):
    """The second sum is over the first one's results, and NaN hides in the unused branch."""
    rank = jax.nn.sigmoid(pred - pred[:, None]).sum(axis=1)
    gap = jnp.where(y[:7, None] > 0, jnp.sqrt(y[:7, None]), 1) / (rank[:7, None] + rank)
    return (gap.sum(axis=0) ** 2).sum()


def opaque(pred, y):
    pairs = pred[:, None] * y
    return jnp.sum(jax.nn.softplus(pairs) + pairs.T * pairs) + jnp.ones_like(pairs).sum()


@pytest.mark.parametrize("fn", [ranknet, soft_ranks, opaque])
@pytest.mark.parametrize("shape", [(70,), (3, 20), (1, 64)])
def test_values_and_derivatives_stay_the_same(fn, shape, monkeypatch):
    monkeypatch.setattr(rewrites, "MANY_PAIRS", 100)
    pred, y, probe = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)

    def plain(pred):
        def total(pred):
            return jnp.vectorize(fn, signature="(n),(n)->()")(pred, y).sum()

        return jax.jvp(jax.value_and_grad(total), (pred,), (probe,))

    def restated(pred):
        return rewrites.without_storing_pairs(plain, pred)

    assert "optimization_barrier" in str(jax.make_jaxpr(restated)(pred))

    results = (jax.tree.leaves(jax.jit(version)(pred)) for version in (restated, plain))
    for found, expected in zip(*results, strict=True):
        assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.skipif(jax.__version_info__ >= (0, 13), reason="these versions get no tuning")
@pytest.mark.parametrize("name", ["lambdarank", "ranknet"])
def test_the_derivatives_of_many_groups_store_no_pairs(name, optimised, monkeypatch):
    own = jb.Loss(lambda pred, y, mask: ranknet(pred, jnp.where(mask, y, jnp.nan)), scope="group")
    loss, n = own if name == "ranknet" else jb.losses.lambdarank, 64_000
    data = jb.Data(np.zeros((n, 1)), np.arange(n) % 3, group=np.arange(n) // 64)
    objective = bind(loss, data, None, n)
    scores = np.random.default_rng(0).standard_normal((1, n), np.float32)

    def run():
        anew = jax.jit(lambda *args: differentiate(*args))
        compiled = anew.lower(objective, scores).compile(TUNING)
        return compiled(objective, scores), getattr(
            compiled.memory_analysis(), "temp_size_in_bytes", 0
        )

    found, memory = run()
    monkeypatch.setattr("jaxboost.objective.objective.without_storing_pairs", operator.call)
    expected, plain_memory = run()
    assert 0 < 3 * memory < plain_memory
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
