"""The recipes of docs/classical.md, run as written, against scikit-learn and XGBoost."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import ensemble
from sklearn.linear_model import Lasso
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxboost as jb
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


DEEP = {"max_depth": 8, "min_samples_leaf": 5, "random_state": 0}


@pytest.fixture(scope="module")
def page():
    text, names = (ROOT / "docs/classical.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    return SimpleNamespace(**names)


def held_out_loss(page, loss, model):
    return float(loss(model.predict(page.X_valid), page.y_valid).mean())


def test_unpruned_tree_is_cart(page):
    rival = DecisionTreeRegressor(**DEEP).fit(page.X, page.y)
    assert_allclose(page.trees[0].predict(page.X), rival.predict(page.X), atol=1e-4)


def test_pruning_is_xgboosts(page):
    settings = {"n_estimators": 1, "learning_rate": 1, "max_depth": 8, "min_child_weight": 5}
    for gamma, tree in zip(page.gammas, page.trees, strict=True):
        rival = xgboost.XGBRegressor(tree_method="exact", reg_lambda=0, gamma=gamma, **settings)
        rival.fit(page.X, page.y)
        assert_allclose(tree.predict(page.X), rival.predict(page.X), atol=1e-4)
    assert len(page.trees[-1].forest.nodes.left) < len(page.trees[0].forest.nodes.left)


def test_bagged_trees_are_scikit_learns(page):
    for count, tree in zip(page.counts, page.bag, strict=True):
        rival, drawn = DecisionTreeRegressor(**DEEP).fit(page.X, page.y, count), page.X[count > 0]
        assert_allclose(tree.predict(drawn), rival.predict(drawn), atol=1e-4)
    single = held_out_loss(page, page.squared, page.tree)
    assert page.squared(page.bagged, page.y_valid).mean() < single


def test_forest_is_as_good_as_scikit_learns(page):
    rival = ensemble.RandomForestRegressor(max_features=0.5, **DEEP).fit(page.X, page.y)
    ours, theirs = (held_out_loss(page, page.squared, model) for model in (page.forest, rival))
    assert ours == pytest.approx(theirs, rel=0.05)


def test_l2boosting(page):
    rival = ensemble.GradientBoostingRegressor(n_estimators=50, max_depth=2, random_state=0)
    rival.fit(page.X, page.y)
    assert_allclose(page.l2boost.predict(page.X), rival.predict(page.X), atol=1e-4)


def test_logitboost_is_least_squares_on_the_working_response(page):
    score = np.zeros(len(page.y))
    for _ in range(page.logitboost.n_rounds):
        p = special.expit(score)
        response, weight = (page.label - p) / (p * (1 - p)), p * (1 - p)
        score += DecisionTreeRegressor(max_depth=1).fit(page.X, response, weight).predict(page.X)
    assert_allclose(page.logitboost.predict_raw(page.X), score, atol=1e-3)


def test_friedmans_boosting(page):
    # An even number of rows has a range of medians, so the two paths part.
    rival = ensemble.GradientBoostingRegressor(loss="absolute_error", max_depth=2, random_state=0)
    rival.fit(page.X, page.y)
    ours, theirs = (held_out_loss(page, page.absolute, model) for model in (page.friedman, rival))
    assert ours == pytest.approx(theirs, rel=0.05)

    start, settings = np.median(page.y), page.plain | {"step": "gradient", "max_depth": 2}
    first = jb.fit(
        page.absolute, page.X, page.y, n_estimators=1, learning_rate=1, base_score=start, **settings
    )
    leaf = DecisionTreeRegressor(max_depth=2).fit(page.X, np.sign(page.y - start)).apply(page.X)
    for rows in leaf == np.unique(leaf)[:, None]:
        (value,) = np.unique(first.predict(page.X[rows]))
        low, high = (np.quantile(page.y[rows], 0.5, method=m) for m in ("lower", "higher"))
        assert low - 1e-3 <= value <= high + 1e-3


def test_lasso(page):
    rival = Lasso(0.1, tol=1e-8).fit(page.X.astype(float), page.y)
    assert_allclose(page.raw, rival.predict(page.X_valid), atol=1e-3)


def assert_same_adaboost(ours, rival, X):
    assert_allclose(ours.errors, rival.estimator_errors_, rtol=1e-6)
    assert_allclose(ours.weights, rival.estimator_weights_, rtol=1e-6)
    assert_array_equal(ours.predict(X), rival.predict(X))
    assert_array_equal(ours.predict(X, n_rounds=3), list(rival.staged_predict(X))[2])


def test_binary_adaboost(page, tmp_path):
    rival = ensemble.AdaBoostClassifier(n_estimators=30, random_state=0).fit(page.X, page.label)
    assert_same_adaboost(page.ada, rival, page.X_valid)
    page.ada.model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model").predict(page.X).argmax(1), rival.predict(page.X))


def test_multiclass_adaboost(page):
    X, y = page.X, np.digitize(page.y, np.quantile(page.y, [1 / 3, 2 / 3]))
    weight, shared = np.linspace(1, 3, len(y)), {"n_estimators": 20, "learning_rate": 0.7}
    stump = DecisionTreeClassifier(max_depth=2)
    rival = ensemble.AdaBoostClassifier(stump, random_state=0, **shared).fit(X, y, weight)
    settings = {"max_depth": 2, "tree_method": "exact", "weight": weight}
    assert_same_adaboost(jb.adaboost(X, y, algorithm="SAMME", **settings, **shared), rival, X)

    original, share = jb.adaboost(X, y, n_estimators=5, **settings), weight / weight.sum()
    for error, vote in zip(original.errors, original.weights, strict=True):
        wrong = stump.fit(X, y, share).predict(X) != y
        assert error == pytest.approx(share[wrong].sum())
        assert vote == pytest.approx(np.log((1 - error) / error))
        share = np.where(wrong, share / error, share / (1 - error)) / 2
    assert len(original.errors) > 1


def test_adaboost_stops_at_perfect_and_useless_learners(page):
    X, y = page.X, (page.X[:, 0] > 0.5).astype(int)
    perfect = jb.adaboost(X, y, tree_method="exact")
    assert perfect.errors.tolist() == [0]
    assert_array_equal(perfect.predict(X), y)
    with pytest.raises(ValueError, match=r"first learner's error is 0\.5"):
        jb.adaboost(np.vstack([X[:200], X[:200]]), np.arange(400) // 200, tree_method="exact")
    with pytest.raises(ValueError, match="no use for reg_lambda"):
        jb.adaboost(X, y, reg_lambda=1)
