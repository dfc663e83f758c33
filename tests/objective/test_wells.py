"""Losses whose best constant lies beyond a jump, a plain or a hill, where no slope leads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.support.grid import PASS

RNG, N = np.random.default_rng(0), 2000
X, NOISE = RNG.uniform(-1.5, 1.5, (N, 3)), RNG.normal(size=N)
YEAR, TIMES = RNG.uniform(1970, 2030, N), np.linspace(0, 6, 16, dtype=np.float32)
POINTS = np.column_stack([500 + 10 * X[:, 0], 900 + 10 * X[:, 1]])


def revenue(price, y):
    return -jnp.where(price <= y, price, 0)


def late_fee(pred, y):
    return abs(pred - y) + 30 * (y > pred)


def s_curve(pred, y, year):
    return (jax.nn.sigmoid((year - pred[0]) / jnp.exp(pred[1])) - y) ** 2


def wave(frequency, y):
    return jnp.mean((jnp.sin(frequency * TIMES) - y) ** 2)


def welsch(pred, y):
    return -jnp.expm1(-jnp.sum((pred - y) ** 2) / 200)


# The loss, its targets and extras, and a good start that a person would give.
CASES = {
    "revenue": (jb.Loss(revenue), 100 + 20 * X[:, 0] + 5 * NOISE, {}, 70.0),
    "late fee": (jb.Loss(late_fee), 40 + 8 * X[:, 0] + 2 * NOISE, {}, 52.0),
    "S-curve": (
        jb.Loss(s_curve, 2),
        1 / (1 + np.exp((2000 + 8 * X[:, 0] - YEAR) / 3)) + 0.05 * NOISE,
        {"year": YEAR},
        [2000.0, 1.7],
    ),
    "wave": (jb.Loss(wave), np.sin(np.outer(3 + 0.2 * X[:, 0], TIMES)), {}, 3.0),
    "Welsch": (jb.Loss(welsch, 2), POINTS + NOISE[:, None], {}, [500.0, 900.0]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fit_does_as_well_as_from_a_given_start(name):
    loss, y, extras, start = CASES[name]
    rows = jb.Data(X, y, extras=extras)
    found, given = (
        jb.fit(loss, rows, evals={"train": rows}, base_score=score, verbose=0).history["train"]
        for score in (None, start)
    )
    first, last = given["loss"][[0, -1]]
    assert found["loss"][-1] < first - PASS * (first - last)


def test_the_start_is_the_same_under_jit():
    y = CASES["revenue"][1]
    start = lambda y: jb.fit(revenue, X, y, n_estimators=1, verbose=0).intercept
    assert 60 < start(y)[0] < 85
    assert jax.jit(start)(y) == pytest.approx(start(y))
