"""What must hold for any table, loss and parameters.

`JAXBOOST_RECIPES=100` adds 100 random recipes, of about twenty seconds each. To have Numba check
every index too, give it a cache of its own, as it would otherwise load the unchecked kernels:

    JAXBOOST_RECIPES=100 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) \\
        pytest tests/boosting/test_properties.py tests/model/test_damaged_models.py
"""

import os
import pickle
import sys
from functools import cached_property

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.kernels import choose_kernels
from tests.support.naive import assert_same_trees, paths, trees
from tests.support.random_fits import Recipe, draw, random_recipe

ROUNDS, DRAWS = 3, 8
RECIPES = {
    "dense": Recipe("logistic", "float32", 17_000, (2, 2, 3, 11, 3000, 3000), monotone=True),
    "sparse": Recipe(
        "absolute",
        "sparse",
        1000,
        (2, 3, 11, 11, 100),
        static={"tree_method": "exact", "max_depth": 8},
        optional=("colsample_bynode",),
        monotone=True,
    ),
    "table": Recipe(
        "softmax",
        "table",
        9000,
        (11, 100, 3000),
        (2, 40),
        static={"step": "newton", "grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        optional=("subsample", "min_child_samples", "reg_lambda"),
        interactions=True,
    ),
} | {f"seed {s}": random_recipe(s) for s in range(int(os.environ.get("JAXBOOST_RECIPES", 0)))}


class Fit:
    def __init__(self, recipe, seed):
        self.recipe = recipe
        self.loss, self.data, self.params = draw(recipe, seed)

    def train(self, **options):
        """The model, and the scores that training reached."""
        evals, rounds = {"train": self.data}, []
        training = jb.init(self.loss, self.data, evals=evals, **self.params, **options)
        for _ in range(ROUNDS):
            training, outcome = jb.step(training)
            rounds.append(jax.device_get(outcome))
        return training.model(rounds), np.asarray(training.scores)

    @cached_property
    def numba(self):
        return self.train(kernels="numba", n_jobs=1)

    @cached_property
    def xla(self):
        return self.train(kernels="xla")


@pytest.fixture(scope="module", params=RECIPES)
def fits(request):
    return [Fit(RECIPES[request.param], seed) for seed in range(DRAWS)]


def test_predictions_are_the_scores_that_training_reached(fits):
    for fit in fits:
        for model, scores in (fit.numba, fit.xla):
            assert np.isfinite(scores).all()
            size = max(np.abs(scores).max(), np.abs(model.forest.nodes.value).max())
            assert_allclose(model.predict_raw(fit.data), scores, rtol=0, atol=1e-6 * size)


def splits(model, tree):
    """Each split's node, test and gain, in the order in which they were made."""
    inner = np.flatnonzero(tree.left)
    for i in inner[np.argsort(tree.left[inner])]:
        categories = (
            model.forest.category_sets[tree.category_set[i]].tolist()
            if tree.category_set[i] >= 0
            else ()
        )
        yield i, (tree.feature[i], tree.threshold[i], categories), tree.gain[i]
    yield None, None, 0.0


def count_equal_trees(fit, model, other):
    """Models may part only where two splits tie, or where one is barely worth making."""
    leaves, others = (m.apply(fit.data, n_rounds=ROUNDS).T for m in (model, other))
    for count, (tree, twin) in enumerate(zip(trees(model), trees(other), strict=True)):
        rounding = 1e-4 * max(tree.gain.max(), twin.gain.max(), 1e-2)
        for ours, theirs in zip(splits(model, tree), splits(other, twin), strict=False):
            tied = np.isclose(ours[2], theirs[2], rtol=1e-2, atol=rounding)
            if ours[0] != theirs[0]:
                least = min(split[2] for split in (ours, theirs) if split[0] is not None)
                tied |= least <= 1.01 * fit.params["gamma"] + rounding
            assert tied, (count, ours, theirs)
            if ours[:2] != theirs[:2]:
                return count
        if (leaves[count] != others[count]).any():  # missing values were a tie
            return count
        assert_allclose(tree.value, twin.value, atol=2e-2 * np.abs(tree.value).max() + 1e-5)
    return count + 1


def test_the_kernels_agree(fits):
    for fit in fits:
        model, other = fit.numba[0], fit.xla[0]
        if count_equal_trees(fit, model, other) == len(model.forest.root):
            losses = (m.history["train"]["loss"] for m in (model, other))
            assert_allclose(*losses, rtol=1e-2)


def test_threads_do_not_change_the_model(fits):
    for fit in fits:
        model, scores = fit.numba
        threaded, threaded_scores = fit.train(kernels="numba", n_jobs=3)
        assert_same_trees(threaded, model)
        assert_array_equal(threaded_scores, scores)
        assert_array_equal(threaded.predict(fit.data), model.predict(fit.data))


def test_saving_and_pickling_change_nothing(fits, tmp_path):
    for fit in fits:
        model = fit.numba[0]
        model.save(tmp_path / "model")
        for copy in (jb.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            assert_array_equal(copy.predict(fit.data), model.predict(fit.data))
            assert_same_trees(copy, model)
            jax.tree.map(assert_array_equal, copy.history, model.history)


def test_explanations_add_up_to_the_score(fits):
    for fit in fits:
        model, X = fit.numba[0], fit.data.X[:200]
        raw = model.predict_raw(X)
        assert_allclose(model.shap_values(X).sum(axis=-1), raw, atol=1e-6 * np.abs(raw).max())


def along(X, feature):
    """Some rows, each at ascending values of one feature: `(rows * values, features)`."""
    table = pd.DataFrame(X.toarray() if sparse.issparse(X) else X)
    values = np.unique(table.iloc[:, feature].dropna())
    values = values[values != 0][:: 1 + len(values) // 200]  # zero may mark a missing value
    grid = table.iloc[np.repeat(np.arange(10), len(values))].copy()
    grid.isetitem(feature, np.tile(values, 10))
    return (grid if isinstance(X, pd.DataFrame) else grid.to_numpy()), len(values)


def test_constraints_hold(fits):
    for fit in fits:
        params, model = fit.params, fit.numba[0]
        lists = params.get("interaction_constraints")
        for tree in trees(model):
            found = paths(tree)
            assert max(map(len, found)) <= (params.get("max_depth", 6) or np.inf)
            assert len(found) <= (params.get("max_leaves") or np.inf)
            limit = params["learning_rate"] * (params["max_delta_step"] or np.inf)
            assert np.abs(tree.value).max() <= limit * (1 + 1e-5)
            for used in map(set, found if lists else ()):
                assert len(used) <= 1 or any(used <= set(allowed) for allowed in lists)
        for leaf in model.apply(fit.data)[fit.data.weight > 0].T:
            counts = np.unique(leaf, return_counts=True)[1]
            assert len(counts) == 1 or counts.min() >= params.get("min_child_samples", 1)
        for feature, sign in params.get("monotone_constraints", {}).items():
            grid, length = along(fit.data.X, feature)
            if length:
                rises = np.diff(model.predict_raw(grid).reshape(10, length, -1), axis=1)
                assert (sign * rises >= 0).all()


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="Numba checks no bounds")
def test_the_bounds_check_sees_into_a_task(monkeypatch):
    """A task cannot raise. Python reports its error as unraisable, which fails a test."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda found: errors.append(found.exc_type))
    leaf, values = np.array([0, 1, 2], np.int32), np.ones((1, 3), np.float32)
    jax.block_until_ready(choose_kernels("numba", 1).leaf_sums(leaf, (values,), n_nodes=2))
    assert errors == [IndexError], "The kernels are unchecked: set NUMBA_CACHE_DIR to a new folder."
