"""New pickles come back whole, and name nothing that would move if the modules were rearranged."""

import importlib
import inspect
import io
import pickle
from copy import deepcopy
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost import xgb
from jaxboost.model.spec import Spec

pytestmark = pytest.mark.usefixtures("as_users_run")

ROW = np.arange(60)
X, Y = np.column_stack([ROW / 7, ROW % 3]), np.sin(ROW / 7) + (ROW % 3 == 1)
TABLE = pd.DataFrame({"x": X[:, 0], "city": np.array(["Oslo", "Lima", "Zürich"])[ROW % 3]})
CLASSES, GROUP = np.digitize(Y, [0, 1]), ROW // 10
LABELS = np.array(["low", "mid", "high"])[CLASSES]
TINY = {"n_estimators": 3, "max_depth": 2}
SMALL = TINY | {"step": "newton", "verbose": 0}
PUBLIC = "jaxboost", "jaxboost.losses", "jaxboost.xgb", "jaxboost.xgb.callback"


def round_trip(thing, protocol=pickle.DEFAULT_PROTOCOL):
    """The copy, and each of our names that was looked up, also by a pickle within the pickle."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "jaxboost":
                names.add((module, name))
            return super().find_class(module, name)

    content = pickle.dumps(thing, protocol)
    with mock.patch.object(pickle, "loads", lambda data: Recorder(io.BytesIO(data)).load()):
        return pickle.loads(content), names


def is_stable(module, name):
    if module in PUBLIC and not name.startswith("_"):
        return True
    found = getattr(importlib.import_module(module), name, None)
    built_in = module.startswith("jaxboost.losses.") and inspect.isfunction(found)
    return built_in or (module, name) == ("jaxboost.pickles", "new")


def stable_copy(thing, protocol=pickle.DEFAULT_PROTOCOL):
    copy, names = round_trip(thing, protocol)
    assert ("jaxboost.pickles", "new") in names
    assert not {name for name in names if not is_stable(*name)}
    assert type(copy) is type(thing)
    return copy


def test_an_internal_class_would_be_noticed_even_in_an_inner_pickle():
    booster = xgb.Booster()
    booster._attributes["spec"] = Spec
    assert not all(is_stable(*name) for name in round_trip(booster)[1])


def dose_link(raw, params):
    return 2 * raw + params["shift"]


def dose_loss(pred, y, params):
    return (dose_link(pred, params) - y) ** 2 + (params["shift"] - 1) ** 2


MODELS = {
    "table": lambda: jb.fit("softmax", TABLE, CLASSES, evals={"v": (TABLE, CLASSES)}, **SMALL),
    "link of our own": lambda: jb.fit("normal", X, Y, **SMALL | {"step": "auto"}),
    "custom link and loss_params": lambda: jb.fit(
        jb.Loss(dose_loss, link=dose_link), X, Y, loss_params={"shift": 0.5}, **SMALL
    ),
    "linear": lambda: jb.fit("squared", X, Y, booster="gblinear", n_estimators=3, verbose=0),
    "no rounds": lambda: jb.fit("squared", X, Y, **SMALL | {"n_estimators": 0}),
    "from jit": lambda: jax.jit(lambda y: jb.fit("squared", X, y, **SMALL))(Y),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    model, rows = MODELS[name](), TABLE if name == "table" else X
    expected = model.predict(rows)  # which also fills what a model caches
    for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
        copy = stable_copy(model, protocol)
        assert_array_equal(copy.predict(rows), expected)
        assert (copy.spec, copy.best_iteration) == (model.spec, model.best_iteration)
        for part in ("history", "loss_params", "settings"):
            jax.tree.map(assert_array_equal, getattr(copy, part), getattr(model, part))


def test_a_batch_of_models():
    models = jax.vmap(lambda y: jb.fit("squared", X, y, **SMALL))(jnp.array([Y, -Y, Y**2]))
    copy, predict = stable_copy(models), jax.vmap(lambda model: model.predict(X))
    assert_array_equal(predict(copy), predict(models))
    second, expected = (jax.tree.map(lambda a: a[1], m).predict(X) for m in (copy, models))
    assert_array_equal(second, expected)


ESTIMATORS = {
    "regressor": (lambda: jb.Regressor(**SMALL), Y, {}),
    "regressor of a lambda": (lambda: jb.Regressor(lambda p, y: (p - y) ** 2, **SMALL), Y, {}),
    "regressor of a built-in": (lambda: jb.Regressor(jb.losses.squared, **SMALL), Y, {}),
    "regressor of a setting": (lambda: jb.Regressor(jb.losses.huber(2.0), **SMALL), Y, {}),
    "classifier": (lambda: jb.Classifier(**SMALL), LABELS, {"eval_set": [(TABLE, LABELS)]}),
    "ranker": (lambda: jb.Ranker(**SMALL), CLASSES, {"group": GROUP}),
    "xgb regressor": (lambda: xgb.XGBRegressor(**TINY), Y, {}),
    "xgb regressor with a callback": (
        lambda: xgb.XGBRegressor(**TINY, callbacks=[xgb.callback.EarlyStopping(rounds=2)]),
        Y,
        {"eval_set": [(TABLE, Y)], "verbose": False},
    ),
    "xgb classifier": (lambda: xgb.XGBClassifier(**TINY), LABELS, {}),
    "xgb ranker": (lambda: xgb.XGBRanker(**TINY), CLASSES, {"qid": GROUP}),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_before_and_after_its_fit(name):
    make, y, options = ESTIMATORS[name]
    fitted = make().fit(TABLE, y, **options)
    for copy in (stable_copy(fitted), stable_copy(make()).fit(TABLE, y, **options)):
        assert_array_equal(copy.predict(TABLE), fitted.predict(TABLE))
        assert_array_equal(copy.feature_importances_, fitted.feature_importances_)
        if hasattr(fitted, "classes_"):
            assert_array_equal(copy.predict_proba(TABLE), fitted.predict_proba(TABLE))


@pytest.mark.parametrize("objective", ["binary:logistic", lambda pred, y: (pred - y) ** 2])
def test_a_booster_predicts_and_trains_on(objective):
    rows = xgb.DMatrix(TABLE, Y > 0.5)
    booster = xgb.train({"objective": objective, "max_depth": 2}, rows, 3)
    booster.set_attr(note="kept")
    copy = stable_copy(booster)
    assert copy.attr("note") == "kept"
    assert_array_equal(copy.predict(rows), booster.predict(rows))
    for one in (copy, booster):
        one.update(rows, 3)
    assert copy.num_boosted_rounds() == 4
    np.testing.assert_allclose(copy.predict(rows), booster.predict(rows), atol=1e-6)


class OwnRegressor(jb.Regressor):
    pass


def test_a_users_subclass_stays_its_own():
    assert type(stable_copy(OwnRegressor(**SMALL).fit(TABLE, Y))) is OwnRegressor


@pytest.mark.parametrize("duplicate", [deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_a_history_of_its_own(duplicate):
    model = jb.fit("squared", X, Y, evals={"b": (X, Y), "a": (X, -Y)}, **SMALL)
    twin = duplicate(model)
    twin.history["a"]["loss"] *= 2
    assert list(twin.history) == ["b", "a"]
    assert_array_equal(twin.history["a"]["loss"], 2 * model.history["a"]["loss"])


def test_a_traced_model_can_be_copied():
    model = jb.fit("squared", X, Y, **SMALL)
    found = jax.jit(lambda model: deepcopy(model).predict(X))(model)
    np.testing.assert_allclose(found, model.predict(X), atol=1e-6)
