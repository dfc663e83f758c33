"""Importances, SHAP values and the table of trees, against the definitions and XGBoost."""

import itertools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from jaxboost.data.schema import Schema
from jaxboost.export.xgboost import from_json
from jaxboost.model.explain import KINDS
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest, Nodes
from tests.support.xgboost_models import CASES, SIGNAL, TABLE, X, document, fit, matrix, trained

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*`booster=.*` is deprecated")


def imported(case):
    return from_json(document(case))[0]


def expectation(nodes, row, known, node=0):
    """One tree of `trees_table`, with the features that are not `known` averaged out by cover."""
    split = nodes[node]
    if split["left"] < 0:
        return np.array([value for name, value in split.items() if name.startswith("value")])
    children = [split["left"], split["right"]]
    if split["feature"] not in known:
        covers = [nodes[child]["cover"] for child in children]
        values = [expectation(nodes, row, known, child) for child in children]
        return np.average(values, axis=0, weights=covers if sum(covers) else None)
    x = row[split["feature"]]
    if pd.isna(x):
        child = split["missing"]
    elif split["levels"] is None:
        child = children[int(x > split["threshold"])]
    else:
        child = sum(children) - split["missing"] if str(x) in split["levels"] else split["missing"]
    return expectation(nodes, row, known, child)


def shapley(model, row):
    names, table = model.feature_names, pd.DataFrame(model.trees_table())
    trees, m = [tree.to_dict("records") for _, tree in table.groupby("tree")], len(names)
    subsets = [frozenset(c) for size in range(m + 1) for c in itertools.combinations(names, size)]
    worth = {known: sum(expectation(tree, row, known) for tree in trees) for known in subsets}
    values = [
        sum(
            (worth[s | {j}] - worth[s]) / (m * math.comb(m - 1, len(s)))
            for s in worth
            if j not in s
        )
        for j in names
    ]
    return np.array([*values, worth[frozenset()] + model.base_score]).T


def with_covers(model, change):
    nodes = model.forest.nodes
    nodes = nodes._replace(cover=change(nodes.cover).astype(np.float32))
    return replace(model, forest=model.forest._replace(nodes=nodes))


@pytest.mark.parametrize("case", ["table", "vector leaves", "empty nodes"])
def test_shap_values_are_shapley_values(case):
    model = imported("vector") if case == "vector leaves" else fit(TABLE)
    rows = pd.DataFrame(X, columns=model.feature_names) if case == "vector leaves" else TABLE
    if case == "empty nodes":
        model = with_covers(model, lambda cover: cover * (np.arange(len(cover)) % 5 > 1))
    found = model.shap_values(rows)
    np.testing.assert_allclose(found.sum(axis=-1), model.predict_raw(rows), atol=1e-12)
    for i in range(0, len(rows), 23):
        expected = shapley(model, rows.astype(object).iloc[i].to_dict())
        np.testing.assert_allclose(found[i], expected.reshape(found[i].shape), atol=1e-12)


@pytest.mark.parametrize("case", ["logistic", "parallel", "pruned", "leafwise", "table", "codes"])
def test_explanations_match_xgboost(case):
    model, booster, rows = imported(case), trained(case), CASES[case][1]
    expected = booster.predict(matrix(rows), pred_contribs=True)
    np.testing.assert_allclose(model.shap_values(rows), expected, atol=1e-5)
    for kind in KINDS:
        scores = booster[:2].get_score(importance_type=kind)
        expected = [scores.get(name, 0) for name in model.feature_names]
        np.testing.assert_allclose(model.importances(kind, n_rounds=2), expected, rtol=1e-5)


