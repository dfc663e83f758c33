"""The host's two ways down the trees against a naive one, on random forests."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.data.bins import as_matrix
from jaxboost.data.schema import Schema
from jaxboost.model import predict
from jaxboost.model.spec import Spec
from jaxboost.tree.forest import Forest, Nodes, concatenate

N, FEATURES, CATEGORIES = 5003, 6, 64
POOL = np.append(np.random.default_rng(0).normal(size=900), [0.0, -0.0, np.inf, -np.inf])


def random_tree(rng, splits, width, output, categorical):
    """The last two features are the categorical ones. The newest leaf splits often, for depth."""
    size, leaves = 2 * splits + 1, [0]
    left = np.zeros(size, np.int32)
    for child in range(1, size, 2):
        left[leaves.pop(rng.choice([0, -1, rng.integers(len(leaves))]))] = child
        leaves += [child, child + 1]
    feature = rng.integers(FEATURES, size=size, dtype=np.int32) * (left > 0)
    by_category = categorical & (feature >= FEATURES - 2)
    sets = rng.integers(2**32, size=(4, 2), dtype=np.uint32)[
        rng.integers(4, size=by_category.sum())
    ]
    nodes = Nodes(
        left,
        feature,
        rng.choice(POOL, size),
        rng.random(size) < 0.5,
        np.where(by_category, by_category.cumsum() - 1, -1).astype(np.int32),
        (rng.normal(size=(size, width)) * (left == 0)[:, None]).astype(np.float32),
        *np.ones((2, size), np.float32),
    )
    return Forest(nodes, *np.array([[0], [size], [output]], np.int32), sets)


def random_forest(width, k, categorical, sizes=(0, 1, 63, 254, 255, 256, 700) * 4):
    rng = np.random.default_rng(1)
    outputs = rng.integers(k - width + 1, size=len(sizes))
    trees = zip(sizes, outputs, strict=True)
    return concatenate([random_tree(rng, s, width, o, categorical) for s, o in trees])


def random_rows(categorical, gaps):
    rng = np.random.default_rng(2)
    X = rng.choice(POOL, (N, FEATURES))  # so that many values equal a threshold
    if categorical:
        X[:, -2:] = rng.integers(-1, CATEGORIES + 3, (N, 2))
    return np.where(rng.random(X.shape) < gaps, np.nan, X)


def naive(forest, X, k, n_trees):
    nodes, scores = forest.nodes, np.zeros((k, len(X)))
    for root, output in zip(forest.root[:n_trees], forest.output, strict=False):
        at = np.full(len(X), root)
        while len(rows := np.flatnonzero(nodes.left[at])):
            node = at[rows]
            x, missing_left = X[rows, nodes.feature[node]], nodes.missing_left[node]
            right = np.where(np.isnan(x), ~missing_left, x > nodes.threshold[node])
            known = np.flatnonzero((nodes.category_set[node] >= 0) & (x >= 0) & (x < CATEGORIES))
            category, inside = x[known].astype(int), np.zeros(len(rows), bool)
            words = forest.category_sets[nodes.category_set[node[known]], category // 32]
            inside[known] = words >> category % 32 & 1
            right = np.where(nodes.category_set[node] >= 0, inside == missing_left, right)
            at[rows] = root + nodes.left[node] + right
        scores[output : output + nodes.value.shape[1]] += nodes.value[at].T
    return scores


@pytest.fixture(params=["sweep", "walk"])
def scores(request, monkeypatch):
    monkeypatch.setattr(predict, "_ROWS_WORTH_A_PLAN", 0 if request.param == "sweep" else N + 1)
    monkeypatch.delattr(predict, "walk_on_host" if request.param == "sweep" else "sweep")
    return lambda forest, X, k, n_trees, **schema: predict.HostTrees(forest).scores(
        as_matrix(X, Schema(FEATURES, **schema)), n_trees, k, threads=3
    )


@pytest.mark.parametrize(("width", "k"), [(1, 1), (1, 3), (3, 3)])
@pytest.mark.parametrize(("categorical", "gaps"), [(False, 0), (False, 0.1), (True, 0.1)])
def test_dense_rows(scores, width, k, categorical, gaps):
    forest, X = random_forest(width, k, categorical), random_rows(categorical, gaps)
    assert_array_equal(scores(forest, X, k, 26), naive(forest, X, k, 26))


@pytest.mark.parametrize("absent", [0, np.nan])
def test_sparse_rows(scores, absent):
    forest, X = random_forest(1, 1, False), random_rows(False, 0.1)
    stored = np.random.default_rng(3).random(X.shape) < 0.4
    compressed = sparse.csr_array((X[stored], np.nonzero(stored)), X.shape)
    found = scores(forest, compressed, 1, 28, absent_is_missing=absent != 0)
    assert_array_equal(found, naive(forest, np.where(stored, X, absent), 1, 28))


@pytest.mark.parametrize("sizes", [(0,), (0, 1), (3,) * 5])
def test_forests_that_leave_features_unused(scores, sizes):
    forest, X = random_forest(1, 1, False, sizes), np.nan_to_num(random_rows(False, 0))
    for given in (X, sparse.csr_array(X)):
        assert_array_equal(scores(forest, given, 1, len(sizes)), naive(forest, X, 1, len(sizes)))


def test_margin_and_link_in_batches(monkeypatch):
    monkeypatch.setattr(predict, "_BATCH_CELLS", 1000)
    forest, X = random_forest(3, 3, False), random_rows(False, 0.1)
    spec = Spec(Schema(FEATURES), jb.losses.softmax.link, 3, (0.0,) * 3, True, 1, n_jobs=3)
    model = jb.Model(forest, np.arange(3, dtype=np.float32), 27, {}, None, spec)
    margin = np.random.default_rng(4).normal(size=(N, 3))
    odds = np.exp(naive(forest, X, 3, 28).T + np.arange(3) + margin)
    found = model.predict(X, base_margin=margin)
    np.testing.assert_allclose(found, odds / odds.sum(axis=1, keepdims=True), rtol=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X, base_margin=margin), found)
