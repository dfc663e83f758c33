"""Models move to and from XGBoost, which is the judge of what a document means."""

import json
from dataclasses import replace

import numpy as np
import pytest
import xgboost
from scipy import sparse

import jaxboost as jb
from jaxboost.export.xgboost import dumps, from_json, to_json
from jaxboost.export.xgboost_trees import to_conditions, to_thresholds
from tests.support.xgboost_models import (
    AMOUNT,
    CASES,
    SIGNAL,
    TABLE,
    X,
    document,
    fit,
    matrix,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*`booster=.*` is deprecated")


def served(document):
    return xgboost.Booster(model_file=bytearray(dumps(document)))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_xgboost_models_are_read_and_written_back(case, tmp_path):
    booster, rows = trained(case), CASES[case][1]
    model, objective, _ = from_json(document(case))
    raw = booster.predict(matrix(rows), output_margin=True)
    close(model.predict_raw(rows), raw)
    close(model.predict(rows), booster.predict(matrix(rows)))
    assert model.n_rounds == booster.num_boosted_rounds()

    again = served(to_json(model, objective, {"best_iteration": 2}))
    close(again.predict(matrix(rows), output_margin=True), raw)
    close(again.predict(matrix(rows)), booster.predict(matrix(rows)))
    assert (again.num_boosted_rounds(), again.attr("best_iteration")) == (4, "2")
    close(served(to_json(model)).predict(matrix(rows)), raw)
    model.save(tmp_path / "model")
    close(jb.load(tmp_path / "model").predict_raw(rows), raw)


def outline(block):
    """A document's keys and types, without its values."""
    if isinstance(block, dict):
        return {key: outline(value) for key, value in block.items()}
    return [outline(value) for value in block[:3]] if isinstance(block, list) else type(block)


@pytest.mark.parametrize("case", ["squared", "vector", "linear", "table"])
def test_documents_have_the_fields_that_xgboost_writes(case):
    assert outline(to_json(*from_json(document(case)))) == outline(document(case))


def test_categories_that_are_not_ascii_carry_over_or_are_refused():
    table = TABLE.assign(shop=TABLE.shop.cat.rename_categories(["é", "z", "日本"]))
    booster = xgboost.train({}, matrix(table, AMOUNT), 2)
    saved = json.loads(booster.save_raw("json"))
    if xgboost.__version__.startswith("3.2."):  # it counts characters for bytes
        with pytest.raises(ValueError, match="not UTF-8"):
            from_json(saved)
    else:
        close(from_json(saved)[0].predict(table), booster.predict(matrix(table)))
        close(served(to_json(fit(table))).predict(matrix(table)), fit(table).predict(table))


def test_rounds_and_node_numbers_carry_over():
    assert any(
        tree["tree_param"]["num_deleted"] != "0"
        for tree in document("pruned")["learner"]["gradient_booster"]["model"]["trees"]
    )
    model = from_json(document("parallel"))[0]
    first = trained("parallel").predict(matrix(X), output_margin=True, iteration_range=(0, 2))
    close(model.predict_raw(X, n_rounds=2), first)
    leaves = trained("leafwise").predict(matrix(X), pred_leaf=True)
    np.testing.assert_array_equal(from_json(document("leafwise"))[0].apply(X), leaves)


def test_an_imported_model_takes_unstored_entries_as_missing():
    rows = sparse.csr_matrix(np.where(X > 0, X, 0))
    close(from_json(document("squared"))[0].predict(rows), trained("squared").predict(matrix(rows)))


def test_thresholds_agree_on_the_nearest_values():
    condition = np.float32([0, 1, -1, 0.1, 0.3, -2.5e-7, 2**24, 1e-45, 3e38])
    threshold = to_thresholds(condition)
    assert (threshold.astype(np.float32) < condition).all()
    assert (np.nextafter(threshold, np.inf).astype(np.float32) >= condition).all()
    np.testing.assert_array_equal(to_conditions(threshold), condition)
    threshold = np.array([0, 0.1, 0.3, 0.5, -0.1, 2**24 + 1])
    condition = to_conditions(threshold)
    assert (np.nextafter(condition, np.float32(-np.inf)) <= threshold).all()
    assert (condition > threshold).all()


def test_a_table_model_exports_with_its_categories_matched_by_value(tmp_path):
    model = fit(TABLE)
    nodes = model.forest.nodes
    assert set(nodes.missing_left[nodes.category_set >= 0]) == {True, False}
    jb.export_xgboost(model, tmp_path / "model.json", TABLE)
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    assert booster.feature_names == list(TABLE)
    close(booster.predict(matrix(TABLE)), model.predict_raw(TABLE))
    close(from_json(to_json(model))[0].predict_raw(TABLE), model.predict_raw(TABLE))
    np.testing.assert_array_equal(
        booster.predict(matrix(TABLE), pred_leaf=True), model.apply(TABLE)
    )

    early = replace(model, best_iteration=2)
    close(served(to_json(early)).predict(matrix(TABLE)), early.predict_raw(TABLE))
    none = replace(model, best_iteration=-1)
    close(served(to_json(none)).predict(matrix(TABLE)), none.predict_raw(TABLE))
    close(from_json(to_json(none))[0].predict_raw(TABLE), none.predict_raw(TABLE))
    floats = replace(
        model.spec.schema, categories=(*model.spec.schema.categories[:2], (0.5, 1.5, 2.5))
    )
    with pytest.raises(ValueError, match=r"'shop'.*text or int64"):
        to_json(replace(model, spec=replace(model.spec, schema=floats)))


def test_a_margin_adds_to_the_exported_intercept():
    model = fit(X)
    model = replace(model, spec=replace(model.spec, needs_margin=True))
    found = served(to_json(model)).predict(matrix(X, base_margin=SIGNAL))
    close(found, model.predict_raw(X, base_margin=SIGNAL))


def test_columns_that_float32_would_change_are_named():
    close(served(to_json(fit(X), X=X)).predict(matrix(X)), fit(X).predict_raw(X))
    fine, large = X.copy(), X.copy()
    fine[:, 1], large[:, 1] = 1 + X[:, 1] * 1e-9, 1e9 + (X[:, 1] > 0)
    for rows in (fine, large):
        model = fit(rows, np.nan_to_num(X[:, 1]))
        with pytest.raises(ValueError, match=r"'f1' is split at.*float32"):
            to_json(model)
        with pytest.raises(ValueError, match=r"'f1' changes the score of row.*float32"):
            to_json(model, X=rows)

    large[:, 1] = 1e9 + 1001 * (X[:, 1] > 0)  # suspect, but its rows clear it
    model = fit(large)
    close(served(to_json(model, X=large)).predict(matrix(large)), model.predict_raw(large))
    with pytest.raises(ValueError, match=r"'f.' changes.*sparse"):
        to_json(fit(X), X=sparse.csr_array(X * (X > 0)))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("objective name", "reg:expectileerror", "reg:expectileerror"),
        ("gradient_booster name", "forest", "forest"),
        ("gradient_booster model iteration_indptr", [0, 1, 4], "rounds differ"),
        ("learner_model_param num_feature", "1", "feature is out of range"),
        ("learner_model_param base_score", "[NaN]", "not finite"),
    ],
)
def test_refusals_name_the_cause(path, value, message):
    damaged = document("squared")
    block, (*outer, last) = damaged["learner"], path.split()
    for key in outer:
        block = block[key]
    block[last] = value
    with pytest.raises(ValueError, match=message):
        from_json(damaged)
