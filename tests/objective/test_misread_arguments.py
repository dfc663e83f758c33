"""Losses that swap their arguments, forget their mask, or read outputs that they do not have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost import xgb
from tests.support.plain import N, X, fit, squared

Y = X[:, 0]
UNEVEN, EVEN = np.random.default_rng(0).integers(0, 200, N), np.arange(N) // 10
CHOSEN = np.array([value == Y[g == UNEVEN].max() for value, g in zip(Y, UNEVEN, strict=True)])


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, pred: (y - pred) ** 2,
        lambda y_true, y_pred: (y_true - y_pred) ** 2,
        lambda labels, logits, mask: (labels - logits) ** 2,
        jax.jit(lambda target, y_hat: (target - y_hat) ** 2),
    ],
)
def test_targets_first_is_an_error(fn):
    for use in (
        lambda: fit(fn, X, Y),
        lambda: jb.Loss(squared, curvature=fn),
        lambda: jb.likelihood(fn, lambda prediction, key: prediction),
        lambda: jb.Regressor(objective=fn).fit(X, Y),
        lambda: fit(squared, X, Y, evals={"v": (X, Y)}, eval_metric=fn),
    ):
        with pytest.raises(TypeError, match=r"prediction first\. Swap the two"):
            use()


def test_names_that_show_no_swap_are_no_mistake():
    for fn in (lambda y, t: (y - t) ** 2, lambda y_pred, y_true: (y_pred - y_true) ** 2):
        assert_allclose(jb.init(fn, X, Y).intercept, Y.mean(), atol=1e-4)


def test_xgboosts_callbacks_still_take_targets_first():
    def objective(y_true, y_pred):
        return y_pred - y_true, np.ones_like(y_true)

    def bias(y_true, y_pred):
        return np.mean(y_pred - y_true)

    model = xgb.XGBRegressor(objective=objective, eval_metric=bias, n_estimators=3)
    model.fit(X, Y, eval_set=[(X, Y)], verbose=False)
    found = model.evals_result()["validation_0"]["bias"][-1]
    assert found == pytest.approx(np.mean(model.predict(X) - Y), abs=1e-5)


def unmasked_squares(pred, y, mask):
    return jnp.sum((pred - y) ** 2)


@pytest.mark.parametrize(
    "fn",
    [
        unmasked_squares,
        lambda pred, y, mask: jax.nn.logsumexp(pred) - jnp.sum(pred * y, where=mask),
        lambda pred, y, mask: jax.nn.logsumexp(pred, where=mask) - jnp.sum(pred * y),
    ],
)
def test_counting_padding_as_rows_is_an_error(fn):
    with pytest.raises(ValueError, match=r"counts padding as rows.*where=mask"):
        jb.init(jb.Loss(fn, scope="group"), X, CHOSEN, group=UNEVEN, base_score=0.0)


def test_a_mask_is_not_needed_where_padding_makes_no_difference():
    def centred_choice(pred, y, mask):
        pred = pred - pred.mean()
        return jax.nn.logsumexp(pred, where=mask) - jnp.sum(pred * y, where=mask)

    training = jb.init(jb.Loss(unmasked_squares, scope="group"), X, Y, group=EVEN)
    assert_allclose(training.intercept, Y.mean(), atol=1e-3)
    loss = jb.Loss(centred_choice, scope="group")
    assert not jb.init(loss, X, CHOSEN, group=UNEVEN, base_score=0.0).scores.any()


@pytest.mark.parametrize(
    ("fn", "scope"),
    [
        (lambda pred, y: (pred[0] - y) ** 2 + pred[2] ** 2, "row"),
        (lambda pred, y: (pred[0] - y) ** 2 + pred[-3] ** 2, "row"),
        (lambda pred, y: jnp.sum((pred[jnp.array([0, 2])] - y) ** 2), "row"),
        (lambda pred, y: jnp.sum((pred[:, 2] - y) ** 2), "all"),
    ],
)
def test_reading_past_the_outputs_names_n_outputs(fn, scope):
    with pytest.raises(IndexError, match=r"n_outputs=2, pred has entries 0 to 1"):
        fit(jb.Loss(fn, n_outputs=2, scope=scope), X, Y)
