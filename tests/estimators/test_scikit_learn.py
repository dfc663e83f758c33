"""The scikit-learn estimators, against `jb.fit`, scikit-learn's checks and its meta-estimators."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from joblib.externals.loky import get_reusable_executor
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier, StackingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, ndcg_score, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb
from jaxboost.config import PARAMETERS

pytestmark = pytest.mark.usefixtures("as_users_run")


# One width, one depth and at most 272 rows, so that each loss compiles once.
SMALL = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3, "verbose": 0}
rng = np.random.default_rng(0)
X = rng.normal(size=(240, 4))
Y = 2 * X[:, 0] + X[:, 1] + 0.1 * rng.normal(size=len(X))
TWO = (rng.logistic(size=len(X)) < 2 * Y - 2).astype(int)
THREE = np.digitize(Y, [-1, 1])
NAMES = np.array(["ant", "bee", "cow"])
WEIGHT = rng.integers(1, 4, len(X))
TRAIN, VALID = slice(160), slice(160, None)


EQUIVALENCE = "'auto' penalties follow the average row, and bins count rows, not weights."
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": EQUIVALENCE,
    "check_sample_weight_equivalence_on_sparse_data": EQUIVALENCE,
    "check_dtype_object": "A dict in X gets a ValueError that names its column, not a TypeError.",
}
CALL_SCORE = ["check_fit_score_takes_y", "check_pipeline_consistency"]
CHEAP = SMALL | {"step": "newton"}  # the checks use many widths, and this step compiles soonest


# The checks pass no groups, so the ranker has a loss of one row.
@parametrize_with_checks(
    [jb.Regressor(**CHEAP), jb.Classifier(**CHEAP), jb.Ranker("squared", **CHEAP)]
)
def test_scikit_learn_checks(estimator, check):
    # A mark would still run the expected failures, which compile programs of their own.
    name = check.func.__name__
    if name in EXPECTED_FAILURES:
        pytest.xfail(EXPECTED_FAILURES[name])
    if isinstance(estimator, jb.Ranker) and name in CALL_SCORE:
        pytest.xfail("Ranker.score needs group=.")
    check(estimator)


def test_importing_jaxboost_leaves_scikit_learn_out():
    script = "import sys, jaxboost; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("kind", [jb.Regressor, jb.Classifier, jb.Ranker])
def test_parameters_are_those_of_fit(kind):
    params = kind().get_params()
    assert {name: params[name] for name in PARAMETERS} == {
        name: entry.default for name, entry in PARAMETERS.items()
    }
    assert repr(kind(max_depth=2)) == f"{kind.__name__}(max_depth=2)"
    for wrong, nearest in {"max_dept": "max_depth", "eta": "learning_rate", "loss": "obj"}.items():
        with pytest.raises(TypeError, match=f"Did you mean '{nearest}"):
            kind(**{wrong: 1})
        with pytest.raises(ValueError, match=f"Did you mean '{nearest}"):
            kind().set_params(**{wrong: 1})


def test_a_subclass_swaps_the_table_and_the_training_call():
    class Other(jb.Regressor):
        _defaults: ClassVar = {"eta": 0.3, "missing": None}

        def _train(self, data, evals):
            return jb.fit("squared", data, **SMALL | {"learning_rate": self.eta})

    other = clone(Other(eta=0.5)).fit(X, Y)
    assert other.get_params() == {"eta": 0.5, "missing": None}
    assert other.get_metadata_routing().consumes("fit", ["exposure"]) == set()
    np.testing.assert_array_equal(other.predict(X), jb.fit("squared", X, Y, **SMALL).predict(X))


def test_features_reach_training_without_a_copy():
    class Spy(jb.Classifier):
        def _train(self, data, evals):
            return data

    for features in (X, np.asfortranarray(X, np.float32), sparse.csr_array(X), pd.DataFrame(X)):
        assert Spy(class_weight="balanced").fit(features, TWO).model_.X is features


def test_weights_margins_and_missing_reach_fit():
    holes, margin = np.where(X > 1.5, -9, X), X[:, 2]
    ours = jb.Regressor(missing=-9, **SMALL).fit(holes, Y, WEIGHT, base_margin=margin)
    plain = jb.fit("squared", holes, Y, weight=WEIGHT, base_margin=margin, missing=-9, **SMALL)
    expected = plain.predict(holes, base_margin=margin)
    np.testing.assert_array_equal(ours.predict(holes, base_margin=margin), expected)
    assert ours.score(holes, Y, base_margin=margin) == r2_score(Y, expected)


def test_weights_repeat_rows_once_penalties_are_numbers():
    penalties = {"reg_lambda": 1, "min_child_weight": 1, "path_smooth": 0, "random_strength": 0}
    estimator = jb.Regressor(**penalties, **SMALL)
    x, y, weight = X[:80], Y[:80], WEIGHT[:80]
    repeated = clone(estimator).fit(x.repeat(weight, 0), y.repeat(weight))
    np.testing.assert_allclose(
        estimator.fit(x, y, weight).predict(x), repeated.predict(x), atol=1e-4
    )


def test_class_weights_go_by_label_and_multiply_sample_weights():
    labels = NAMES[TWO]
    for class_weight, given, expected in [
        ({"bee": 5}, WEIGHT, WEIGHT * (1 + 4 * TWO)),
        ("balanced", None, compute_sample_weight("balanced", labels)),
    ]:
        ours = jb.Classifier(class_weight=class_weight, **SMALL).fit(X, labels, given)
        plain = jb.fit("logistic", X, TWO, weight=expected, **SMALL)
        np.testing.assert_allclose(ours.predict_proba(X)[:, 1], plain.predict(X), atol=1e-6)


def focal(pred, y):
    log_p = jax.nn.log_sigmoid((2 * y - 1) * pred)
    return -((1 - jnp.exp(log_p)) ** 2) * log_p


@pytest.mark.parametrize(
    ("objective", "y"),
    [
        (lambda pred, y: jax.nn.softplus(pred) - y * pred, TWO),
        (focal, TWO),
        (lambda pred, y: -jax.nn.log_softmax(pred)[y], TWO),
        (lambda pred, y: -jax.nn.log_softmax(pred)[y], THREE),
    ],
    ids=["logistic", "focal", "softmax of two", "softmax"],
)
def test_a_plain_function_gives_probabilities_also_after_pickling(objective, y, tmp_path):
    fitted = jb.Classifier(objective, **SMALL).fit(X[TRAIN], NAMES[y[TRAIN]])
    copy = pickle.loads(pickle.dumps(fitted))
    p, raw = copy.predict_proba(X), copy.decision_function(X)
    np.testing.assert_array_equal(p, fitted.predict_proba(X))
    expected = softmax(raw, axis=1) if raw.ndim == 2 else expit(np.column_stack([-raw, raw]))
    np.testing.assert_allclose(p, expected, atol=1e-12)
    constant = np.tile(np.bincount(y) / len(y), (len(y), 1))
    assert log_loss(y[VALID], p[VALID]) < 0.8 * log_loss(y[VALID], constant[VALID])
    np.testing.assert_array_equal(copy.predict(X), NAMES[p.argmax(axis=1)])

    copy.model_.save(tmp_path / "model")  # the link is still known by name
    loaded = jb.load(tmp_path / "model").predict(X).reshape(len(X), -1)
    np.testing.assert_allclose(loaded[:, -1], p[:, -1], atol=1e-6)
    np.testing.assert_array_equal(clone(copy).fit(X[TRAIN], y[TRAIN]).predict_proba(X), p)


@pytest.mark.parametrize(
    ("objective", "y", "message"),
    [
        ("squared", TWO, "not the log-odds"),
        (lambda pred, y: jax.nn.softplus(-y * pred), TWO, r"2 \* y - 1"),
        ("poisson", TWO, "do not lie from 0 to 1"),
        (jb.Loss(focal, link=jnp.tanh), TWO, "do not lie from 0 to 1"),
        ("multi_quantile", TWO, "2 classes, and it gives 3"),
        (focal, THREE, "y has 3 classes"),
    ],
)
def test_a_loss_that_cannot_give_probabilities_is_refused(objective, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.Classifier(objective, **SMALL).fit(X, y)


def test_ordered_classes_have_a_score_each():
    fitted = clone(jb.Classifier(jb.losses.ordinal, **SMALL)).fit(X, THREE)
    assert fitted.objective is jb.losses.ordinal
    np.testing.assert_allclose(np.exp(fitted.decision_function(X)), fitted.predict_proba(X))
    assert fitted.score(X, THREE) > 0.9


def test_every_form_of_eval_set_stops_where_fit_does():
    params = SMALL | {"n_estimators": 200, "early_stopping_rounds": 3}
    scaled, labels = StandardScaler().fit(X[TRAIN]).transform(X), NAMES[TWO]
    valid = jb.Data(scaled[VALID], TWO[VALID])
    plain = jb.fit("logistic", scaled[TRAIN], TWO[TRAIN], evals={"valid": valid}, **params)
    assert plain.n_rounds < 200
    pair, estimator = (scaled[VALID], labels[VALID]), jb.Classifier(**params)
    for eval_set, name in [([pair], "validation_0"), (pair, "validation_0"), ({"a": pair}, "a")]:
        estimator.fit(scaled[TRAIN], labels[TRAIN], eval_set=eval_set)
        assert estimator.best_iteration_ == plain.best_iteration
        np.testing.assert_array_equal(
            estimator.evals_result_[name]["loss"], plain.history["valid"]["loss"]
        )

    weighted = [(*pair, {"sample_weight": WEIGHT[VALID]})]
    estimator.fit(scaled[TRAIN], labels[TRAIN], eval_set=weighted)
    expected = log_loss(pair[1], estimator.predict_proba(pair[0]), sample_weight=WEIGHT[VALID])
    assert min(estimator.evals_result_["validation_0"]["loss"]) == pytest.approx(expected, rel=1e-4)

    estimator.fit(scaled[TRAIN], TWO[TRAIN], eval_set=[valid])
    assert estimator.best_iteration_ == plain.best_iteration

    with sklearn.config_context(enable_metadata_routing=True):
        last = estimator.set_fit_request(X_val=True, y_val=True)
        pipeline = Pipeline([("scale", StandardScaler()), ("a", last)], transform_input=["X_val"])
        pipeline.fit(X[TRAIN], labels[TRAIN], X_val=X[VALID], y_val=labels[VALID])
        last = pickle.loads(pickle.dumps(pipeline))[-1]
    np.testing.assert_array_equal(
        last.evals_result_["validation"]["loss"], plain.history["valid"]["loss"]
    )


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        (NAMES[TWO], {"eval_set": [(X, NAMES[THREE])]}, "validation_0.*label 'cow'"),
        (TWO, {"eval_set": [X]}, "Each set of eval_set"),
        (TWO, {"weight": WEIGHT}, "Did you mean 'sample_weight'"),
        (TWO, {"sample_weights": WEIGHT}, "'sample_weights'"),
        (TWO, {"early_stopping_rounds": 5}, "is a parameter"),
        (np.array(["a", None] * 120), {}, "missing labels"),
        (np.zeros(240), {}, "one class"),
    ],
)
def test_a_mistake_in_fit_is_named_and_leaves_no_model(y, arguments, message):
    estimator = jb.Classifier(**SMALL).fit(X, TWO)
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, y, **arguments)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_a_table_keeps_its_categories_and_selects_its_features():
    table = pd.DataFrame({"animal": NAMES[THREE], "b": X[:, 2], "c": X[:, 3], "d": X[:, 1]})
    y = (THREE == 1) + X[:, 2]
    fitted = jb.Regressor(**SMALL).fit(table, y)
    plain = jb.fit("squared", table, y, **SMALL)
    np.testing.assert_array_equal(fitted.predict(table), plain.predict(table))
    assert (list(fitted.feature_names_in_), fitted.n_features_in_) == (list(table), 4)
    selector = SelectFromModel(fitted, prefit=True, threshold=0.05)
    assert list(table.columns[selector.get_support()]) == ["animal", "b"]
    counts = plain.importances("weight")
    fitted.set_params(importance_type="weight")
    np.testing.assert_allclose(fitted.feature_importances_, counts / counts.sum())
    assert not hasattr(fitted, "coef_")
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(table.rename(columns={"b": "z"}))


def test_the_linear_booster_has_the_coefficients_of_least_squares():
    params = {"booster": "gblinear", "reg_lambda": 0, "learning_rate": 0.5, "verbose": 0}
    ours, exact = jb.Regressor(**params).fit(X, Y), LinearRegression().fit(X, Y)
    np.testing.assert_allclose(ours.coef_, exact.coef_, atol=1e-3)
    assert ours.intercept_ == pytest.approx(exact.intercept_, abs=1e-3)
    assert not hasattr(ours, "feature_importances_")
    assert SelectFromModel(ours, prefit=True, threshold=0.5).transform(X).shape == (len(X), 2)


def test_routing_splits_extras_with_their_rows():
    exposure = np.random.default_rng(1).uniform(0.2, 5, len(X))
    counts = np.random.default_rng(2).poisson(exposure * np.exp(X[:, 0]))
    loss = jb.Loss(
        lambda pred, y, exposure: exposure * jnp.exp(pred) - y * pred,
        link=lambda pred, exposure: exposure * jnp.exp(pred),
    )
    folds, expected = list(KFold(2, shuffle=True, random_state=0).split(X)), []
    for a, b in folds:
        model = jb.fit(loss, X[a], counts[a], extras={"exposure": exposure[a]}, **SMALL)
        expected.append(r2_score(counts[b], model.predict(X[b], extras={"exposure": exposure[b]})))
    with sklearn.config_context(enable_metadata_routing=True):
        by_name = make_pipeline("passthrough", jb.Regressor(loss, **SMALL))
        by_table = clone(by_name[-1]).set_fit_request(extras=True).set_score_request(extras=True)
        for estimator, params in [
            (by_name, {"exposure": exposure}),
            (by_table, {"extras": pd.DataFrame({"exposure": exposure})}),
        ]:
            result = cross_validate(estimator, X, counts, cv=folds, params=params)
            np.testing.assert_allclose(result["test_score"], expected, rtol=1e-6)


def test_a_ranker_gets_its_groups_by_routing_and_scores_ndcg():
    group = np.arange(len(X)) % 20
    folds = list(GroupKFold(2).split(X, groups=group))

    def listwise(pred, y, mask):
        return -jnp.sum(y * jax.nn.log_softmax(jnp.where(mask, pred, -1e9)), where=mask)

    for ranker in (jb.Ranker(**SMALL), jb.Ranker(listwise, **SMALL)):
        with sklearn.config_context(enable_metadata_routing=True):
            result = cross_validate(
                ranker, X, THREE, cv=folds, params={"group": group}, return_estimator=True
            )
        fitted, rows = result["estimator"][0], folds[0][1]
        by_group = rows[np.argsort(group[rows], kind="stable")].reshape(10, 12)
        expected = ndcg_score(2 ** THREE[by_group] - 1, fitted.predict(X)[by_group], k=10)
        assert result["test_score"][0] == pytest.approx(expected, rel=1e-5)
        assert expected > 0.9
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        fitted.score(X, THREE)


def test_stacking_and_bagging():
    base, labels = jb.Classifier(**SMALL), NAMES[TWO]
    for ensemble in (
        StackingClassifier([("trees", base)], LogisticRegression(), cv=2),
        BaggingClassifier(base, n_estimators=3, random_state=0),
    ):
        assert ensemble.fit(X[TRAIN], labels[TRAIN]).score(X[VALID], labels[VALID]) > 0.8


def test_threads_and_processes_give_the_same_models_as_alone():
    estimator = jb.Classifier(lambda pred, y: jax.nn.softplus(pred) - y * pred, **SMALL)
    rates = [0.1, 0.2, 0.4, 0.8]

    def fit(rate):
        return clone(estimator).set_params(learning_rate=rate).fit(X, TWO).predict_proba(X)

    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(fit, rates)), list(map(fit, rates)))

    def search(n_jobs):
        grid = {"classifier__learning_rate": rates}
        pipeline = make_pipeline(StandardScaler(), estimator)
        options = {"scoring": "neg_log_loss", "cv": 2, "error_score": "raise", "n_jobs": n_jobs}
        return GridSearchCV(pipeline, grid, **options).fit(X, TWO).cv_results_["mean_test_score"]

    try:
        np.testing.assert_array_equal(search(2), search(1))
    finally:
        get_reusable_executor().shutdown()


def test_a_clone_keeps_its_mesh():
    mesh = jax.make_mesh((1,), ("rows",))
    assert clone(jb.Regressor(mesh=mesh)).get_params()["mesh"] == mesh


def test_an_index_that_arrow_has_stored_is_no_feature():
    frame = pd.DataFrame({"x": np.arange(30.0)}).query("x % 7 != 2")
    stored = pa.Table.from_pandas(frame)
    assert stored.num_columns == 2
    model = jb.Regressor(n_estimators=2, verbose=0).fit(stored, frame["x"])
    assert model.feature_names_in_.tolist() == ["x"]
    assert model.predict(stored).tolist() == model.predict(frame).tolist()
