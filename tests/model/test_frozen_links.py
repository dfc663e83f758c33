"""A fitted model never changes, whatever happens to the values that its link reads."""

import copy
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxboost as jb
from jaxboost import xgb
from tests.support.plain import N, X, fit, squared

Y, SIZE = X[:, 0], np.arange(N) % 3
SCALE, POWER = 2.0, 1


def scaled(pred):
    return pred**POWER * SCALE


def fit_with(link, y=Y, **options):
    return fit(jb.Loss(squared, link=link), X, y, n_estimators=3, **options)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predictions_outlast_a_change_to_what_the_link_reads(wrap, dtype, monkeypatch):
    number, array = 3.0, np.full(2, 5, dtype)
    model = fit_with(wrap(lambda pred: pred * number * array * SCALE))
    number, array[:] = 7.0, 11
    monkeypatch.setitem(globals(), "SCALE", 13.0)
    expected = 30 * model.predict_raw(X)[:, None] * np.ones(2)
    for found in (
        model.predict(X),
        copy.deepcopy(model).predict(X),
        jax.jit(lambda model, X: model.predict(X))(model, jnp.asarray(X)),
    ):
        assert_allclose(found, expected, atol=1e-5)
    assert_allclose(model.predict(X[:1]), expected[:1], atol=1e-5)


def test_a_pickle_has_the_numbers_of_the_fit(monkeypatch):
    array = np.full(2, 5.0)
    by_name, by_value = fit_with(scaled), fit_with(lambda pred: jnp.mean(pred * array))
    expected, early = [by_name.predict(X), by_value.predict(X)], pickle.dumps(by_name)
    monkeypatch.setitem(globals(), "SCALE", 13.0)
    array[:] = 11
    for content in (early, pickle.dumps(by_name), pickle.dumps(pickle.loads(early))):
        assert_array_equal(pickle.loads(content).predict(X), expected[0])
    assert_array_equal(pickle.loads(cloudpickle.dumps(by_value)).predict(X), expected[1])


def test_an_unpickled_link_may_be_rewritten_but_not_changed(monkeypatch):
    model = fit_with(scaled)
    content = pickle.dumps(model)
    monkeypatch.setitem(globals(), "POWER", 2)
    with pytest.raises(ValueError, match=r"link scaled.*has changed since the fit"):
        pickle.loads(content).predict(X)
    monkeypatch.setitem(globals(), "scaled", lambda pred: pred + pred)
    assert_array_equal(pickle.loads(content).predict(X), model.predict(X))


def test_extras_and_learned_parameters_still_reach_the_link(tmp_path):
    def link(pred, size, params):
        return pred * size * scale + params["shift"]

    scale, loss = 2.0, lambda pred, y, params: (pred - y) ** 2 + (params["shift"] - 1) ** 2
    options = {"extras": {"size": SIZE}, "loss_params": {"shift": 0.5}, "n_estimators": 3}
    model = fit(jb.Loss(loss, link=link), X, Y, **options)
    model.save(tmp_path / "model")
    loaded, raw = jb.load(tmp_path / "model", link=link), model.predict_raw(X)
    shift = model.loss_params["shift"]
    assert_allclose(model.predict(X, extras={"size": SIZE > 0}), 2 * raw * (SIZE > 0) + shift, 1e-4)
    scale = 9.0
    for own in (model, loaded):
        assert_allclose(own.predict(X, extras={"size": SIZE}), 2 * raw * SIZE + shift, atol=1e-6)
    with pytest.raises(ValueError, match="has changed since the fit"):
        model.predict(X, extras={"size": np.ones((N, 2))})


def test_a_link_that_indexes_with_an_extra():
    table = np.array([1.0, 2.0, 4.0])
    model = fit_with(lambda pred, size: pred * jnp.asarray(table)[size], extras={"size": SIZE})
    expected = model.predict_raw(X) * table[SIZE]
    table[:] = 0
    assert_allclose(model.predict(X, extras={"size": SIZE}), expected, atol=1e-6)


def test_centred_targets_keep_their_digits_through_the_link():
    shift = 0.1
    model = fit_with(lambda pred: pred + shift, 1.7e9 + 10 * Y)
    shift = 5.0
    assert_allclose(model.predict(X) - model.predict_raw(X), 0.1, atol=1e-6)


def test_a_classifier_and_a_booster_keep_their_links():
    slope = 2.0
    loss = jb.Loss(jb.losses.logistic.fn, link=lambda pred: jax.nn.sigmoid(slope * pred))
    classifier = jb.Classifier(objective=loss, n_estimators=3).fit(X, Y > 0)
    booster = xgb.train({"objective": loss}, rows := xgb.DMatrix(X, Y > 0), 3)
    slope = 9.0
    booster.set_param("max_depth", 2)
    expected = expit(2 * classifier.model_.predict_raw(X))
    assert_allclose(classifier.predict_proba(X)[:, 1], expected, atol=1e-12)
    assert_allclose(booster.predict(rows), expit(2 * booster.predict(rows, True)), atol=1e-6)


def test_a_link_may_read_a_traced_value_and_like_models_stack():
    def total(scale):
        return fit_with(lambda pred: scale * pred).predict(jnp.asarray(X)).sum()

    first, second = fit_with(scaled), fit_with(scaled)
    assert_allclose(jax.grad(total)(3.0), first.predict_raw(X).sum(), rtol=1e-4)
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_a_built_in_link_in_a_file_cannot_be_replaced(tmp_path):
    model = fit_with(jnp.exp)
    model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model", link=jnp.exp).predict(X), model.predict(X))
    for other in (jax.nn.sigmoid, scaled):
        with pytest.raises(ValueError, match=r"built-in link exp.*Drop link="):
            jb.load(tmp_path / "model", link=other)
