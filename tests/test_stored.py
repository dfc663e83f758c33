"""What version 0.1.0 (commit fef4c74) stored opens in every later release.

It wrote the files in `tests/stored` from the rows below. Add to them, and never rewrite one.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost import xgb

pytestmark = pytest.mark.usefixtures("as_users_run")


STORED = Path(__file__).parent / "stored"
ROW = np.arange(60)
CITY = np.array(["Oslo", "Lima", "Zürich"])[ROW % 3]
TABLE = pd.DataFrame({"x": np.where(ROW % 11 == 0, np.nan, ROW / 7), "city": CITY})
X, Y = np.column_stack([ROW / 7, ROW % 3]), np.sin(ROW / 7) + (ROW % 3 == 1)
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y, [0, 1])]
SMALL = {"n_estimators": 3, "max_depth": 2, "learning_rate": 0.5, "verbose": 0}

USES = {
    "model": lambda model: model.predict(TABLE),
    "linear_model": lambda model: model.predict(X),
    "regressor": lambda estimator: estimator.predict(TABLE),
    "classifier": lambda estimator: estimator.predict_proba(TABLE),
    "ranker": lambda estimator: estimator.predict(TABLE),
    "booster": lambda booster: booster.predict(xgb.DMatrix(TABLE)),
    "xgb_regressor": lambda estimator: estimator.predict(TABLE),
    "xgb_classifier": lambda estimator: estimator.predict_proba(TABLE),
    "xgb_ranker": lambda estimator: estimator.predict(TABLE),
    "adaboost": lambda result: result.predict(TABLE),
    "cv": lambda result: result.models[1].predict(TABLE),
    "ensemble": jax.vmap(lambda model: model.predict(X)),
}


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def assert_as_it_was(found, name):
    with np.load(STORED / "predictions.npz") as predictions:
        assert_allclose(found, predictions[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", USES)
def test_a_pickle_predicts_as_it_did(name):
    assert_as_it_was(USES[name](unpickled(name)), name)


@pytest.mark.parametrize("name", ["model", "linear_model"])
def test_a_model_file_is_the_whole_model(name):
    model, twin = jb.load(STORED / f"{name}.npz"), unpickled(name)
    assert_as_it_was(USES[name](model), name)
    assert model.spec == twin.spec
    jax.tree.map(assert_array_equal, model, twin)


def test_history_and_early_stopping_come_back():
    assert_as_it_was(jb.load(STORED / "model.npz").history["valid"]["loss"], "history")
    assert unpickled("booster").best_iteration == unpickled("xgb_regressor").best_iteration == 2
    assert list(unpickled("classifier").evals_result_["validation_0"]) == ["loss", "merror"]


def test_xgboosts_json_predicts_as_it_did():
    for file, name in {"booster": "booster", "exported": "regressor"}.items():
        assert_as_it_was(USES["booster"](xgb.Booster(model_file=STORED / f"{file}.json")), name)
    classifier = xgb.XGBClassifier()
    classifier.load_model(STORED / "xgb_classifier.json")
    assert_as_it_was(classifier.predict_proba(TABLE), "xgb_classifier")
    assert_array_equal(classifier.predict(TABLE), unpickled("xgb_classifier").predict(TABLE))


def test_an_unpickled_estimator_keeps_its_loss_metric_and_callback():
    classifier = unpickled("classifier").fit(TABLE, LABELS, eval_set=[(TABLE, LABELS)])
    anew = jb.Classifier(objective="softmax", **SMALL).fit(TABLE, LABELS)
    assert_array_equal(classifier.predict_proba(TABLE), anew.predict_proba(TABLE))
    assert list(classifier.evals_result_["validation_0"]) == ["loss", "merror"]
    regressor = unpickled("xgb_regressor").fit(TABLE, Y, eval_set=[(TABLE, -Y)], verbose=False)
    assert regressor.best_iteration == 0


def test_pickled_rows_train_as_new_ones_do():
    """Both had been trained on, so their pickles also hold bins."""
    rows = unpickled("data"), jb.Data(X, Y, weight=1 + ROW % 2)
    assert_array_equal(*(jb.fit("squared", data, **SMALL).predict(X) for data in rows))
    rows = unpickled("dmatrix"), xgb.DMatrix(X, Y)
    assert_array_equal(*(xgb.train({"max_depth": 2}, data, 3).predict(data) for data in rows))


def test_pickled_rounds_add_up_to_their_model():
    training, rounds = jb.init("squared", X, Y, **SMALL), unpickled("rounds")
    for given in rounds["listed"], rounds["scanned"]:
        assert_as_it_was(training.model(given).predict(X), "rounds")
