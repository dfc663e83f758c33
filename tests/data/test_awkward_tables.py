"""Awkward tables, each of a kind that has broken other boosting libraries."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost import xgb
from tests.support.naive import assert_same_trees

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 2))
Y = X[:, 0] + RNG.normal(size=240) / 10
CATEGORIES = np.tile(["a", "b", "c", None], 60)
TABLE = pd.DataFrame({"category": CATEGORIES, "x": X[:, 0]})
BY_CATEGORY = np.tile([1.0, 5.0, 2.0, 9.0], 60)


def squared(pred, y):
    return (pred - y) ** 2


def fit(X, y=None, **params):
    return jb.fit(
        squared, X, y, **{"learning_rate": 0.5, "n_estimators": 30, "verbose": 0} | params
    )


@pytest.mark.parametrize("categories", ["cba", "cb", "b"])
@pytest.mark.parametrize("as_category", [False, True])
def test_categories_match_by_value(categories, as_category):
    column = pd.Categorical(list(categories), list(categories)) if as_category else list(categories)
    found = fit(TABLE, BY_CATEGORY).predict(pd.DataFrame({"category": column, "x": 0.0}))
    assert_allclose(
        found, [BY_CATEGORY["abc".index(category)] for category in categories], atol=1e-3
    )


def test_an_unseen_category_is_missing():
    model = fit(TABLE, BY_CATEGORY)
    found = model.predict(pd.DataFrame({"category": ["A", "bb", None], "x": 0.0}))
    assert_allclose(found, [1, 9, 9], atol=1e-3)


def test_a_fold_may_hold_only_new_categories():
    shop = np.arange(240) // 12
    table = pd.DataFrame({"shop": pd.Categorical(shop), "x": X[:, 0]})
    result = jb.cv(squared, table, Y, group=shop, cv=2, verbose=0)
    held_out = table.iloc[result.splits[0][1]]
    expected = result.models[0].predict(held_out.assign(shop=None))
    assert_array_equal(result.predictions[held_out.index], expected)
    with pytest.raises(ValueError, match="Column 'shop' of X holds"):
        result.models[0].predict(held_out)


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, sparse.csr_array, pd.DataFrame])
def test_data_that_is_changed_in_place_is_binned_again(form):
    data = jb.Data(form(X.copy()), Y)
    fit(data)
    data.X *= -1
    assert_same_trees(fit(data), fit(form(-X), Y))


def test_data_that_has_gained_rows_is_refused():
    data = jb.Data(TABLE.copy(), Y)
    data.X.loc[240] = ["a", 0.0]
    with pytest.raises(ValueError, match=r"had 240 rows .* now has 241"):
        fit(data)


@pytest.mark.parametrize("rate", [2, 2.5, [0.1] * 29 + [3], lambda round: round / 10])
def test_a_rate_that_cannot_converge_is_refused(rate):
    with pytest.raises(ValueError, match="learning_rate must be below 2"):
        fit(X, Y, learning_rate=rate)


def test_every_way_to_train_refuses_such_a_rate():
    with pytest.raises(ValueError, match="learning_rate must be below 2"):
        jb.step(jb.init(squared, X, Y), learning_rate=2.5)
    with pytest.raises(ValueError, match="learning_rate must be below 2"):
        xgb.train({"eta": 2.5}, xgb.DMatrix(X, Y))


def test_columns_match_by_name():
    model = fit(TABLE, BY_CATEGORY + Y)
    assert_array_equal(
        model.predict(TABLE.assign(new=1)[["new", "x", "category"]]), model.predict(TABLE)
    )
    for table in (TABLE[["category"]], TABLE.rename(columns={"x": "z"})):
        with pytest.raises(ValueError, match="lacks 'x'"):
            model.predict(table)


COUNT = np.arange(100)


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
@pytest.mark.parametrize(
    "column",
    [
        pytest.param(1.7e9 + COUNT, id="float64"),
        pytest.param(2**24 + 1 + COUNT, id="ids"),
        pytest.param(pd.Timestamp("2024-01-01") + pd.to_timedelta(COUNT, "ms"), id="datetime"),
        pytest.param(COUNT >= 50, id="boolean"),
        pytest.param(pd.array([None, *(2**40 + COUNT[1:])], "Int64"), id="nullable"),
        pytest.param(pd.array([False] * 50 + [None] * 50, "boolean"), id="nullable boolean"),
    ],
)
def test_no_column_loses_its_precision(column, tree_method, tmp_path):
    table, y = pd.DataFrame({"x": column}), 1.0 * (COUNT >= 50)
    model = fit(table, y, evals={"train": (table, y)}, tree_method=tree_method)
    model.save(tmp_path / "model")
    assert_allclose(model.predict(table), y, atol=1e-4)
    assert model.history["train"]["loss"][-1] < 1e-8
    assert_array_equal(jb.load(tmp_path / "model").predict(table), model.predict(table))
    assert_array_equal(jax.jit(lambda m: m)(model).predict(table), model.predict(table))


def test_infinite_features_are_ordered_extremes():
    x, y = np.tile([-np.inf, -1, 1, np.inf, np.nan], 20)[:, None], np.tile([4.0, 0, 1, 7, 2], 20)
    assert_allclose(fit(x, y).predict(x), y, atol=1e-3)
    model = fit(X, Y)
    assert_array_equal(*(model.predict([[-far, 0], [far, 0]]) for far in (np.inf, 100)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("weight", np.nan), ("weight", np.inf), ("weight", -1), ("y", np.nan), ("y", -np.inf)],
)
def test_the_first_bad_row_is_named(name, value):
    parts = {"y": Y.copy(), "weight": np.ones(240)}
    parts[name][[17, 30]] = value
    with pytest.raises(ValueError, match=f"{name} is .* in row 17"):
        fit(X, **parts)


def test_some_row_needs_weight():
    with pytest.raises(ValueError, match="weight is zero in every row"):
        fit(X, Y, weight=np.zeros(240))


def test_a_loss_may_mask_its_labels():
    def masked(pred, y):
        return (y == y) * squared(pred, jax.numpy.nan_to_num(y))

    y = np.where(np.arange(240) % 3, 4.0 + (X[:, 0] > 0), np.nan)
    found = jb.fit(masked, X, y, verbose=0).predict(X)
    assert_allclose(found[y == y], y[y == y], atol=0.05)


@pytest.mark.parametrize(
    "y", [[1, None], [1, pd.NA], pd.array([True, None]), np.ma.array([1, 5], mask=[0, 1])]
)
def test_any_kind_of_null_target_is_nan(y):
    assert_array_equal(jb.Data(X[:2], y).y, [1, np.nan])


@pytest.mark.parametrize(
    ("features", "y", "message"),
    [
        (X[:0], Y[:0], "no rows"),
        (TABLE[:0], Y[:0], "no rows"),
        (X[:, :0], Y, "no columns"),
        (pd.DataFrame(X, columns=["a", "a"]), Y, "several columns named 'a'"),
        (X, Y[1:], "y has shape"),
        (X[:2], pd.Series(["1", "2"], dtype=object), "y must hold numbers"),
    ],
)
def test_data_that_makes_no_model_is_refused(features, y, message):
    with pytest.raises(ValueError, match=message):
        fit(features, y)


@pytest.mark.parametrize(
    "features",
    [np.ones((1, 1)), np.ones((240, 1)), np.full((240, 1), np.nan), sparse.csr_array((240, 1))],
    ids=["one row", "constant", "all missing", "nothing stored"],
)
def test_with_nothing_to_split_the_model_is_the_mean(features):
    y = Y[: features.shape[0]] + 3
    model = fit(features, y)
    assert_allclose(model.predict([[-5.0], [np.nan]]), y.mean(), rtol=1e-5)
    assert model.predict(np.zeros((0, 1))).shape == (0,)


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_is_predicted(label):
    assert_allclose(
        jb.fit("logistic", X, np.full(240, label), verbose=0).predict(X), label, atol=0.01
    )


@pytest.mark.parametrize("missing", [None, 0.0, -1.0])
@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, np.asarray])
def test_sparse_input_and_markers_equal_a_dense_table_with_nan(form, missing):
    marked = np.where(np.abs(X) < 0.7, 0, X.round(1))
    marked[::11, 0], marked[::13, 1] = np.nan, -1
    plain = np.where(marked == missing, np.nan, marked)
    model, expected = fit(form(marked), Y, missing=missing), fit(plain, Y)
    assert_same_trees(model, expected)
    assert_array_equal(model.predict(form(marked)), expected.predict(plain))
    assert_array_equal(model.predict(marked), expected.predict(plain))
