"""A perfect ranking scores exactly 1, so early stopping has no rounding error to follow."""

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import jaxboost as jb
from jaxboost.metrics import as_metric
from jaxboost.xgb.metrics import read_metrics
from jaxboost.xgb.objectives import read_objective
from tests.support.plain import X, fit, noise

pytestmark = pytest.mark.usefixtures("optimised")  # fused multiply-adds round in other ways


@pytest.mark.parametrize("name", ["auc", "aucpr", "ndcg", "ndcg@10", "map", "map@5", "concordance"])
@pytest.mark.parametrize("n", [301, 70_001])
def test_a_perfect_ranking_scores_exactly_one(name, n):
    check_perfect(as_metric(name), n)


@pytest.mark.parametrize("name", ["auc", "aucpr", "ndcg", "map@5"])
def test_xgboosts_metrics_of_a_perfect_ranking_are_exactly_one(name):
    check_perfect(read_metrics({"eval_metric": [name]}, read_objective({}))[0], 301)


def check_perfect(metric, n):
    name, metric, rng = metric.label, jax.jit(metric.fn), np.random.default_rng(0)
    for trial in range(8):
        y = np.float32(rng.integers(0, 2 if "auc" in name else 5, n))
        score = np.float32(y + rng.integers(0, 3 if trial % 2 else 10**6, n) / 2e6)
        weight = np.float32(
            rng.lognormal(0, 2, n) * (rng.random(n) < 0.9) if trial > 1 else 1 + 0 * y
        )
        score[weight == 0] *= -1
        rest = [np.int32(rng.integers(0, 1 + 3 * trial, n))] * name.startswith(("ndcg", "map"))
        if name == "concordance":
            y = np.column_stack([9 - y, np.ones_like(y)])
        assert metric(score, y, weight, *rest) == 1


@pytest.mark.parametrize("name", ["auc", "aucpr"])
def test_a_perfect_ranking_of_classes_scores_exactly_one(name):
    rng = np.random.default_rng(0)
    y, weight = rng.integers(0, 7, 999), np.float32(rng.random(999))
    scores = np.float32(np.eye(7)[y] + rng.random((999, 7)) / 2)
    assert jax.jit(as_metric(name).fn)(scores, np.float32(y), weight) == 1


def test_one_swapped_pair_is_not_perfect():
    y, score = np.float32(np.arange(1000) >= 500), np.arange(1000, dtype=np.float32)
    score[499] = 500.5
    found = jax.jit(as_metric("auc").fn)(score, y, np.ones_like(y))
    assert 1 - float(found) == pytest.approx(1 - roc_auc_score(y, score), rel=0.02)


def test_early_stopping_keeps_the_first_perfect_round():
    y = X[:, 0] + X[:, 1] > 0
    clear = np.abs(X[:, 0] + X[:, 1]) > 0.3
    valid = jb.Data(X[clear], y[clear], weight=np.exp(noise())[clear])
    model = fit("logistic", X, y, evals={"v": valid}, eval_metric="auc", early_stopping_rounds=20)
    values = model.history["v"]["auc"]
    assert (values[model.best_iteration :] == 1).all()
    assert (values[: model.best_iteration] < 1).all()
