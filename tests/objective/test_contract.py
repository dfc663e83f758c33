"""No round raises the training loss; a fit that stalls says why; and units do not matter."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from tests.support import grid
from tests.support.plain import X_NEW, N, X, absolute, fit, logistic, noise, poisson, rms, squared

Y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.3 * noise()


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (poisson, np.random.default_rng(0).poisson(np.exp(4 * Y - 4))),
        (lambda pred, y: jnp.log1p((pred - y) ** 2), 30 * Y),
        (lambda pred, y: 1 - jnp.cos(pred - y), 3 * Y),
        (absolute, np.round(Y)),
        (jb.Loss(lambda pred, y: (pred.sum() - y) ** 2, 3), Y),
    ],
    ids=["steep", "concave", "periodic", "tied", "redundant outputs"],
)
def test_no_round_raises_the_training_loss(loss, y):
    options = {"learning_rate": 1.5, "reg_lambda": 0, "multi_strategy": "one_output_per_tree"}
    model = fit(loss, X, y, evals={"train": (X, y)}, n_estimators=40, **options)
    start = jax.vmap(loss)(model.predict(X, n_rounds=0), 1.0 * y).mean()
    values = np.append(start, model.history["train"]["loss"])
    assert values[-1] < start
    assert np.diff(values).max() <= 0.002 * (start - values[-1])


def test_a_saturated_start_is_named():
    def soft_errors(pred, y):
        return jax.nn.sigmoid(pred * (1 - 2 * y)).mean()

    with pytest.warns(RuntimeWarning, match="gradient is zero in every row"):
        fit(jb.Loss(soft_errors, scope="all"), X, Y > 0, base_score=200, n_estimators=5)


def test_a_derivative_rule_of_the_wrong_sign_is_named():
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda tangent, _, x: -2 * x * tangent)
    loss = jb.Loss(lambda pred, y: square(pred - y).mean(), scope="all")
    with pytest.warns(RuntimeWarning, match="sign of its custom derivative rule"):
        model = fit(loss, X, Y, n_estimators=5)
    assert rms(model.predict(X) - Y) < 1.05 * Y.std()


@pytest.mark.parametrize(("loss", "y"), [(squared, Y), (logistic, Y > 0), (absolute, Y)])
def test_a_saved_fit_goes_on_as_if_unbroken(loss, y, tmp_path):
    whole = fit(loss, X, y, subsample=0.7, n_estimators=10)
    fit(loss, X, y, subsample=0.7, n_estimators=5).save(tmp_path / "half.npz")
    joined = fit(
        loss, X, y, subsample=0.7, n_estimators=5, init_model=jb.load(tmp_path / "half.npz")
    )
    assert_allclose(joined.predict(X_NEW), whole.predict(X_NEW), atol=1e-4)


def test_a_fit_on_other_rows_measures_them_anew():
    first = fit(absolute, X, Y, n_estimators=5)
    second = fit(absolute, X, 1e4 * Y, init_model=first, n_estimators=60)
    assert rms(second.predict(X) / 1e4 - Y) < 0.35


@pytest.mark.parametrize("loss", [squared, absolute])
def test_rescaling_by_a_power_of_two_gives_the_same_trees(loss):
    weight = np.random.default_rng(0).lognormal(size=N)
    usual = fit(loss, X, Y, weight=weight, n_estimators=20).predict(X_NEW)
    for size, mass in [(2.0**-20, 1), (2.0**20, 1), (1, 2.0**-20)]:
        found = fit(loss, X, size * Y, weight=mass * weight, n_estimators=20).predict(X_NEW)
        assert rms(found / size - usual) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", np.random.default_rng(0).permutation(list(grid.LOSSES))[:12].tolist()
)
def test_a_seeded_part_of_the_grid(loss):
    """`benchmarks/grid.py` has the other cells, and the same rule for passing."""
    rng = np.random.default_rng(list(loss.encode()))
    cells = (grid.make_cell(loss, target, 3000) for target in rng.permutation(list(grid.TARGETS)))
    for cell in itertools.islice((cell for cell in cells if cell.has_a_rule), 3):
        assert cell.score() >= grid.PASS or grid.best_other(cell) < grid.PASS
