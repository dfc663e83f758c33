"""Rounds that are added later draw the rows and columns that one long run would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost import xgb
from tests.support.plain import X, noise

Y = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * noise()
SAMPLED = {"subsample": 0.5, "colsample_bynode": 0.7, "max_depth": 3, "seed": 3}


def squared_error(raw, rows):
    return raw - rows.get_label(), np.ones_like(raw)


@pytest.mark.parametrize(
    ("objective", "callback"),
    [("reg:squarederror", None), ("binary:logistic", None), ("reg:squarederror", squared_error)],
)
def test_four_rounds_and_four_more_are_eight(objective, callback, tmp_path):
    rows, params = xgb.DMatrix(X, Y > 0), SAMPLED | {"objective": objective}
    whole, half = (xgb.train(params, rows, n, obj=callback) for n in (8, 4))
    half.save_model(tmp_path / "half.json")
    starts = half, tmp_path / "half.json"
    resumed = [xgb.train(params, rows, 4, obj=callback, xgb_model=start) for start in starts]
    for i in range(4, 8):
        half.update(rows, i, callback)
    for booster in (*resumed, half):
        assert_array_equal(
            booster.predict(rows, pred_leaf=True), whole.predict(rows, pred_leaf=True)
        )
        assert_allclose(booster.predict(rows), whole.predict(rows), atol=1e-4)


@pytest.mark.parametrize("objective", ["reg:absoluteerror", lambda pred, y: (pred - y) ** 2])
def test_a_safeguarded_objective_goes_on_as_if_unbroken(objective):
    rows, params = xgb.DMatrix(X, Y), SAMPLED | {"objective": objective}
    whole, half = (xgb.train(params, rows, n) for n in (8, 4))
    resumed = xgb.train(params, rows, 4, xgb_model=half)
    for i in range(4, 8):
        half.update(rows, i)
    for booster in (resumed, half):
        assert_allclose(booster.predict(rows), whole.predict(rows), atol=1e-4)
