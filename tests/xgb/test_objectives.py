"""The same calls through xgboost and jaxboost.xgb, for every objective and metric."""

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose
from sklearn.metrics import mean_pinball_loss

from jaxboost import xgb
from tests.support.xgb_cases import LIBRARIES, NEW_TARGETS, SMALL, X_NEW, matrices, run

EXACT = [
    ("reg:squarederror", "real", {}),
    ("reg:squarederror", "real", {"base_score": 2.0, "alpha": 1.0, "lambda": 0, "gamma": 3}),
    ("reg:squarederror", "columns", {}),
    ("reg:logistic", "binary", {}),
    ("reg:pseudohubererror", "real", {"huber_slope": 2.0}),
    ("reg:absoluteerror", "real", {}),
    ("reg:absoluteerror", "columns", {}),
    ("reg:quantileerror", "real", {"quantile_alpha": 0.9}),
    ("reg:gamma", "amount", {}),
    ("reg:tweedie", "count", {"tweedie_variance_power": 1.3}),
    ("binary:logistic", "binary", {}),
    ("binary:logistic", "binary", {"scale_pos_weight": 3}),
    ("binary:logistic", "binary", {"base_score": 0.2}),
    ("binary:logitraw", "binary", {}),
    ("count:poisson", "count", {}),
    ("multi:softmax", "class", {"num_class": 3}),
    ("multi:softprob", "class", {"num_class": 3}),
    ("rank:pairwise", "class", {}),
    ("rank:ndcg", "class", {}),
    ("survival:cox", "time", {}),
]


def assert_models_move_both_ways(ours, theirs):
    for source, library in (ours, xgboost), (theirs, xgb):
        own = xgb if source is ours else xgboost
        loaded = library.Booster(model_file=source.save_raw("json"))
        for margin in False, True:
            expected = source.predict(own.DMatrix(X_NEW), output_margin=margin)
            found = loaded.predict(library.DMatrix(X_NEW), output_margin=margin)
            assert found.shape == expected.shape and found.dtype == expected.dtype
            assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("objective", "target", "params"), EXACT, ids=str)
def test_predictions_histories_and_files_match(objective, target, params):
    (ours, history, dtrain, dnew), (theirs, expected, their_train, their_new) = (
        run(library, {"objective": objective} | params, target) for library in LIBRARIES
    )
    assert_allclose(ours.predict(dtrain), theirs.predict(their_train), rtol=1e-4, atol=1e-4)
    # Rows with new values need XGBoost's thresholds. Its choice can differ in a node that met
    # no gap in a column that has some.
    same = np.isclose(ours.predict(dnew), theirs.predict(their_new), rtol=1e-4, atol=1e-4)
    assert same.mean() > 0.97
    assert list(history) == list(expected)
    assert_allclose(list(history.values()), list(expected.values()), rtol=1e-4)
    assert_models_move_both_ways(ours, theirs)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e5, 0), (1, 1e4)])
@pytest.mark.parametrize("levels", [None, [0.9], [0.2, 0.8]], ids=str)
def test_kinked_objectives_match_in_any_units(levels, unit, offset):
    params = {"objective": "reg:absoluteerror"}
    if levels:
        params = {"objective": "reg:quantileerror", "quantile_alpha": levels}
    losses = []
    for library in LIBRARIES:
        dtrain, dnew = matrices(library, "real")
        dtrain.set_label(unit * dtrain.get_label() + offset)
        booster = library.train(SMALL | params | {"min_child_weight": 5}, dtrain, 30)
        columns = (booster.predict(dnew).reshape(len(X_NEW), -1).T - offset) / unit
        pairs = zip(columns, levels or [0.5], strict=True)
        losses.append(sum(mean_pinball_loss(NEW_TARGETS["real"], p, alpha=a) for p, a in pairs))
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


@pytest.mark.parametrize(
    ("params", "target", "metrics"),
    [
        ({"objective": "binary:logistic"}, "binary", "auc aucpr error error@0.7 logloss mae rmse"),
        (
            {"objective": "reg:gamma"},
            "amount",
            "rmsle mape mphe gamma-nloglik poisson-nloglik tweedie-nloglik@1.2",
        ),
        ({"objective": "multi:softprob", "num_class": 3}, "class", "auc merror"),
        ({"objective": "rank:ndcg"}, "rare", "ndcg- ndcg@5- map map@5 map-"),
        ({"objective": "reg:quantileerror", "quantile_alpha": 0.9}, "real", "quantile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metrics_match_on_one_model(params, target, metrics):
    sets = []
    for library in LIBRARIES:
        rare = target == "rare"
        sets.append(matrices(library, "binary" if rare else target, grouped=rare)[1])
        if rare:  # one group has no relevant row
            sets[-1].set_label(sets[-1].get_label() * (np.arange(len(X_NEW)) >= 40))
    model, values = xgboost.train(SMALL | params, sets[1], 2).save_raw("json"), []
    for library, rows in zip(LIBRARIES, sets, strict=True):
        booster = library.Booster(model_file=model)
        booster.set_param([*params.items(), *(("eval_metric", m) for m in metrics.split())])
        values.append(dict(part.split(":") for part in booster.eval(rows).split("\t")[1:]))
    assert list(values[0]) == list(values[1])
    assert_allclose(*(np.array(list(v.values()), float) for v in values), rtol=1e-4)


def test_the_old_name_of_squared_error_works():
    old, new = (run(xgb, {"objective": name})[1] for name in ("reg:linear", "reg:squarederror"))
    assert old == new