def chain(depth, n_features, rng):
    """One tree whose every left child is a leaf, and which most rows follow to the end."""
    node = np.arange(2 * depth + 1, dtype=np.int32)
    inner = (node % 2 == 0) & (node < 2 * depth)
    nodes = Nodes(
        left=(node + 1) * inner,
        feature=node // 2 % n_features * inner,
        threshold=Wide.of(rng.uniform(-4, -3, len(node))),
        missing_left=np.zeros(len(node), bool),
        category_set=np.full(len(node), -1, np.int32),
        value=(rng.normal(size=len(node)) * ~inner).astype(np.float32)[:, None],
        gain=inner.astype(np.float32),
        cover=np.where(node % 2, 1, depth + 1 - node // 2).astype(np.float32),
    )
    index, model = np.zeros(1, np.int32), imported("squared")
    forest = Forest(nodes, index, index + len(node), index, np.zeros((0, 0), np.uint32))
    spec = replace(model.spec, schema=Schema(n_features))
    return replace(model, forest=forest, best_iteration=0, spec=spec)


def test_deep_trees_stay_exact():
    rng = np.random.default_rng(0)
    for n_features in (7, 8):  # an odd and an even degree for the quadrature
        model, rows = chain(11, n_features, rng), rng.normal(-2, 1, size=(2, n_features))
        for row, found in zip(rows, model.shap_values(rows), strict=True):
            expected = shapley(model, dict(zip(model.feature_names, row, strict=True)))
            np.testing.assert_allclose(found, expected[0], atol=1e-12)
    model, rows = chain(3000, 200, rng), rng.normal(size=(20, 200))
    assert model.apply(rows).max() == 6000
    np.testing.assert_allclose(model.shap_values(rows).sum(1), model.predict_raw(rows), atol=1e-9)


def test_shap_values_take_what_predict_takes():
    model, dense = fit(X), np.where(X > 0, X, 0)
    expected = model.shap_values(dense)
    np.testing.assert_array_equal(model.shap_values(sparse.csr_array(dense)), expected)
    threaded = replace(model, spec=replace(model.spec, n_jobs=3))
    np.testing.assert_array_equal(threaded.shap_values(dense), expected)
    assert isinstance(model.shap_values(jnp.asarray(dense)), jax.Array)
    assert model.shap_values(dense[:0]).shape == (0, 4)

    shifted = replace(model, spec=replace(model.spec, needs_margin=True, offset=(1e6,)))
    for n_rounds in (0, 3):
        options = {"base_margin": SIGNAL, "n_rounds": n_rounds}
        found = shifted.shap_values(X, **options)
        np.testing.assert_allclose(found.sum(1), shifted.predict_raw(X, **options), rtol=1e-14)
        np.testing.assert_array_equal(found[:, :3], model.shap_values(X, n_rounds=n_rounds)[:, :3])
    with pytest.raises(ValueError, match=r"shap_values\(X, base_margin="):
        shifted.shap_values(X)


def test_explanations_stop_at_the_best_round():
    model = fit(X)
    early = replace(model, best_iteration=2)
    np.testing.assert_array_equal(early.importances(), model.importances(n_rounds=3))
    np.testing.assert_allclose(early.shap_values(X).sum(1), early.predict_raw(X), atol=1e-12)
    assert set(early.trees_table()["round"]) == {0, 1, 2}
    assert repr(early).startswith("Model(8 rounds, 3 features, best_iteration=2")


def test_every_table_library_takes_the_trees():
    for model in (fit(TABLE), imported("vector"), replace(fit(X), best_iteration=-1)):
        columns = model.trees_table()
        shapes = {make(columns).shape for make in (pd.DataFrame, pl.DataFrame, pa.table)}
        assert shapes == {(model.used_trees("test").size.sum(), len(columns))}
    ours = pd.DataFrame(imported("parallel").trees_table())
    theirs = trained("parallel").trees_to_dataframe()
    np.testing.assert_array_equal(ours[["tree", "node"]], theirs[["Tree", "Node"]])
    np.testing.assert_allclose(ours.gain.fillna(ours.value), theirs.Gain, rtol=1e-5)
    np.testing.assert_array_equal(ours.output, ours.tree // 2 % 3)


def test_refusals():
    model, linear = imported("squared"), imported("linear")
    for use in (linear.importances, linear.trees_table, lambda: linear.shap_values(X)):
        with pytest.raises(ValueError, match="needs trees"):
            use()
    with pytest.raises(ValueError, match=r"'total_gain'.*not 'gains'"):
        model.importances("gains")
    with pytest.raises(ValueError, match=r"outside jax\.jit"):
        jax.jit(model.shap_values)(X)
    with pytest.raises(ValueError, match="one model"):
        jax.jit(lambda model: model.importances())(model)
