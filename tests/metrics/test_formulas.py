"""Built-in metrics against scikit-learn and naive loops."""

from itertools import permutations

import jax
import numpy as np
import pytest
from sklearn import metrics as sk

import jaxboost as jb
from jaxboost.metrics import Metric, as_metric
from jaxboost.runtime import sorting
from jaxboost.runtime.jaxprs import trace

N = 60
rng = np.random.default_rng(0)
WEIGHT = rng.uniform(0.5, 2, N) * (rng.random(N) > 0.15)
P = rng.integers(1, 10, N) / 10  # many ties
BINARY = (rng.random(N) < P).astype(float)
CLASS_P, LABEL = rng.dirichlet(np.ones(3), N), rng.integers(0, 3, N).astype(float)
GROUP = rng.permutation(np.arange(N) % 12 * 2).astype(np.int32)


def score(name, prediction, y, weight=WEIGHT, **more):
    return float(jax.jit(as_metric(name).fn)(prediction, y, weight, **more))


@pytest.mark.parametrize(
    ("name", "prediction", "y", "reference"),
    [
        ("rmse", P, BINARY, sk.root_mean_squared_error),
        ("mae", CLASS_P, CLASS_P[::-1], sk.mean_absolute_error),
        ("logloss", P, BINARY, sk.log_loss),
        ("error", P, BINARY, lambda y, p, **w: sk.zero_one_loss(y, p > 0.5, **w)),
        ("mlogloss", CLASS_P, LABEL, sk.log_loss),
        ("merror", CLASS_P, LABEL, lambda y, p, **w: sk.zero_one_loss(y, p.argmax(1), **w)),
        ("auc", P, BINARY, sk.roc_auc_score),
        ("auc", CLASS_P, LABEL, lambda y, p, **w: sk.roc_auc_score(y, p, multi_class="ovr", **w)),
        ("aucpr", P, BINARY, sk.average_precision_score),
    ],
)
def test_matches_scikit_learn(name, prediction, y, reference):
    expected = reference(y, prediction, sample_weight=WEIGHT)
    assert score(name, prediction, y) == pytest.approx(expected, rel=1e-5)


MANY = 50_000  # enough for the kernels, and for several threads


def test_auc_of_a_large_set_under_transformations(monkeypatch):
    monkeypatch.setattr(sorting, "thread_count", lambda _: 3)
    rng, auc = np.random.default_rng(0), as_metric("auc").fn
    p, weight = rng.random((2, MANY), np.float32)
    y = (rng.random(MANY) < p).astype(np.float32)
    scores = np.stack([p, p.round(), p.round(3), 0 * p])  # with ties longer than a block
    expected = [sk.roc_auc_score(y, s, sample_weight=weight) for s in scores]
    found = jax.jit(jax.vmap(auc, (0, None, None)))(scores, y, weight)
    np.testing.assert_allclose(found, expected, rtol=1e-6)

    def tilted(t, auc=auc):
        return auc(p, y, weight * (1 + t * p * y))

    ends = [
        tilted(t, lambda p, y, w: sk.roc_auc_score(y, p, sample_weight=w)) for t in (-0.01, 0.01)
    ]
    assert jax.jit(jax.grad(tilted))(0.0) == pytest.approx(np.diff(ends)[0] / 0.02, rel=1e-2)
    on_gpu = jax.jit(auc).trace(p, y, weight).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sort" in on_gpu and "custom_call" not in on_gpu
    assert " at 0x" not in str(trace(auc, p, y, weight).program.jaxpr)


@pytest.mark.parametrize("y", [2 * BINARY - 1, LABEL, P])
def test_auc_refuses_labels_that_are_not_binary(y):
    X = P[:, None]
    with pytest.raises(ValueError, match=r"evals\['valid'\].*labels of 0 and 1.* in row \d"):
        jb.fit(lambda p, y: (p - y) ** 2, X, y, evals={"valid": (X, y)}, eval_metric="auc")
    assert y is P or np.isnan(score("auc", P, y))


def naive_ndcg(y, k):
    worth = 1 / np.log2(np.arange(len(y)) + 2)[:k]
    return (2 ** y[:k] - 1) @ worth / ((2 ** np.sort(y)[::-1][:k] - 1) @ worth)


def naive_map(y, k):
    hit = y > 0
    precision = np.cumsum(hit) / np.arange(1, len(y) + 1)
    return np.sum((hit * precision)[:k]) / min(hit.sum(), k)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("name", "naive", "k"),
    [
        ("ndcg", naive_ndcg, N),
        ("ndcg@2", naive_ndcg, 2),
        ("map", naive_map, N),
        ("map@2", naive_map, 2),
    ],
)
def test_ranking_averages_over_the_orders_of_ties(name, naive, k, x64):
    prediction, y = np.round(P * 2), LABEL * (GROUP > 0)
    scores, weights = [], []
    for group in np.unique(GROUP):
        rows = np.flatnonzero((group == GROUP) & (WEIGHT > 0))
        orders = [o for o in map(list, permutations(rows)) if all(np.diff(prediction[o]) <= 0)]
        scores.append(np.mean([naive(y[o], k) for o in orders]) if y[rows].any() else 1)
        weights.append(WEIGHT[rows].mean())
    with jax.enable_x64(x64):
        found = score(name, prediction, y, group=GROUP)
    assert found == pytest.approx(np.average(scores, weights=weights), rel=1e-5)


@pytest.mark.parametrize(("strata", "x64"), [(None, False), (GROUP % 3, True)])
def test_concordance_counts_every_pair(strata, x64):
    time, event = np.random.default_rng(1).integers(0, 25, N), BINARY == 1
    outlasts = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    pairs = np.outer(WEIGHT * event, WEIGHT) * outlasts
    if strata is not None:
        pairs *= strata[:, None] == strata
    expected = np.average((np.sign(P[:, None] - P) + 1) / 2, weights=pairs)
    with jax.enable_x64(x64):
        found = score("concordance", P, np.column_stack([time, BINARY]), strata=strata)
    assert found == pytest.approx(expected, rel=1e-5)


def test_degenerate_sets_stay_finite():
    assert score("auc", P, np.ones(N)) == 0.5
    assert score("concordance", P, np.column_stack([P, np.zeros(N)])) == 0.5
    assert np.isfinite(score("logloss", 1 - BINARY, BINARY))
    assert score("ndcg", P, 1000 * P) == pytest.approx(1)


def test_as_metric():
    assert as_metric("ndcg@10").label == "ndcg@10"
    assert as_metric("auc").maximize and not as_metric("rmse").maximize
    assert as_metric(naive_map) == Metric(naive_map)
    with pytest.raises(ValueError, match="Did you mean 'ndcg@3'"):
        as_metric("ndgc@3")
    for name in ("auc@3", "map@0", "map@"):
        with pytest.raises(ValueError, match="cutoff"):
            as_metric(name)
    with pytest.raises(ValueError, match="mlogloss"):
        score("logloss", CLASS_P, LABEL)
