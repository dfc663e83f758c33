"""No per-row input loses digits silently: the result is right, or an error names the array."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

RNG = np.random.default_rng(0)
N = 500
X = RNG.normal(size=(N, 2))
STRATUM = RNG.integers(0, 20, N)
SURVIVAL = np.column_stack([RNG.exponential(np.exp(-X[:, 0])) * (1 + STRATUM), np.ones(N)])
DEPARTURE = 1.7e9 + RNG.uniform(0, 3e7, N).round()  # over a year, in float32 steps of 128 s
DURATION = 600.0 + 200 * (X[:, 0] > 0)
ARRIVAL = DEPARTURE + DURATION
QUICK = {"n_estimators": 30, "max_depth": 3, "learning_rate": 0.5, "verbose": 0}


def fit(loss, y, **params):
    return jb.fit(loss, X, y, **QUICK | params)


def squared(pred, y):
    return (pred - y) ** 2


def test_a_loss_that_only_has_derivatives_is_centred_by_them():
    def always_zero(pred, y):
        step = pred - jax.lax.stop_gradient(pred)
        return jnp.sum(step * (jax.lax.stop_gradient(pred) - y + step / 2))

    y = 1e9 + DURATION
    model = fit(jb.Loss(always_zero, scope="all"), y, step="newton", base_score=1e9)
    assert_allclose(model.predict(X), y, rtol=0, atol=100)


@pytest.mark.parametrize(
    "ids",
    [
        4_000_000_000 + STRATUM,
        4e9 + STRATUM,
        2**60 + STRATUM,
        np.where(STRATUM == 0, 2**40 + 1, STRATUM * 2**40),
    ],
    ids=["integers", "floats", "beyond float64", "only two merge"],
)
def test_strata_that_float32_would_merge_are_named(ids):
    with pytest.raises(ValueError, match=r"digits of extras\['strata'\]"):
        fit("cox", SURVIVAL, extras={"strata": ids})


@pytest.mark.parametrize(
    ("ids", "x64"),
    [(2**30 + STRATUM, False), (pd.Series(2**60 + STRATUM, dtype=object), True)],
    ids=["int32", "int64"],
)
def test_strata_that_an_integer_type_holds_are_exact(ids, x64):
    with jax.enable_x64(x64):
        found, expected = (fit("cox", SURVIVAL, extras={"strata": s}) for s in (ids, STRATUM))
    assert_allclose(found.predict(X), expected.predict(X), rtol=1e-4)


def test_long_ids_stay_apart_in_groups_and_survival_curves():
    assert_array_equal(jb.Data(X, group=2**60 + STRATUM).group, STRATUM)

    def curves(ids):
        rows = {"train_prediction": np.ones(N), "train_y": SURVIVAL}
        return jb.losses.survival_curves(np.ones(N), [1, 5], strata=ids, train_strata=ids, **rows)

    assert_array_equal(curves(2**60 + STRATUM), curves(STRATUM))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_timestamps_whose_difference_matters_are_named(dtype):
    def late(pred, y, departure):
        return (pred + departure - y) ** 2

    with pytest.raises(ValueError, match=r"digits of y and extras\['departure'\]"):
        fit(late, ARRIVAL, extras={"departure": DEPARTURE.astype(dtype)})


def test_timestamps_in_a_metric_are_named():
    def on_the_hour(prediction, y, departure):
        return jnp.mean((departure % 3600 < 60) * (prediction - y) ** 2)

    rows = jb.Data(X, DURATION, extras={"departure": DEPARTURE})
    with pytest.raises(ValueError, match=r"evals\['valid'\].* extras\['departure'\]"):
        fit(squared, DURATION, evals={"valid": rows}, eval_metric=on_the_hour)


def test_large_measurements_and_slow_decays_need_no_more_digits():
    def weighted(pred, y, time, revenue):
        return jnp.exp((time - 1.73e9) / 1e7) * revenue / 1e9 * (pred - y) ** 2

    extras = {"time": DEPARTURE, "revenue": RNG.lognormal(20, 1, N)}
    found = fit(weighted, 1e6 * np.pi * DURATION, extras=extras).predict(X)
    weight = np.exp((DEPARTURE - 1.73e9) / 1e7) * extras["revenue"] / 1e9
    for side in (X[:, 0] > 0.1, X[:, 0] < -0.1):
        mean = np.average(found[side], weights=weight[side]) / (1e6 * np.pi)
        assert mean == pytest.approx(DURATION[side][0], rel=1e-3)


def test_a_link_gets_all_the_digits_of_its_extras():
    loss = jb.Loss(squared, link=lambda pred, departure: pred + departure)
    extras = {"departure": DEPARTURE}
    model = fit(loss, DURATION, extras=extras)
    assert_allclose(model.predict(X, extras=extras), ARRIVAL, rtol=0, atol=0.1)
    one = {"departure": DEPARTURE[:1]}
    assert_allclose(model.predict(X[:1], extras=one), ARRIVAL[:1], rtol=0, atol=0.1)
    with pytest.warns(UserWarning, match=r"digits of extras\['departure'\]"):
        model.predict(jnp.asarray(X), extras=extras)


def test_arrivals_are_measured_from_departures():
    later = jb.Data(X, ARRIVAL + 1e8, base_margin=DEPARTURE + 1e8)
    params = {"base_margin": DEPARTURE, "evals": {"later": later}, "eval_metric": "rmse"}
    first = fit(squared, ARRIVAL, **params, n_estimators=2)
    model = fit(squared, ARRIVAL, **params, init_model=first)
    assert_allclose(model.predict(later), later.y, rtol=0, atol=0.1)
    errors = model.history["later"]["rmse"]
    assert errors[1] == pytest.approx(np.sqrt(np.mean((first.predict(later) - later.y) ** 2)), 1e-3)
    assert errors[-1] < 0.1
    training = jb.init(squared, X, ARRIVAL, base_margin=DEPARTURE)
    assert_allclose(jb.step(training, learning_rate=1)[0].scores, ARRIVAL, rtol=1e-6)
    with pytest.warns(UserWarning, match="digits of base_margin"):
        model.predict(jnp.asarray(X), base_margin=DEPARTURE)


def test_a_location_is_measured_from_its_margin_and_a_scale_is_not():
    noise = 10 * np.random.default_rng(1).normal(size=N)

    def predictions(origin):
        margin = np.column_stack([origin, np.ones(N)])
        model = fit("normal", origin + DURATION + noise, base_margin=margin, n_estimators=5)
        return model.predict(X, base_margin=margin) - margin * [1, 0]

    assert_allclose(predictions(DEPARTURE), predictions(np.zeros(N)), rtol=1e-3)


def test_a_margin_that_cannot_be_taken_off_is_named():
    with pytest.raises(ValueError, match=r"base_margin.*x64"):
        fit(lambda pred, y: (pred / y - 1) ** 2, ARRIVAL, base_margin=DEPARTURE)


def test_float32_targets_may_be_all_but_fitted_by_their_margin():
    y = np.float32(10 + X[:, 0])
    margin = y + 1e-6 * X[:, 1]
    model = fit(lambda pred, y: (pred / y - 1) ** 2, y, base_margin=margin, n_estimators=1)
    assert_allclose(model.predict(X, base_margin=margin), y, rtol=1e-5)


def test_cox_times_far_from_zero_give_the_same_hazards():
    y = (100 * SURVIVAL).round() / [1, 100]
    # Gradient steps, as the random probes for a coupled loss's curvature are seeded by y.
    far, near = (fit("cox", np.add(y, [t, 0]), step="gradient", n_estimators=5) for t in (1.7e9, 0))
    assert_allclose(far.predict(X), near.predict(X), rtol=1e-3)
    with pytest.raises(ValueError, match="centred"):
        jb.step(jb.init("cox", X, np.add(y, [1.7e9, 0])), "cox")


def test_targets_are_not_centred_under_a_bound_that_would_stay_behind():
    def capped(pred, y):
        return (pred - y) ** 2 + 100 * jnp.maximum(pred - (1.7e9 + 640), 0) ** 2

    with pytest.raises(ValueError, match="x64"):
        fit(capped, 1.7e9 + DURATION)


@pytest.mark.parametrize("traced", ["extra", "closure", "margin"])
def test_known_targets_are_centred_whatever_else_is_traced(traced):
    def last_error(values):
        parts = {"extras": {"cost": values if traced == "extra" else np.ones(N)}}
        parts["base_margin"] = values if traced == "margin" else None
        scale = values[0] if traced == "closure" else 1
        rows = jb.Data(X, 1.7e9 + DURATION, **parts)
        model = jb.fit(
            lambda pred, y, cost: scale * cost * (pred - y) ** 2, rows, evals={"v": rows}, **QUICK
        )
        return model.history["v"]["loss"][-1], model

    error, model = jax.jit(last_error)(np.ones(N))
    assert error < 0.01
    found = model.predict(X, base_margin=np.ones(N) if traced == "margin" else None)
    assert_allclose(found, 1.7e9 + DURATION, rtol=0, atol=0.1)
