"""What surrounds the rounds: evaluation, stopping, continuing, reporting and parameters."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxboost as jb
from jaxboost.boosting import callbacks, inputs
from jaxboost.runtime import cached_jit
from tests.support.naive import assert_same_trees, trees


def rows(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(250, 3))
    return X, 3 + np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=250)


(X, Y), (X_VALID, Y_VALID) = rows(0), rows(1)
EVALS = {"train": (X, Y), "valid": (X_VALID, Y_VALID)}


def squared(pred, y):
    return (pred - y) ** 2


def fit(X=X, y=Y, **params):
    return jb.fit(squared, X, y, **{"n_estimators": 12, "evals": EVALS, "verbose": 0} | params)


def test_history_is_the_loss_of_the_first_rounds():
    model = fit(n_estimators=40)
    for name, (features, y) in EVALS.items():
        losses = [squared(model.predict(features, n_rounds=i + 1), y).mean() for i in range(40)]
        assert_allclose(model.history[name]["loss"], losses, rtol=1e-4)
    assert_allclose(model.predict(X, n_rounds=0), Y.mean(), rtol=1e-4)
    with pytest.raises(ValueError, match="from 0 to 40"):
        model.predict(X, n_rounds=41)


def test_early_stopping_predicts_with_the_best_round_of_the_last_set():
    model = fit(n_estimators=500, early_stopping_rounds=7)
    losses = model.history["valid"]["loss"]
    assert model.best_iteration == losses.argmin()
    assert model.n_rounds == len(losses) == model.best_iteration + 8
    assert_array_equal(model.predict(X), fit(n_estimators=model.best_iteration + 1).predict(X))


def test_the_last_set_is_watched_whatever_its_name():
    options = {"n_estimators": 500, "early_stopping_rounds": 7}
    model = fit(evals={"train": EVALS["train"], "test": EVALS["valid"]}, **options)
    assert list(model.history) == ["train", "test"]
    assert_array_equal(model.history["test"]["loss"], fit(**options).history["valid"]["loss"])


def test_the_last_metric_drives_early_stopping():
    def close(prediction, y):
        return (jnp.abs(prediction - y) < 1).mean()

    metrics = ["rmse", jb.Metric(close, maximize=True)]
    model = fit(n_estimators=500, early_stopping_rounds=7, eval_metric=metrics)
    history = model.history["valid"]
    assert model.best_iteration == history["close"].argmax() == model.n_rounds - 8
    assert_allclose(history["close"].max(), close(model.predict(X_VALID), Y_VALID), rtol=1e-5)
    assert_allclose(history["rmse"] ** 2, history["loss"], rtol=1e-5)


def test_apply_gives_the_leaves_that_make_the_score():
    model = fit()
    leaves = model.apply(X_VALID)
    values = [tree.value[leaf, 0] for tree, leaf in zip(trees(model), leaves.T, strict=True)]
    assert_allclose(model.base_score + np.sum(values, axis=0), model.predict(X_VALID), atol=1e-5)
    assert_array_equal(model.apply(X_VALID, n_rounds=3), leaves[:, :3])


def test_a_fit_in_two_parts_equals_one_fit(tmp_path):
    params = {"step": "newton", "subsample": 0.8, "min_child_weight": 20.0}
    whole = fit(**params)
    fit(n_estimators=5, **params).save(tmp_path / "first")
    parts = fit(n_estimators=7, init_model=jb.load(tmp_path / "first"), **params)
    assert_allclose(parts.predict(X_VALID), whole.predict(X_VALID), atol=1e-5)
    assert_allclose(parts.history["valid"]["loss"], whole.history["valid"]["loss"], rtol=1e-5)


def test_continuing_starts_from_the_best_round():
    first = fit(n_estimators=500, early_stopping_rounds=3)
    kept, model = first.best_iteration + 1, fit(init_model=first, n_estimators=2)
    assert model.n_rounds == len(model.history["valid"]["loss"]) == kept + 2
    assert_allclose(model.predict(X, n_rounds=kept), first.predict(X), atol=1e-6)


def test_callbacks_see_every_round_and_can_stop():
    seen = []

    def watch(progress):
        seen.append(progress.iteration)
        loss = squared(progress.model.predict(X), Y).mean()
        assert_allclose(progress.values["train"]["loss"], loss, rtol=1e-4)
        return progress.iteration == 4

    model = fit(callbacks=[watch])
    assert seen == [0, 1, 2, 3, 4]
    assert_same_trees(model, fit(n_estimators=5))
    assert len(model.history["valid"]["loss"]) == 5


def test_ctrl_c_hands_back_the_rounds_so_far():
    def press(progress):
        if progress.iteration == 4:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            fit(n_estimators=100_000, callbacks=press)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_trees(caught.value.model, fit(n_estimators=5))


def test_verbose_prints_every_nth_round(capsys):
    model = fit(verbose=5)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["[0]", "[5]", "[10]", "[11]"]
    assert f"valid loss {model.history['valid']['loss'][5]:.5g}" in lines[1]


@pytest.mark.parametrize(
    ("verbose", "delay", "shown"), [("auto", 0, True), ("auto", 1e6, False), (0, 0, False)]
)
def test_the_bar_waits_for_a_long_fit(monkeypatch, capsys, verbose, delay, shown):
    monkeypatch.setattr(callbacks, "_BAR_DELAY_SECONDS", delay)
    fit(verbose=verbose)
    out, err = capsys.readouterr()
    assert not out
    assert "12/12" in err if shown else not err


def test_compiling_does_not_bring_up_the_bar(monkeypatch, capsys):
    report = callbacks.Reporter.report

    def after_a_long_compilation(reporter, values):
        if reporter.n_rounds == 0:
            reporter.bar.start_t -= 2e6
        return report(reporter, values)

    monkeypatch.setattr(callbacks, "_BAR_DELAY_SECONDS", 1e6)
    monkeypatch.setattr(callbacks.Reporter, "report", after_a_long_compilation)
    fit(verbose="auto")
    assert not capsys.readouterr().err


def test_no_rounds_give_the_intercept(tmp_path):
    fit(n_estimators=0, early_stopping_rounds=3).save(tmp_path / "model")
    model = jb.load(tmp_path / "model")
    assert_allclose(model.predict(X), Y.mean(), rtol=1e-4)
    assert_allclose(jax.jit(model.predict)(X), Y.mean(), rtol=1e-4)
    assert model.apply(X).shape == (250, 0)
    assert len(model.history["valid"]["loss"]) == 0


def test_data_is_binned_once_for_each_max_bin(monkeypatch):
    calls, make_bins = [], inputs.make_bins
    monkeypatch.setattr(inputs, "make_bins", lambda *args: calls.append(1) or make_bins(*args))
    data = jb.Data(X, Y)
    fit(data, None)
    again = fit(data, None, learning_rate=0.2)
    assert len(calls) == 1
    fit(data, None, max_bin=255)
    assert len(calls) == 2
    assert_same_trees(again, fit(learning_rate=0.2))


def test_jax_in_gives_jax_out():
    model = fit(jnp.asarray(X), jnp.asarray(Y))
    for method in (model.predict, model.predict_raw, model.apply):
        on_host, in_jax = method(X_VALID.astype(np.float32)), method(jnp.asarray(X_VALID))
        assert isinstance(on_host, np.ndarray)
        assert isinstance(in_jax, jax.Array)
        assert_allclose(in_jax, on_host, rtol=1e-5)
        assert_allclose(jax.jit(method)(jnp.asarray(X_VALID)), on_host, rtol=1e-5)


@pytest.mark.parametrize(
    ("form", "tree_method"), [("table", "hist"), ("table", "approx"), ("sparse", "exact")]
)
def test_predictions_are_the_scores_that_training_reached(monkeypatch, form, tree_method):
    """Training routes rows by their bins, and prediction by their values."""
    rng, scores = np.random.default_rng(0), []
    awkward = rng.choice([-np.inf, -1, -1e-300, 0, 1, 1 + 2**-52, 1e300, np.inf, np.nan], (250, 3))
    features = np.column_stack([X[:, 0] * (X[:, 0] > 0), awkward])
    if form == "table":
        features = pd.DataFrame(features).assign(category=rng.choice([*"abcdef", None], 250))
    else:
        features = sparse.csr_array(features)
    monkeypatch.setattr(
        "jaxboost.boosting.fit.check_progress", lambda _, reached, *rest: scores.append(reached)
    )
    params = {"tree_method": tree_method, "max_bin": 16, "subsample": 0.7, "step": "newton"}
    model = fit(features, Y - 3, evals={"train": (features, Y - 3)}, n_estimators=30, **params)
    assert_allclose(model.predict(features), scores[-1][0, :250], atol=1e-5)
    loss = squared(scores[-1][0, :250], Y - 3).mean()
    assert_allclose(model.history["train"]["loss"][-1], loss, rtol=1e-5)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"max_dept": 3}, TypeError, "Did you mean 'max_depth'"),
        ({"eta": 0.1}, TypeError, "Did you mean 'learning_rate'"),
        ({"max_depth": 2.5}, ValueError, "max_depth must be an integer"),
        ({"n_estimators": -1}, ValueError, "n_estimators must be"),
        ({"max_bin": 1}, ValueError, "max_bin must be .* from 2"),
        ({"subsample": 0}, ValueError, "subsample must be a number above 0"),
        ({"subsample": True}, ValueError, "subsample must be"),
        ({"reg_lambda": np.nan}, ValueError, "reg_lambda must be"),
        ({"gamma": "auto"}, ValueError, "gamma must be"),
        ({"step": "Newton"}, ValueError, "step must be 'auto' or 'newton'"),
        ({"callbacks": [3]}, ValueError, "callbacks must be"),
        ({"learning_rate": -0.1}, ValueError, "learning_rate must be"),
        ({"learning_rate": "fast"}, ValueError, "learning_rate must be"),
        ({"learning_rate": [0.1, 0.2]}, ValueError, "each of the 12 rounds"),
        ({"early_stopping_rounds": 3, "evals": None}, ValueError, "needs a set to watch"),
        ({"evals": [(X, Y)]}, TypeError, "evals must be a dict"),
        ({"evals": {"valid": (X[:, :2], Y)}}, ValueError, r"evals\['valid'\]: X has 2 columns"),
        ({"init_model": "model.npz"}, TypeError, "init_model must be a Model"),
        ({"sampling_method": "gradient_based"}, ValueError, "such as subsample"),
    ],
)
def test_a_bad_parameter_is_named(params, error, message):
    with pytest.raises(error, match=message):
        fit(**params)


@pytest.mark.skipif(not cached_jit._LIMIT.exists(), reason="Only Linux limits memory maps.")
def test_compiled_programs_are_dropped_before_the_memory_maps_run_out(monkeypatch):
    def count_maps():
        return cached_jit._MAPS.read_bytes().count(b"\n")

    x = np.arange(10.0)[:, None]
    jb.fit("squared", x, x, n_estimators=1, verbose=0)
    before = count_maps()
    monkeypatch.setattr(cached_jit, "_CROWDED", 0)
    monkeypatch.setattr(cached_jit, "_SECONDS_BETWEEN_COUNTS", 0)
    jb.init("squared", x, x)
    assert count_maps() < before - 200
