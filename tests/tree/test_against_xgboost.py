"""With plain Newton steps and the same parameters, the trees are XGBoost's."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose

import jaxboost as jb
from tests.support.naive import trees

pytestmark = pytest.mark.usefixtures("as_users_run")


LOSSES = {
    "reg:squarederror": lambda pred, y: (pred - y) ** 2 / 2,
    "binary:logistic": lambda pred, y: jnp.logaddexp(0, pred) - y * pred,
}
SHARED = {"max_depth": 4, "learning_rate": 0.3, "reg_lambda": 1.5, "min_child_weight": 3.0}


def table(objective):
    rng = np.random.default_rng(0)
    X = rng.integers([250, 100, 30, 5, 2], size=(1000, 5)).astype(np.float32)
    y = np.sin(X[:, 0] / 40) + X[:, 1] / 50 * (X[:, 4] - 0.5) + np.cos(X[:, 3]) + X[:, 2] / 30
    y = y + rng.normal(size=1000) / 2
    X[:, 1:3][rng.random((1000, 2)) < 0.15 + 0.2 * (y > 1)[:, None]] = np.nan
    return X, (y > 0.5) * 1.0 if objective == "binary:logistic" else y, rng.uniform(0.2, 3, 1000)


def both(objective, X, y, weight=None, rounds=8, **params):
    params = SHARED | params
    fixed = {"step": "newton", "base_score": 0.0, "n_estimators": rounds, "verbose": 0}
    ours = jb.fit(LOSSES[objective], X, y, weight=weight, **fixed, **params)
    if "interaction_constraints" in params:
        params["interaction_constraints"] = json.dumps(params["interaction_constraints"])
    params |= {"objective": objective, "base_score": 0.5 * ("logistic" in objective), "nthread": 1}
    return ours, xgboost.train(params, xgboost.DMatrix(X, y, weight=weight), rounds)


def assert_same_scores(ours, theirs, X):
    expected = theirs.predict(xgboost.DMatrix(X), output_margin=True)
    assert_allclose(ours.predict_raw(X), expected, atol=2e-5)


@pytest.mark.parametrize("objective", LOSSES)
@pytest.mark.parametrize(
    "params",
    [{}, {"reg_alpha": 4.0}, {"gamma": 6.0}, {"max_delta_step": 0.4}, {"min_child_weight": 40.0}],
    ids=str,
)
def test_scores_match_with_weights_and_missing_values(objective, params):
    X, y, weight = table(objective)
    assert_same_scores(*both(objective, X, y, weight, **params), X)


@pytest.mark.parametrize(
    "params",
    [
        {"scale_pos_weight": 3.0},
        {"grow_policy": "lossguide", "max_leaves": 11, "max_depth": 0},
        {"max_leaves": 11},
        {"monotone_constraints": (1, 0, 0, -1, 0)},
        {"interaction_constraints": [[0, 1], [1, 2, 4]]},
        {"num_parallel_tree": 3},
    ],
    ids=str,
)
def test_scores_match_under_each_policy(params):
    X, y, weight = table("binary:logistic")
    assert_same_scores(*both("binary:logistic", X, y, weight, **params), X)


def assert_same_structure(ours, theirs):
    def compare(tree, node, other):
        assert (tree.left[node] == 0) == ("leaf" in other)
        if "leaf" in other:
            assert_allclose(tree.value[node, 0], other["leaf"], atol=1e-5)
            return
        assert f"f{tree.feature[node]}" == other["split"]
        # XGBoost sends a row that equals its threshold right, so ours is just below.
        assert np.float32(tree.threshold[node]) == np.float32(other["split_condition"])
        assert tree.threshold[node] < np.float32(other["split_condition"])
        children = {child["nodeid"]: child for child in other["children"]}
        compare(tree, tree.left[node], children[other["yes"]])
        compare(tree, tree.left[node] + 1, children[other["no"]])

    for tree, dump in zip(trees(ours), theirs.get_dump(dump_format="json"), strict=True):
        compare(tree, 0, json.loads(dump))


def continuous(seed):
    return np.random.default_rng(seed).normal(size=(1000, 5)).astype(np.float32)


EXACT = {"tree_method": "exact", "min_child_weight": 20.0}


@pytest.mark.parametrize("gamma", [0.0, 12.0])
def test_exact_trees_match_node_for_node(gamma):
    X, (_, noise, weight) = continuous(1), table("reg:squarederror")
    y = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + noise
    ours, theirs = both("reg:squarederror", X, y, weight, gamma=gamma, **EXACT)
    assert_same_structure(ours, theirs)
    assert_same_scores(ours, theirs, continuous(2))
    if gamma:  # some split survives only for the sake of those below it
        assert ours.forest.nodes.gain[ours.forest.nodes.left > 0].min() < gamma


def test_exact_scores_match_with_missing_values():
    X, (holes, y, weight) = continuous(1), table("reg:squarederror")
    X[np.isnan(holes)] = np.nan
    assert_same_scores(*both("reg:squarederror", X, y + X[:, 0], weight, gamma=5.0, **EXACT), X)


def test_only_pruning_after_growth_learns_xor():
    X = np.zeros((1000, 5), np.float32)
    X[:, :2] = continuous(1)[:, :2] > 0
    y = 2.0 * (X[:, 0] != X[:, 1]) - 1
    params = {"gamma": 50.0, "rounds": 1, "learning_rate": 1.0}
    ours, theirs = both("reg:squarederror", X, y, tree_method="exact", **params)
    assert_same_structure(ours, theirs)
    assert_allclose(ours.predict(X), y, atol=0.01)
    ours, theirs = both("reg:squarederror", X, y, **params)
    assert_same_scores(ours, theirs, X)
    assert ours.forest.size.tolist() == [1]
