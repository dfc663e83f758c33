"""`cv` against fits on each fold's own rows."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import model_selection
from sklearn.linear_model import Ridge

import jaxboost as jb
from jaxboost.boosting.fit import _run_chunk

pytestmark = pytest.mark.usefixtures("as_users_run")


N = 409  # three folds train on 272, 273 and 273 rows, either side of a padded size
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
Y = X[:, 0] + np.sin(3 * X[:, 1]) + rng.normal(size=N)
LINEAR = {"booster": "gblinear", "learning_rate": 1, "n_estimators": 20, "verbose": 0}


def squared(pred, y):
    return (pred - y) ** 2 / 2


def test_arrays_follow_their_rows():
    def scaled(pred, y, unit):
        return squared(pred * unit, y)

    weight, margin, unit = np.random.default_rng(1).uniform(0.5, 2, (3, N))

    def data(rows):
        parts = {"weight": weight[rows], "base_margin": margin[rows]}
        return jb.Data(X[rows], Y[rows], extras={"unit": unit[rows]}, **parts)

    result = jb.cv(scaled, data(slice(None)), cv=4, n_estimators=5, score_train=True, verbose=0)
    for i, (train, held) in enumerate(result.splits):
        evals = {"train": data(train), "valid": data(held)}
        alone = jb.fit(scaled, data(train), evals=evals, n_estimators=5, verbose=0)
        assert_allclose(result.predictions[held], alone.predict(data(held)))
        for name in evals:
            assert_allclose(result.fold_history[name]["loss"][i], alone.history[name]["loss"])
    assert_array_equal(np.sort(np.concatenate([held for _, held in result.splits])), np.arange(N))


def test_folds_share_one_program_and_stop_on_their_mean():
    programs = _run_chunk.programs.cache_info().misses
    full = jb.cv(squared, X, Y, cv=3, verbose=0)
    assert _run_chunk.programs.cache_info().misses <= programs + 1
    curves, seen = full.fold_history["valid"]["loss"], []
    assert len(set(curves.argmin(axis=1))) > 1

    result = jb.cv(squared, X, Y, cv=3, early_stopping_rounds=15, callbacks=seen.append, verbose=0)
    best = curves.mean(axis=0).argmin()
    assert result.best_iteration == best
    assert_allclose(result.history["valid"]["loss"], curves.mean(axis=0)[: best + 16], rtol=1e-6)
    assert [p.values["valid"]["loss"] for p in seen] == result.history["valid"]["loss"].tolist()
    for model, whole, (_, held) in zip(result.models, full.models, full.splits, strict=True):
        assert (model.best_iteration, model.n_rounds) == (best, best + 16)
        assert_allclose(result.predictions[held], whole.predict(X[held], n_rounds=int(best) + 1))


def test_a_maximised_metric_drives_the_stop():
    metric = jb.Metric(lambda pred, y: -abs(pred - y / 2).mean(), maximize=True, name="near")
    settings = LINEAR | {"learning_rate": 0.1, "eval_metric": metric, "early_stopping_rounds": 3}
    result = jb.cv(squared, X[:400], Y[:400], **settings)
    curve = result.history["valid"]["near"]
    assert 0 < result.best_iteration == curve.argmax() == len(curve) - 4


@pytest.mark.parametrize(
    "form",
    [np.asarray, jnp.asarray, sparse.coo_array, pd.DataFrame, pl.DataFrame, pa.table],
)
def test_every_input_matches_cross_val_predict(form):
    table = form in (pd.DataFrame, pl.DataFrame, pa.table)
    features = form(dict(zip("abcd", X.T, strict=True)) if table else X)
    folds = model_selection.KFold(4, shuffle=True, random_state=0)
    expected = model_selection.cross_val_predict(Ridge(0), X, Y, cv=folds)
    assert_allclose(
        jb.cv(squared, features, Y, cv=folds, **LINEAR).predictions, expected, atol=1e-3
    )


def test_rows_held_out_never_or_twice():
    rows = np.arange(N)
    pairs = [(rows[100:], rows[:60]), (rows < 40, (rows >= 40) & (rows < 80))]
    result = jb.cv(squared, X, Y, cv=iter(pairs), **LINEAR)
    a, b = (model.predict(X) for model in result.models)
    expected = np.select([rows < 40, rows < 60, rows < 80], [a, (a + b) / 2, b], np.nan)
    assert_allclose(result.predictions, expected)


def test_groups_stay_whole_and_the_seed_shuffles_them():
    group = np.random.default_rng(2).integers(40, size=N).astype(str)
    first, second = (
        jb.cv(squared, X, Y, cv=4, group=group, random_state=seed, **LINEAR) for seed in (0, 1)
    )
    by_splitter = jb.cv(squared, X, Y, cv=model_selection.GroupKFold(4), group=group, **LINEAR)
    for train, held in first.splits + by_splitter.splits:
        assert not set(group[train]) & set(group[held])
    assert set(first.splits[0][1]) != set(second.splits[0][1])


def test_a_class_and_a_category_that_one_fold_lacks():
    table = pd.DataFrame({"x": X[:200, 0], "town": ["rare"] + ["a", "b"] * 99 + ["a"]})
    y = (table.town == "a") + 2 * (table.town == "rare")
    result = jb.cv("softmax", table, y, cv=2, n_estimators=20, verbose=0)
    assert result.predictions.shape == (200, 3)
    assert_array_equal(result.predictions.argmax(axis=1)[1:], y[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cv": 1}, "from 2 to the number of rows"),
        ({"cv": 3, "group": np.arange(N) % 2}, "number of groups, 2"),
        ({"cv": "kfold"}, "a scikit-learn splitter"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0], [N])]}, "row positions"),
        ({"cv": [([0], [])]}, "at least one"),
        ({"evals": {}}, "Drop evals"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.cv(squared, X, Y, **arguments)
