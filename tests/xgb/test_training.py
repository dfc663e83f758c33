"""train, cv, DMatrix and Booster beside XGBoost's."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import jaxboost as jb
from jaxboost import xgb
from tests.support.xgb_cases import LIBRARIES, SMALL, TARGETS, WEIGHT, X_NEW, X, matrices, run

Y = TARGETS["real"]
LOGISTIC = {"objective": "binary:logistic"}


def assert_both_give(compute, atol=1e-4):
    ours, theirs = map(compute, LIBRARIES)
    assert np.shape(ours) == np.shape(theirs)
    assert_allclose(ours, theirs, rtol=1e-4, atol=atol)


def fitted(library, *args, **options):
    booster, _, dtrain, _ = run(library, *args, **options)
    return booster.predict(dtrain)


def numbers(text):
    """The text without its decimals, and those."""
    decimal = r"-?\d+\.\d+(?:e-?\d+)?"
    return re.sub(decimal, "#", text), np.array(re.findall(decimal, text), float)


def assert_same_text(ours, theirs):
    assert numbers(ours)[0] == numbers(theirs)[0]
    assert_allclose(numbers(ours)[1], numbers(theirs)[1], rtol=1e-4, atol=2e-5)


def test_early_stopping_and_log_lines(capsys):
    outputs = []
    for library in LIBRARIES:
        dtrain = matrices(library, "binary")[0]
        dvalid = library.DMatrix(X, np.where(WEIGHT > 1.6, 1, TARGETS["binary"]))
        params = [*(SMALL | LOGISTIC).items(), ("eval_metric", "error"), ("eval_metric", "auc")]
        evals = [(dtrain, "train"), (dvalid, "valid")]
        b = library.train(params, dtrain, 500, evals=evals, early_stopping_rounds=3, verbose_eval=4)
        outputs.append(f"{capsys.readouterr().out}{b.best_iteration} {b.best_score}")
        assert b.num_boosted_rounds() == b.best_iteration + 4 < 500
    assert_same_text(*outputs)


def test_early_stopping_that_a_subclass_overrules_still_sees_later_gains():
    def stopped_at(library):
        class WithWarmUp(library.callback.EarlyStopping):
            def after_iteration(self, model, epoch, evals_log):
                return super().after_iteration(model, epoch, evals_log) and epoch >= 5

        dtrain, scores = library.DMatrix(X, Y), iter([5, 6, 7, 8, 4, 3, 3.5, 3.5, 1, 1])
        options = {"callbacks": [WithWarmUp(rounds=2, maximize=False)], "verbose_eval": False}
        options["custom_metric"] = lambda *_: ("scripted", next(scores))
        booster = library.train(SMALL, dtrain, 10, evals=[(dtrain, "train")], **options)
        return booster.best_iteration, booster.num_boosted_rounds()

    assert [stopped_at(library) for library in LIBRARIES] == [(5, 8), (5, 8)]


def test_a_hessian_of_zero_is_refused_in_any_round():
    dtrain = xgb.DMatrix(X, Y)
    booster = xgb.train(SMALL, dtrain, 1, obj=lambda pred, _: (pred - Y, np.ones(len(Y))))
    with pytest.raises(ValueError, match="no positive curvature"):
        booster.boost(dtrain, 1, Y, np.zeros(len(Y)))


def test_thresholds_are_xgboosts_for_values_that_training_never_met():
    def compute(library):
        booster = library.train(SMALL, library.DMatrix(np.nan_to_num(X), Y), 5)
        return booster.predict(library.DMatrix(X_NEW))

    assert_both_give(compute)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_thresholds_are_training_values_when_a_bin_holds_several(form, monkeypatch):
    monkeypatch.setattr("jaxboost.xgb.rounds._BATCH_CELLS", 1)
    monkeypatch.setattr("jaxboost.xgb.rounds.thread_count", lambda _: 3)
    features = (X + np.random.default_rng(0).random(X.shape)).astype(np.float32)
    dtrain, scores = xgb.DMatrix(form(features), Y), {}
    booster = xgb.train(SMALL, dtrain, 5, [(dtrain, "t")], evals_result=scores, verbose_eval=False)
    splits = booster.trees_to_dataframe().query("Feature != 'Leaf' and Split < 1e30")
    assert len(splits) > 25
    for name, value in zip(splits.Feature, splits.Split, strict=True):
        assert np.float32(value) in features[:, int(name[1:])]
    error = booster.inplace_predict(form(features)) - Y
    assert scores["t"]["rmse"][-1] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-5)


def test_only_predicting_in_place_takes_infinities():
    rows = np.where(np.nanmax(X) == X, np.inf, X)
    assert_both_give(lambda library: run(library, {})[0].inplace_predict(rows))
    with pytest.raises(ValueError, match="holds inf"):
        xgb.DMatrix(rows)
    with pytest.raises(ValueError, match="holds inf"):
        xgb.XGBRegressor().fit(rows, Y)


def test_constraints_can_be_text():
    params = {"monotone_constraints": "(1,0,-1)", "interaction_constraints": "[[0, 2], [1, 3, 4]]"}
    assert_both_give(lambda library: fitted(library, params | {"eta": "0.2"}))


def test_empty_text_leaves_a_parameter_unset():
    pasted = {"interaction_constraints": "", "monotone_constraints": "()"}  # as XGBoost prints
    assert run(xgb, pasted)[1] == run(xgb, {})[1]


def test_a_margin_replaces_the_base_score():
    def compute(library):
        dtrain = library.DMatrix(X, Y, base_margin=WEIGHT)
        booster = library.train(SMALL | {"base_score": 7}, dtrain, 5)
        return booster.predict(dtrain), booster.predict(library.DMatrix(X))

    assert_both_give(compute)


def test_training_goes_on_from_a_booster_or_from_xgboosts_file(tmp_path):
    first, _, dtrain, _ = run(xgb, {}, rounds=2)
    run(xgboost, {}, rounds=2)[0].save_model(tmp_path / "model.json")
    for start in first, tmp_path / "model.json":
        assert_allclose(fitted(xgb, {}, rounds=3, xgb_model=start), fitted(xgboost, {}), atol=1e-4)
    first.update(dtrain, 2)
    assert_allclose(first.predict(dtrain), fitted(xgboost, {}, rounds=3), atol=1e-4)


def test_absent_entries_are_missing_and_stored_zeros_are_not(tmp_path):
    rows, columns = np.nonzero(~np.isnan(X))
    stored = sparse.csr_matrix((X[rows, columns], (rows, columns)), X.shape)
    assert (stored.data == 0).any()
    path = tmp_path / "rows.txt"
    path.write_text(
        "".join(
            f"{y} " + " ".join(f"{j}:{x}" for j, x in enumerate(row) if x == x) + "\n"
            for y, row in zip(Y, X, strict=True)
        )
    )
    expected = fitted(xgboost, {}, weighted=False)
    marked = xgb.DMatrix(np.nan_to_num(X, nan=-999), Y, missing=-999)
    for dtrain in xgb.DMatrix(stored, Y), xgb.DMatrix(f"{path}?format=libsvm"), marked:
        booster = xgb.train(SMALL, dtrain, 5)
        assert_allclose(booster.predict(dtrain), expected, atol=1e-4)
        assert_allclose(booster.inplace_predict(X), expected, atol=1e-4)
    booster.model.save(tmp_path / "model.npz")
    assert_allclose(jb.load(tmp_path / "model.npz").predict(stored), expected, atol=1e-4)


def test_a_file_gives_its_groups(tmp_path):
    dump_svmlight_file(np.eye(3), [0, 1, 2], str(tmp_path / "rows"), query_id=[4, 4, 9])
    assert xgb.DMatrix(tmp_path / "rows").get_group().tolist() == [2, 1]


def test_categories_are_matched_by_value_here_and_in_xgboost():
    colour = np.array(list("pqrst"))[X[:, 3].astype(int) + 3]
    frame = pd.DataFrame({"a": X[:, 0], "colour": pd.Categorical(colour)})
    booster = xgb.train(SMALL, xgb.DMatrix(frame, Y, enable_categorical=True), 5)
    assert "colour" in booster.get_score()
    part = frame[colour != "p"].assign(colour=lambda f: f.colour.cat.remove_unused_categories())
    expected = booster.inplace_predict(frame)[colour != "p"]
    assert_array_equal(booster.inplace_predict(part), expected)
    theirs = xgboost.Booster(model_file=booster.save_raw())
    assert_allclose(theirs.inplace_predict(part), expected, atol=1e-5)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        booster.predict(xgb.DMatrix(frame[["colour", "a"]]))

    unseen, missing = (frame[:1].assign(colour=value) for value in ("z", np.nan))
    assert_array_equal(booster.inplace_predict(unseen), booster.inplace_predict(missing))
    codes = frame.assign(colour=frame.colour.cat.codes)
    marked = xgb.DMatrix(codes.to_numpy(), feature_names=frame.columns, feature_types=["q", "c"])
    assert_array_equal(booster.predict(marked), booster.inplace_predict(frame))

    numbered = codes.assign(colour=codes.colour + 1)
    booster = xgb.train(SMALL, xgb.DMatrix(numbered.astype({"colour": "category"}), Y), 5)
    with pytest.raises(ValueError, match="Column 1 was categorical in training"):
        booster.inplace_predict(numbered)


def logistic_derivatives(raw, dtrain):
    p = np.asarray(jax.nn.sigmoid(raw))  # a callback may use JAX itself
    return p - dtrain.get_label(), p * (1 - p)


@pytest.mark.parametrize("params", [{}, LOGISTIC])
def test_a_callback_objective_runs_once_a_round_on_xgboosts_scores(params):
    def compute(library):
        seen = []

        def obj(raw, dtrain):
            seen.append(raw.copy())
            return logistic_derivatives(raw, dtrain)

        def spread(raw, dtrain):
            return "spread", float(raw.std())

        booster, history, dtrain, _ = run(library, params, "binary", obj=obj, custom_metric=spread)
        return np.concatenate([*seen, booster.predict(dtrain), *history.values()])

    assert_both_give(compute)


def test_a_callback_objective_for_several_classes():
    def obj(raw, dtrain):
        p = np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True)
        return p - np.eye(3)[dtrain.get_label().astype(int)], 2 * p * (1 - p)

    params = {"num_class": 3, "disable_default_eval_metric": 1}
    assert_both_give(lambda library: fitted(library, params, "class", obj=obj))


def test_a_callbacks_mistakes_reach_the_user():
    def obj(raw, dtrain):
        if raw.std() > 0:
            raise KeyError("in the second round")
        return logistic_derivatives(raw, dtrain)

    with pytest.raises(KeyError, match="second round"):
        run(xgb, {}, "binary", obj=obj)
    with pytest.raises(ValueError, match=r"shape \(600,\)"):
        run(xgb, {}, obj=lambda raw, _: (raw[1:], raw[1:]))
    with pytest.raises(ValueError, match="NaN"):
        run(xgb, {}, obj=lambda raw, _: (raw * np.nan, raw))
    with pytest.raises(TypeError, match="gradient, hessian"):
        run(xgb, {}, obj=lambda raw, _: raw)


def test_a_jax_function_is_an_objective():
    def pinball(pred, y):
        return jnp.maximum(0.9 * (y - pred), 0.1 * (pred - y))

    booster, history, dtrain, _ = run(xgb, {"objective": pinball}, rounds=20, weighted=False)
    bound = booster.predict(dtrain)
    assert 0.87 < np.mean(bound + 1e-3 >= Y) < 0.95
    assert history["loss"][-1] == pytest.approx(float(pinball(bound, Y).mean()), rel=1e-4)
    assert history["loss"][-1] < 0.6 * pinball(np.quantile(Y, 0.9), Y).mean()
    assert_array_equal(pickle.loads(pickle.dumps(booster)).predict(dtrain), bound)
    served = xgboost.Booster(model_file=booster.save_raw()).inplace_predict(X)
    assert_allclose(served, bound, atol=1e-5)


def test_schedules_and_callbacks_that_set_parameters():
    rates = [0.5, 0.1, 0.4, 0.2, 0.05]

    def scheduled(library, rates):
        return {"callbacks": [library.callback.LearningRateScheduler(rates)]}

    assert_both_give(lambda library: fitted(library, {}, **scheduled(library, rates)))
    expected = fitted(xgboost, {"eta": rates[0]}, **scheduled(xgboost, [*rates[1:], 0]))
    for given in rates, lambda i, n: rates[i]:
        assert_allclose(fitted(xgb, {}, learning_rates=given), expected, atol=1e-4)

    def compute(library):
        class Tighten(library.callback.TrainingCallback):
            def before_iteration(self, model, epoch, evals_log):
                if epoch == 2:
                    model.set_param("lambda", 50)
                return epoch == 4

        return fitted(library, {}, callbacks=[Tighten()])

    assert_both_give(compute)


def test_later_rounds_draw_new_samples():
    params = {"colsample_bytree": 0.2}
    booster = run(xgb, params, rounds=12, obj=lambda raw, d: (raw - Y, np.ones_like(Y)))[0]
    assert len(booster.get_score()) > 2


@pytest.mark.parametrize("options", [{}, {"stratified": True, "early_stopping_rounds": 2}], ids=str)
def test_cv_has_the_same_folds_table_and_log(options, capsys):
    tables, logs = [], []
    for library in LIBRARIES:
        dtrain = library.DMatrix(np.nan_to_num(X), TARGETS["binary"], weight=WEIGHT)
        params = SMALL | LOGISTIC | {"eta": 0.9, "min_child_weight": 3}
        tables.append(library.cv(params, dtrain, 9, seed=3, verbose_eval=2, **options))
        logs.append(capsys.readouterr().out)
    pd.testing.assert_frame_equal(*tables, atol=1e-4)
    assert (len(tables[0]) < 7) == bool(options)
    assert_same_text(*logs)


def test_what_a_booster_tells():
    def explain(library):
        dtrain = library.DMatrix(np.nan_to_num(X), Y, feature_names=list("abcde"))
        return library.train(SMALL, dtrain, 5), dtrain

    pairs = dict(zip(LIBRARIES, map(explain, LIBRARIES), strict=True))
    for options in (
        {"pred_leaf": True},
        {"pred_leaf": True, "strict_shape": True},
        {"pred_contribs": True},
        {"iteration_range": (1, 3)},
        {"strict_shape": True},
    ):
        assert_both_give(lambda lib, o=options: pairs[lib][0].predict(pairs[lib][1], **o))
    assert_both_give(lambda lib: pairs[lib][0][1:5:2].predict(pairs[lib][1]))
    ours, theirs = (booster for booster, _ in pairs.values())
    for kind in "weight", "gain", "cover", "total_gain", "total_cover":
        scores = (booster.get_score(importance_type=kind) for booster in (ours, theirs))
        assert next(scores) == pytest.approx(next(scores), rel=1e-4)
    assert_same_text(*("".join(b.get_dump(with_stats=True)) for b in (ours, theirs)))
    tables = ours.trees_to_dataframe(), theirs.trees_to_dataframe()
    for name in "ID", "Feature", "Yes", "No", "Missing":
        assert tables[0][name].fillna("").tolist() == tables[1][name].fillna("").tolist()
    for name in "Split", "Gain", "Cover":
        assert_allclose(*(t[name].to_numpy(float, na_value=np.nan) for t in tables), rtol=1e-3)


def test_stray_keys_get_one_warning():
    stray = {"silent": 1, "boosting_type": "gbdt", "num_feature": 5, "huber_slope": 2, "eta": None}
    for call in xgb.train, xgb.cv:
        with pytest.warns(UserWarning) as caught:
            call(SMALL | stray, xgb.DMatrix(X, Y, missing=None), 0)
        expected = 'Parameters: { "boosting_type", "huber_slope", "silent" } are not used.'
        assert [str(warning.message) for warning in caught] == [expected]
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"booster": "dart"}, "does not support booster"),
        ({"updater": "refresh"}, "does not support updater"),
        ({"max_cat_to_onehot": 4}, "does not support max_cat"),
        ({"objective": "survival:aft"}, "no objective"),
        ({"eval_metric": "pre@3"}, "no metric"),
        ({"objective": "multi:softmax"}, "needs num_class"),
        ({"objective": "multi:softmax", "num_class": 2}, "labels are 0 to 1"),
        ({"objective": "count:poisson", "base_score": -1}, "base_score"),
        ({"subsample": 2}, "subsample must be"),
    ],
    ids=str,
)
def test_what_we_lack_is_an_error(params, message):
    with pytest.raises(ValueError, match=message):
        run(xgb, params, "class")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"data": X * np.float64(1e300)}, "too large for float32"),
        ({"label": Y * np.nan}, "label holds NaN"),
        ({"label": Y[1:]}, "label has shape"),
        ({"qid": -np.arange(len(Y))}, "ascending"),
        ({"group": [5, 5]}, "cover the 600 rows"),
        ({"feature_names": list("aabcd")}, "5 different names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        xgb.DMatrix(**{"data": X} | parts)


def test_two_threads_can_train_on_one_matrix():
    dtrain = xgb.DMatrix(X, Y)

    def predictions(rate):
        return xgb.train(SMALL | {"eta": rate}, dtrain, 20).predict(dtrain)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(predictions, [0.1, 0.2]))
    assert_array_equal(together, [predictions(0.1), predictions(0.2)])
