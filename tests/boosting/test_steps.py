"""Kinds of step, the intercept, metrics, precision and compilation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxboost as jb
from jaxboost.objective.rewrites import without_gathers
from jaxboost.runtime.jaxprs import trace
from tests.support.plain import X_NEW, N, X, absolute, fit, noise, rms, squared


def test_gradient_steps_put_each_leaf_at_its_median():
    y = 10 * (X[:, 0] > 0) + np.random.default_rng(1).exponential(size=N)
    options = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "max_depth": 2}
    model = fit(absolute, X, y, step="gradient", **options)
    leaf, predicted = model.apply(X)[:, 0], model.predict(X)
    assert len(np.unique(leaf)) > 1
    for rows in leaf == np.unique(leaf)[:, None]:
        assert np.mean(y[rows] < predicted[rows]) == pytest.approx(0.5, abs=2 / rows.sum())
    longer = fit(absolute, X, y, step="gradient", **options | {"n_estimators": 20})
    assert np.median(np.abs(longer.predict(X_NEW) - 10 * (X_NEW[:, 0] > 0) - np.log(2))) < 0.15


PLACES = [(1, 0), (1e-6, 0), (1e6, 0), (1, 500), (1e-6, -30), (1e6, 30), (1, 1e8)]


def starting_prediction(loss, y):
    return fit(loss, X, y, n_estimators=0).predict(X[:1])[0].astype(float)


@pytest.mark.parametrize(("scale", "centre"), PLACES)
def test_the_intercept_of_a_normal(scale, centre):
    y = scale * (centre + noise())
    mean, deviation = starting_prediction(jb.losses.normal, y)
    assert mean == pytest.approx(y.mean(), abs=0.01 * scale)
    assert deviation == pytest.approx(y.std(), rel=0.01)


@pytest.mark.parametrize(("scale", "centre"), PLACES)
@pytest.mark.parametrize("df", [2, 8])
def test_the_intercept_of_a_student_t(scale, centre, df):
    z = np.random.default_rng(1).standard_t(df, N)
    location, spread, freedom = starting_prediction(jb.losses.student_t, scale * (centre + z))
    found = stats.t.logpdf(z, freedom, location / scale - centre, spread / scale).mean()
    assert found > stats.t.logpdf(z, *stats.t.fit(z)).mean() - 1e-3


@pytest.mark.parametrize(("scale", "centre"), PLACES)
@pytest.mark.parametrize("m", [2, 5])
def test_the_intercept_of_a_multivariate_normal(scale, centre, m):
    y = scale * (centre + noise(1, m) + 2 * noise(2)[:, None]) * np.logspace(0, 2, m)
    found = starting_prediction(jb.losses.multivariate_normal, y)
    mean, deviation, correlation = np.split(found, [m, 2 * m])
    np.testing.assert_allclose((mean - y.mean(axis=0)) / y.std(axis=0), 0, atol=0.02)
    np.testing.assert_allclose(deviation, y.std(axis=0), rtol=0.02)
    np.testing.assert_allclose(correlation, np.corrcoef(y.T)[np.tril_indices(m, -1)], atol=0.02)


def test_the_intercept_of_a_kinked_loss_takes_few_passes():
    passes = []

    def counted(pred, y):
        jax.debug.callback(lambda first: passes.append(first), pred[0])
        return jnp.abs(pred - y).mean()

    for y in (noise(), 1e5 * np.exp(noise()), np.maximum(noise() - 1, 0), np.round(3 + noise())):
        passes.clear()
        start = fit(jb.Loss(counted, scope="all"), X, y, n_estimators=0).base_score
        assert start == pytest.approx(np.median(y), abs=0.005 * y.std())
        assert len(passes) < 40


def test_a_metric_gets_the_extras_weights_and_groups_that_it_names():
    def revenue(prediction, y, price, weight, group):
        return jnp.sum(weight * price * (group % 2) * prediction * y)

    rng = np.random.default_rng(1)
    price, weight, group = rng.random(N), rng.random(N), rng.permutation(N) // 10
    y = X_NEW[:, 0]
    valid = jb.Data(X_NEW, y, weight=weight, group=group, extras={"price": price})
    metrics = ["rmse", jb.Metric(revenue, maximize=True)]
    options = {"eval_metric": metrics, "early_stopping_rounds": 3, "n_estimators": 10}
    model = fit(jb.Loss(squared, link=jnp.tanh), X, X[:, 0], evals={"valid": valid}, **options)
    history, predicted = model.history["valid"], model.predict(X_NEW)
    assert model.best_iteration == 9
    assert history["revenue"][-1] == pytest.approx(weight * price * (group % 2) @ (predicted * y))
    expected = np.sqrt(np.average((predicted - y) ** 2, weights=weight))
    assert history["rmse"][-1] == pytest.approx(expected, rel=1e-4)


def test_x64_trains_in_double_precision():
    y = 1 + 1e-9 * np.column_stack([X[:, 0], X[:, 1]])
    with jax.enable_x64(True):
        model = fit("absolute", X, y, evals={"train": (X, y)}, subsample=0.8)
        error = np.abs(model.predict(X) - y).mean()
    assert error < 5e-11
    assert model.history["train"]["mae"][-1] == pytest.approx(error, rel=1e-3, abs=0)


@pytest.fixture
def compilations():
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_small_changes_compile_nothing(compilations):
    def train(n=N - 1, **changes):
        def quartic(pred, y):
            return (pred - y) ** 4 + 0.123 * (pred - y) ** 2

        options = {"n_estimators": 5, "reg_lambda": 1.0, "subsample": 0.9} | changes
        evals = {"valid": (X_NEW[:n], X_NEW[:n, 0])}
        model = fit(
            jb.Loss(quartic, link=jnp.sinh, metric="mae"), X[:n], X[:n, 0], evals=evals, **options
        )
        return model.predict(X[:n])

    first = train()
    assert compilations
    compilations.clear()
    np.testing.assert_array_equal(train(), first)
    for changes in (
        {"learning_rate": 0.3},
        {"reg_lambda": 50, "reg_alpha": 0.5, "gamma": 0.1},
        {"random_state": 7},
        {"subsample": 0.5},
        {"n_estimators": 200, "early_stopping_rounds": 10},
        {"n": N},
    ):
        assert rms(train(**changes)[: N - 1] - first) > 0
        assert compilations == [], changes


def test_slightly_different_groups_compile_nothing(compilations):
    def train(n, longest):
        sizes = np.append(longest, np.resize([36, 37], 60))
        data = jb.Data(X[:n], X[:n, 0] > 0, group=np.repeat(np.arange(61), sizes)[:n])
        return fit("listwise", data, None, evals={"train": data}, n_estimators=5).predict(X)

    first = train(N, 39)
    assert compilations
    compilations.clear()
    for n, longest in [(N - 1, 39), (N - 50, 39), (N, 38)]:
        assert rms(train(n, longest) - first) > 0
        assert compilations == [], (n, longest)


def test_a_mask_takes_the_entry_that_an_index_does():
    def loss(pred, y):
        return pred[y] ** 3 + jnp.sqrt(pred)[y] * jax.lax.dynamic_index_in_dim(pred, 2, 0, False)

    pred = jnp.array([1.0, 2.0, 3.0])
    masked = partial(without_gathers, trace(loss, pred, np.int32(0)))
    labels = np.arange(-3, 3, dtype=np.int32)
    found, expected = (jax.vmap(jax.value_and_grad(fn), (None, 0)) for fn in (masked, loss))
    assert " scatter(" not in jax.jit(found).lower(pred, labels).compile().as_text()
    for a, b in zip(found(pred, labels), expected(pred, labels), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def test_absolute_loss_reaches_a_small_distant_group():
    y = 1e4 * (X[:, 0] > 0.95) + noise()
    predicted = fit(absolute, X, y).predict(X_NEW)
    assert np.median(predicted[X_NEW[:, 0] > 0.97]) == pytest.approx(1e4, rel=0.01)


def test_a_large_tables_quick_line_search_still_reaches_a_distant_group():
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (40_000, 3))
    far = rows[:, 0] > 0.95
    y = 1e4 * far + 2 * rows[:, 1] + rng.normal(size=len(rows))
    model = jb.fit(absolute, rows, y, n_estimators=30, learning_rate=0.1, verbose=0)
    assert np.median(model.predict(rows[far])) == pytest.approx(1e4 * (1 - 0.9**30), rel=0.02)


def test_a_bad_target_is_named_when_only_the_rate_is_differentiated():
    y = np.where(np.arange(N) == 7, np.nan, X[:, 0])

    def total(rate):
        return fit(squared, X, y, learning_rate=rate, n_estimators=1).predict(X).sum()

    with pytest.raises(ValueError, match="y is nan in row 7"):
        jax.grad(total)(0.1)
