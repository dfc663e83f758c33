"""`init` and `step`, and learned loss parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb

pytestmark = pytest.mark.slow


RNG = np.random.default_rng(0)
N = 2000
X = RNG.normal(size=(N, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * RNG.normal(size=N)
SMALL = {"n_estimators": 10, "max_depth": 3, "verbose": 0}


def squared(pred, y):
    return (pred - y) ** 2 / 2


def test_a_loop_of_steps_equals_fit():
    arguments = {"evals": {"valid": (X, Y)}, "learning_rate": np.linspace(0.5, 0.1, 10), **SMALL}
    expected = jb.fit(squared, X, Y, **arguments)
    training = first = jb.init(squared, X, Y, **arguments)
    rounds = []
    for _ in range(10):
        training, outcome = jb.step(training)
        rounds.append(outcome)
    scanned, stacked = jax.lax.scan(lambda training, _: jb.step(training), first, length=10)
    assert_allclose(training.scores, expected.predict(X), atol=1e-5)
    for model in (training.model(rounds), scanned.model(stacked)):
        assert_allclose(model.predict(X), expected.predict(X), atol=1e-5)
        assert_allclose(model.history["valid"]["loss"], expected.history["valid"]["loss"], 1e-5)


def test_the_loss_can_change_every_round():
    def advance(training, level):
        def pinball(pred, y):
            return jnp.maximum(level * (y - pred), (level - 1) * (y - pred))

        training, outcome = jb.step(training, pinball, learning_rate=0.3)
        return training, (outcome, jnp.mean(training.scores >= Y))

    levels = jnp.repeat(jnp.array([0.9, 0.2]), 30)
    training, (rounds, covered) = jax.lax.scan(advance, jb.init(squared, X, Y, **SMALL), levels)
    assert_allclose([covered[29], covered[59]], [0.9, 0.2], atol=0.03)
    assert_allclose(training.model(rounds).predict(X), training.scores, atol=1e-4)


def negative_binomial(pred, y, params):
    size = jnp.exp(-params["log_dispersion"])
    odds = pred - jnp.log(size)
    return gammaln(size) - gammaln(y + size) + (y + size) * jax.nn.softplus(odds) - y * odds


@pytest.mark.parametrize("dispersion", [0.2, 2.0])
def test_a_dispersion_is_learned_with_the_trees(dispersion):
    x = RNG.normal(size=(30_000, 3))
    mean = np.exp(1.5 + 0.5 * np.sin(2 * x[:, 0]) + 0.3 * x[:, 1])
    y = RNG.poisson(mean * RNG.gamma(1 / dispersion, dispersion, len(x)))
    options = {"loss_params": {"log_dispersion": 0.0}, "optimizer": optax.adam(0.1)}
    model = jb.fit(negative_binomial, x, y, **SMALL | options | {"n_estimators": 120})
    assert_allclose(np.exp(model.loss_params["log_dispersion"]), dispersion, rtol=0.1)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_learned_parameters_reach_the_link_and_the_file(optimizer, tmp_path):
    def link(raw, dose, params):
        return raw + dose * params[0]

    def loss(pred, y, dose, params):
        return squared(link(pred, dose, params), y)

    dose = RNG.normal(size=N)
    train, valid = (
        jb.Data(X[rows], (Y + 2 * dose)[rows], extras={"dose": dose[rows]})
        for rows in (slice(1000), slice(1000, None))
    )
    options = {"n_estimators": 500, "early_stopping_rounds": 20, "evals": {"valid": valid}}
    loss = jb.Loss(loss, link=link)
    model = jb.fit(loss, train, loss_params=(0.0,), optimizer=optimizer, **SMALL | options)
    assert_allclose(model.loss_params[0], 2, atol=0.05)
    best = model.history["valid"]["loss"][model.best_iteration]
    assert_allclose(squared(model.predict(valid), valid.y).mean(), best, rtol=1e-4)
    model.save(tmp_path / "model")
    assert_array_equal(jb.load(tmp_path / "model", link=link).predict(valid), model.predict(valid))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (squared, {"loss_params": 1.0}, "does not take it"),
        (squared, {"optimizer": optax.sgd(1)}, "needs loss_params"),
        (negative_binomial, {}, "Pass loss_params="),
        (negative_binomial, {"loss_params": {"log_dispersion": "low"}}, "pytree of numbers"),
    ],
)
def test_mistakes_with_loss_parameters_are_named(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(loss, X, np.abs(Y), **options)


def test_another_loss_is_refused_on_targets_that_were_centred():
    with pytest.raises(ValueError, match="centred"):
        jb.step(jb.init(squared, X, Y + 1e9, **SMALL), lambda pred, y: abs(pred - y) / y)


def test_a_step_with_no_planned_rounds_asks_for_a_rate():
    with pytest.raises(ValueError, match="needs a learning_rate"):
        jb.step(jb.init("squared", X, Y, n_estimators=0))
