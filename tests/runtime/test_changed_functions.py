"""What is trained is the function as it stands at the call, whatever JAX or we have cached."""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.runtime import cached_jit
from jaxboost.runtime.jaxprs import trace
from tests.support.plain import X, fit, squared

ONES, Y = np.ones(3, np.float32), X[:, 0]
SCALE = 1.0
SETTINGS = ModuleType("settings")
run = jax.jit(lambda fn, x: fn(x))  # keyed as a fit is


def times(a):
    return lambda x: x * a


def scanned(a):
    def body(x, _):
        return x * a, None

    return lambda x: lax.scan(body, x, length=1)[0]


def looped(a):
    def body(_, x):
        return x * a

    return lambda x: lax.fori_loop(0, 1, body, x)


class Scaler:
    def __init__(self, a):
        self.settings = SimpleNamespace(by={"a": [a]})

    def __call__(self, x):
        return x * self.settings.by["a"][0]


READERS = {
    "closure": times,
    "jit": lambda a: jax.jit(times(a)),
    "inlined jit": lambda a: jax.jit(times(a), inline=True),
    "checkpoint": lambda a: jax.checkpoint(times(a)),
    "scan": scanned,
    "fori_loop": looped,
    "partial": lambda a: partial(jnp.multiply, a),
    "attribute": Scaler,
    "jitted object": lambda a: jax.jit(Scaler(a)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(3,), ()])
def test_a_trace_has_the_values_that_an_array_had_then(reader, dtype, shape):
    a = np.full(shape, 2, dtype)
    fn = READERS[reader](a)
    users_own = jax.jit(lambda x: x + a)
    users_own(ONES)  # this keeps JAX's 32-bit copy alive
    before = trace(fn, ONES)
    a += 1
    after = trace(fn, ONES)
    a += 1
    assert_array_equal([run(before, ONES), run(after, ONES)], [2 * ONES, 3 * ONES])


def test_a_jitted_function_sees_a_rebound_global(monkeypatch):
    fn = jax.jit(lambda x: x * SCALE + SETTINGS.shift[0])
    SETTINGS.shift = np.zeros(1)
    assert_array_equal(run(trace(fn, ONES), ONES), ONES)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    SETTINGS.shift += 2
    assert_array_equal(run(trace(fn, ONES), ONES), 7 * ONES)


def test_tracing_leaves_the_users_compiled_function_alone():
    calls = []
    fn = jax.jit(lambda x: calls.append(1) or -x)
    fn(ONES), trace(fn, ONES)
    calls.clear()
    assert_array_equal(fn(ONES), -ONES)
    assert not calls


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_second_fit_sees_an_array_that_was_edited(wrap):
    shift = np.zeros(2)
    loss = jb.Loss(
        wrap(lambda pred, y: jnp.sum((pred - y - shift) ** 2)),
        link=wrap(lambda pred: jnp.mean(pred - shift)),
    )
    metric = jb.Metric(wrap(lambda prediction, y: jnp.sum(shift) + 0 * prediction[0]), name="m")
    for value in (1, 5):
        shift[:] = value
        model = fit(loss, X, Y, evals={"v": (X, Y)}, eval_metric=metric, n_estimators=2)
        assert_allclose(model.base_score, Y.mean() + value, atol=1e-4)
        assert_allclose(model.predict(X), model.predict_raw(X) - value, atol=1e-5)
        assert_array_equal(model.history["v"]["m"], 2 * value)


def calling(function):
    return lambda x: jax.pure_callback(function, jax.typeof(x), x, vmap_method="expand_dims")


def test_losses_that_differ_only_in_a_callback_are_each_trained():
    for value in (1, 5):
        target = calling(lambda y, value=value: np.asarray(y) + np.float32(value))
        model = fit(lambda pred, y, f=target: (pred - f(y)) ** 2, X, Y, n_estimators=1)
        assert_allclose(model.base_score, Y.mean() + value, atol=1e-4)


def test_a_callback_is_known_by_its_identity():
    seen = []
    first, second = (lambda x, i=i: seen.append(i) for i in range(2))
    for report in (first, second):
        jax.block_until_ready(run(trace(lambda x, f=report: jax.debug.callback(f, x), ONES), ONES))
        jax.effects_barrier()
    assert seen == [0, 1]
    assert trace(calling(np.negative), ONES).program == trace(calling(np.negative), ONES).program


def test_functions_that_differ_only_in_hidden_code_each_run():
    def root(value):
        def solve(x):
            return lax.custom_root(
                lambda r: r - value * x, x, lambda f, r: r - f(r), lambda g, y: y
            )

        return solve

    def scaled(value):
        fn = jax.custom_vjp(lambda x: value * x)
        fn.defvjp(lambda x: (fn(x), None), lambda _, g: (value * g,))
        return fn

    for make in (root, scaled):
        for value in (2.0, 2.0000005, 3.0):
            assert_array_equal(run(trace(make(value), ONES), ONES), np.float32(value) * ONES)


def test_a_new_float_in_each_step_compiles_nothing():
    """One round with a rate of 1 and no penalty moves the mean score to the loss's optimum."""
    training, sizes = jb.init(squared, X, Y, reg_lambda=0, step="newton", verbose=0), set()
    for shift in np.linspace(0, 2, 201).tolist():
        loss = lambda pred, y, s=shift: (pred - y - s) ** 2.0
        training, _ = jb.step(training, loss, learning_rate=1.0)
        assert_allclose(training.scores.mean(), Y.mean() + shift, atol=1e-4)
        sizes.add(jb.boosting.step.step._cache_size())
    assert len(sizes) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
def test_steps_drop_compiled_programs_that_crowd_the_process(monkeypatch):
    training, cleared = jb.init(squared, X, Y, reg_lambda=0, step="newton", verbose=0), []
    monkeypatch.setattr(cached_jit, "_CROWDED", 0)
    monkeypatch.setattr(cached_jit, "_SECONDS_BETWEEN_COUNTS", 0)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    jb.step(training, lambda pred, y: (pred - y - 0.5) ** 2.0, learning_rate=1.0)
    assert cleared
