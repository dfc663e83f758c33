"""Awkward tables and runtimes, each of a kind that has broken other boosting libraries."""

import errno
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from tests.naive import assert_same_trees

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


def run_python(code, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("levels", ["cba", "cb", "b"])
@pytest.mark.parametrize("as_category", [False, True])
def test_d1_categories_match_by_value(categories, as_category):
    column = pd.Categorical(list(categories), list(categories)) if as_category else list(categories)
    found = fit(TABLE, BY_CATEGORY).predict(pd.DataFrame({"category": column, "x": 0.0}))
    assert_allclose(
        found, [BY_CATEGORY["abc".index(category)] for category in categories], atol=1e-3
    )


def test_d2_an_unseen_category_is_missing():
    model = fit(TABLE, BY_CATEGORY)
    with pytest.warns(UserWarning, match="holds 'A', which counts as missing"):
        found = model.predict(pd.DataFrame({"category": ["A", "bb", None], "x": 0.0}))
    assert_allclose(found, 9, atol=1e-3)


def test_d3_columns_match_by_name():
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
def test_d4_no_column_loses_its_precision(column, tree_method, tmp_path):
    table, y = pd.DataFrame({"x": column}), 1.0 * (COUNT >= 50)
    model = fit(table, y, evals={"train": (table, y)}, tree_method=tree_method)
    model.save(tmp_path / "model")
    assert_allclose(model.predict(table), y, atol=1e-4)
    assert model.history["train"]["loss"][-1] < 1e-8
    assert_array_equal(jb.load(tmp_path / "model").predict(table), model.predict(table))
    assert_array_equal(jax.jit(lambda m: m)(model).predict(table), model.predict(table))


def test_d5_infinite_features_are_ordered_extremes():
    x, y = np.tile([-np.inf, -1, 1, np.inf, np.nan], 20)[:, None], np.tile([4.0, 0, 1, 7, 2], 20)
    assert_allclose(fit(x, y).predict(x), y, atol=1e-3)
    model = fit(X, Y)
    assert_array_equal(*(model.predict([[-far, 0], [far, 0]]) for far in (np.inf, 100)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("weight", np.nan), ("weight", np.inf), ("weight", -1), ("y", np.nan), ("y", -np.inf)],
)
def test_d5_the_first_bad_row_is_named(name, value):
    parts = {"y": Y.copy(), "weight": np.ones(240)}
    parts[name][[17, 30]] = value
    with pytest.raises(ValueError, match=f"{name} is .* in row 17"):
        fit(X, **parts)


def test_d5_some_row_needs_weight():
    with pytest.raises(ValueError, match="weight is zero in every row"):
        fit(X, Y, weight=np.zeros(240))


def test_d5_a_loss_may_mask_its_labels():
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
def test_d6_data_that_makes_no_model_is_refused(features, y, message):
    with pytest.raises(ValueError, match=message):
        fit(features, y)


@pytest.mark.parametrize(
    "features",
    [np.ones((1, 1)), np.ones((240, 1)), np.full((240, 1), np.nan), sparse.csr_array((240, 1))],
    ids=["one row", "constant", "all missing", "nothing stored"],
)
def test_d6_with_nothing_to_split_the_model_is_the_mean(features):
    y = Y[: features.shape[0]] + 3
    model = fit(features, y)
    assert_allclose(model.predict([[-5.0], [np.nan]]), y.mean(), rtol=1e-5)
    assert model.predict(np.zeros((0, 1))).shape == (0,)


@pytest.mark.parametrize("label", [0, 1])
def test_d6_one_class_is_predicted(label):
    assert_allclose(
        jb.fit("logistic", X, np.full(240, label), verbose=0).predict(X), label, atol=0.01
    )


PEAK_MEMORY = """
    import re, numpy as np, jaxboost as jb
    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
    rng, plain = np.random.default_rng(0), dict(step="newton", base_score=0.0, verbose=0)
"""
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")


@needs_proc
def test_d7_memory_follows_the_nodes_grown():
    code = """
    import jax
    x, y = rng.normal(size=(30_000, 1)), rng.normal(size=30_000)
    for depth in (6, 16, 30):
        model = jb.fit("squared", x, y, max_depth=depth, n_estimators=200, **plain)
        stored = sum(a.nbytes for a in jax.tree.leaves(model.forest))
        print(model.forest.size.max(), stored / model.forest.size.sum(), peak())
    """
    nodes, node_bytes, mebibytes = np.loadtxt(run_python(PEAK_MEMORY + code).splitlines()).T
    assert nodes[0] < 2**7 < nodes[2] < 2 * 256
    assert node_bytes.max() < 40
    assert mebibytes[2] - mebibytes[0] < 300  # padded to its room, the forest alone takes over 400


@needs_proc
def test_a_large_sparse_matrix_trains_in_a_gibibyte():
    code = """
    from scipy import sparse
    X = sparse.random_array((100_000, 50_000), density=1e-3, format="csr", dtype="f", rng=rng)
    y = X[:, :3].sum(axis=1)
    model = jb.fit("squared", X, y, n_estimators=3, learning_rate=1.0, **plain)
    print(np.var(y - model.predict(X)) / np.var(y), peak())
    """
    unexplained, mebibytes = map(float, run_python(PEAK_MEMORY + code).split())
    assert unexplained < 0.1
    assert mebibytes < 1024


def test_d8_a_model_outlives_its_loss(tmp_path):
    power = 2
    loss = jb.Loss(lambda pred, y: (pred - y) ** power, link=lambda raw: raw * power)
    model = jb.fit(loss, X, Y, n_estimators=5, verbose=0)
    model.save(tmp_path / "model")
    np.save(tmp_path / "X.npy", X)
    code = """
    import sys, numpy as np, jaxboost as jb
    model, X = jb.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/X.npy")
    np.save(sys.argv[1] + "/raw.npy", model.predict_raw(X))
    """
    run_python(code, tmp_path)
    assert_array_equal(np.load(tmp_path / "raw.npy"), model.predict_raw(X))
    with pytest.raises(ValueError, match=r"custom link.*jb\.load\(path, link="):
        jb.load(tmp_path / "model").predict(X)
    assert_array_equal(jb.load(tmp_path / "model", link=loss.link).predict(X), model.predict(X))


def threaded_fit(seed):
    """Large enough for the kernels to use both their threads."""
    x = np.random.default_rng(seed).normal(size=(10_000, 2))
    return fit(x, np.sin(x).prod(axis=1), n_jobs=2, step="newton", base_score=0.0)


def test_d9_fits_in_threads_equal_fits_alone():
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(threaded_fit, range(6)))
    for seed, model in enumerate(models):
        assert_same_trees(model, threaded_fit(seed))


def test_d9_more_jobs_than_workers():
    code = """
    import sys, threading
    sys.path.insert(0, sys.argv[1])
    from tests.test_cases_data import test_d9_fits_in_threads_equal_fits_alone as check
    check()
    print(sum(thread.name == "jaxboost" for thread in threading.enumerate()))
    """
    root = os.path.dirname(os.path.dirname(__file__))
    assert run_python(code, root, NUMBA_NUM_THREADS="1").strip() == "0"


def test_d9_fits_under_joblib_equal_fits_alone():
    alone = [threaded_fit(seed) for seed in range(2)]
    models = joblib.Parallel(2)(joblib.delayed(threaded_fit)(seed) for seed in range(2))
    for model, expected in zip(models, alone, strict=True):
        assert_same_trees(model, expected)


def test_d10_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_up(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = fit(X, Y)
    model.save(tmp_path / "model")
    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="Could not save the model"):
        fit(X, -Y).save(tmp_path / "model")
    assert_same_trees(jb.load(tmp_path / "model"), model)
    assert os.listdir(tmp_path) == ["model"]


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
