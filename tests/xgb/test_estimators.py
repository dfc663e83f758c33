"""XGBClassifier, XGBRegressor and XGBRanker beside XGBoost's."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV

from jaxboost import xgb
from tests.support.xgb_cases import LIBRARIES, SIZES, TARGETS, WEIGHT, X

pytestmark = pytest.mark.usefixtures("as_users_run")


SMALL = {"max_depth": 3, "n_estimators": 5, "n_jobs": 1}
FRAME = pd.DataFrame(X, columns=list("abcde"))
Y, LABELS = TARGETS["real"], TARGETS["binary"]


@pytest.mark.parametrize("target", ["binary", "class"])
def test_classifiers_match_and_exchange_files(target, tmp_path):
    y, path = TARGETS[target], tmp_path / "model.json"
    options = {"sample_weight": WEIGHT, "eval_set": [(FRAME, y)], "verbose": False}
    ours, theirs = (lib.XGBClassifier(**SMALL).fit(FRAME, y, **options) for lib in LIBRARIES)
    assert_allclose(ours.predict_proba(FRAME), theirs.predict_proba(FRAME), atol=1e-5)
    assert ours.score(FRAME, y) == theirs.score(FRAME, y)
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-4)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-5)
    assert_array_equal(ours.apply(FRAME), theirs.apply(FRAME))
    assert_array_equal(ours.feature_names_in_, theirs.feature_names_in_)
    assert_array_equal(*(SelectFromModel(m, prefit=True).get_support() for m in (ours, theirs)))
    histories = (list(m.evals_result()["validation_0"].values()) for m in (ours, theirs))
    assert_allclose(*histories, rtol=1e-4)
    for source, loaded in (ours, xgboost.XGBClassifier()), (theirs, xgb.XGBClassifier()):
        source.save_model(path)
        loaded.load_model(path)
        assert_array_equal(loaded.predict(FRAME), source.predict(FRAME))


def test_text_labels_survive_a_file(tmp_path):
    labels, loaded = np.array(["no", "yes"])[LABELS], xgb.XGBClassifier()
    xgb.XGBClassifier(**SMALL).fit(X, labels).save_model(tmp_path / "model.json")
    loaded.load_model(tmp_path / "model.json")
    expected = xgboost.XGBClassifier(**SMALL).fit(X, LABELS).predict(X)
    assert_array_equal(loaded.predict(X) == "yes", expected)


def test_early_stopping_given_to_fit_predicts_from_the_best_round():
    stopping = {"eval_metric": mean_absolute_error, "early_stopping_rounds": 2}
    params, options = SMALL | {"n_estimators": 50}, {"eval_set": [(X, Y / 2)], "verbose": False}
    ours = xgb.XGBRegressor(**params).fit(X, Y, **options, **stopping)
    theirs = xgboost.XGBRegressor(**params, **stopping).fit(X, Y, **options)
    assert ours.best_iteration == theirs.best_iteration < 40
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)


def test_rankers_match():
    qid, y = np.repeat(np.arange(len(SIZES)), SIZES), TARGETS["class"]
    options = {"eval_set": [(X, y)], "eval_group": [SIZES], "verbose": False}
    theirs = xgboost.XGBRanker(**SMALL).fit(X, y, qid=qid)
    ours = xgb.XGBRanker(**SMALL).fit(X, y, group=SIZES, **options)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)
    frame = FRAME.assign(qid=qid)
    scores = [lib.XGBRanker(**SMALL).fit(frame, y).score(frame, y) for lib in LIBRARIES]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    with pytest.raises(ValueError, match="needs group or qid"):
        xgb.XGBRanker().fit(X, y)


@pytest.mark.parametrize(
    ("objective", "base_score"),
    [
        (lambda pred, y: jnp.logaddexp(0, pred) - y * pred, 0.0),
        (lambda y, raw: (expit(raw) - y, expit(raw) * expit(-raw)), 0.5),
    ],
    ids=["jax", "callback"],
)
def test_a_custom_loss_gives_probabilities_after_pickling(objective, base_score, tmp_path):
    penalties = {"reg_lambda": 1, "min_child_weight": 1, "path_smooth": 0, "random_strength": 0}
    model = xgb.XGBClassifier(objective, **SMALL, **penalties, base_score=base_score)
    model = pickle.loads(pickle.dumps(model.fit(X, LABELS)))
    p = model.predict_proba(X)
    assert_allclose(p[:, 1], expit(model.predict(X, output_margin=True)), atol=1e-6)
    model.save_model(tmp_path / "model.json")
    loaded = xgboost.Booster(model_file=tmp_path / "model.json")
    assert_allclose(loaded.inplace_predict(X), p[:, 1], atol=1e-5)
    built_in = xgboost.XGBClassifier(**SMALL, base_score=0.5).fit(X, LABELS).predict_proba(X)
    assert np.abs(p - built_in).mean() < 0.04


def test_other_keywords_survive_cloning_and_a_search():
    model = clone(xgb.XGBRegressor(**SMALL, eta=0.1))
    assert repr(model) == "XGBRegressor(eta=0.1, max_depth=3, n_estimators=5, n_jobs=1)"
    grid = {"alpha": [0.0, 30.0]}
    ours, theirs = (
        GridSearchCV(m, grid, cv=3).fit(np.nan_to_num(X), Y).cv_results_["mean_test_score"]
        for m in (model, xgboost.XGBRegressor(**SMALL, eta=0.1))
    )
    assert_allclose(ours, theirs, atol=1e-4)
    with pytest.warns(UserWarning, match="silent"):
        xgb.XGBRegressor(**SMALL, silent=True, missing=None).fit(X, Y)


def test_plots_show_the_models_importances_and_leaves():
    model, (left, right) = xgb.XGBRegressor(**SMALL).fit(FRAME, Y), Figure().subplots(1, 2)
    style = {"height": 0.5, "color": "red", "values_format": "{v:.1f}"}
    xgb.plot_importance(model, ax=left, max_num_features=3, **style)
    scores = xgboost.XGBRegressor(**SMALL).fit(FRAME, Y).get_booster().get_score()
    bars = zip(left.get_yticklabels(), left.patches, strict=True)
    shown = {label.get_text(): bar.get_width() for label, bar in bars}
    assert shown == dict(sorted(scores.items(), key=lambda item: -item[1])[:3])
    assert [text.get_text() for text in left.texts] == [f"{v:.1f}" for v in shown.values()]
    xgb.plot_tree(model.get_booster(), num_trees=2, ax=right)
    boxes = [text for text in right.texts if text.get_bbox_patch()]
    assert len(boxes) == model.get_booster().get_dump()[2].count("\n")
    root = model.get_booster().trees_to_dataframe().query("Tree == 2").iloc[0]
    assert f"{root.Feature}\n< {root.Split:g}" in [box.get_text() for box in boxes]
