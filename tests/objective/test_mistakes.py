"""Mistakes in a loss or its targets, which must be named before training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.support.plain import CONSTANT, N, X, cross_entropy, fit, rms, squared

pytestmark = pytest.mark.usefixtures("as_users_run")


Y = X[:, 0]
CLASSES = np.digitize(Y, [-0.3, 0.3])


def with_value(values, row, value):
    values = values.astype(np.result_type(values, value))
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda pred, y: jnp.stack([pred - y, y - pred]), r"one number.*shape \(2,\).*\.sum\(\)"),
        (lambda pred, y: np.abs(pred - y), "calls NumPy.*jax.numpy"),
        (lambda pred, y: pred - y if pred > y else y - pred, "`if`.*jnp.where"),
        (lambda pred, y: y**2, "ignores its first argument.*use pred"),
        (lambda pred, y: (pred > y) * 1.0, "no gradient.*eval_metric"),
        (lambda pred, y: pred - y, "unbounded below.*sign"),
        (lambda pred, y: -((pred - y) ** 2), "unbounded below.*sign"),
        (
            lambda pred, y: (pred - y) ** 2 + jnp.where(y > 0, pred * jnp.log(y), 0),
            r"gradient is NaN.* row \d+.*both branches",
        ),
    ],
)
def test_the_error_names_the_mistake_and_the_cure(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(loss, X, Y)


def test_a_flat_loss_is_no_mistake():
    def insensitive(pred, y):
        return jnp.maximum(jnp.abs(pred - y) - 5, 0)

    assert np.abs(fit(insensitive, X, Y).predict(X) - Y).max() <= 5


def test_a_shift_invariant_loss_is_no_mistake():
    model = fit(jb.Loss(lambda pred, y: jnp.var(pred - y), scope="all"), X, Y + 3)
    assert np.std(model.predict(X) - Y) < 0.02


@pytest.mark.parametrize(
    "loss", [cross_entropy, lambda pred, y: jax.nn.logsumexp(pred) - pred[y.astype(int)]]
)
@pytest.mark.parametrize("y", [CLASSES + 1, CLASSES - 1, with_value(CLASSES, 1234, -1)])
def test_a_label_out_of_range_is_named(loss, y):
    row = np.flatnonzero((y < 0) | (y > 2))[0]
    with pytest.raises(ValueError, match=rf"row {row}\b.*from 0 to 2"):
        fit(jb.Loss(loss, 3), X, y)
    with pytest.raises(ValueError, match=rf"evals\['valid'\].*row {row}\b"):
        fit(jb.Loss(loss, 3), X, CLASSES, evals={"valid": (X, y)})


def test_a_label_that_does_not_count_may_be_out_of_range():
    def masked(pred, y):
        return jnp.where((y >= 0) & (y < 3), cross_entropy(pred, y), 0)

    y = with_value(with_value(CLASSES, 5, -1), 6, 255)
    by_mask = fit(jb.Loss(masked, 3), X, y, n_estimators=0)
    by_weight = fit(jb.Loss(cross_entropy, 3), X, y, weight=y == CLASSES, n_estimators=0)
    shares = np.bincount(y[y == CLASSES]) / (N - 2)
    for model in (by_mask, by_weight):
        np.testing.assert_allclose(jax.nn.softmax(model.base_score), shares, atol=2e-4)


@pytest.mark.parametrize("loss", ["softmax", "ordinal"])
def test_an_unseen_class_in_an_evaluation_set(loss):
    with pytest.raises(ValueError, match=r"evals\['valid'\].*3 in row 9, above every label"):
        fit(loss, X, CLASSES, evals={"valid": (X, with_value(CLASSES, 9, 3))})


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_target_that_is_not_finite_is_named(value):
    with pytest.raises(ValueError, match=f"y is {value} in row 7,"):
        fit(squared, X, with_value(Y, 7, value))


def test_weights_that_float32_cannot_hold_are_refused():
    with pytest.raises(ValueError, match="largest weight is 1e-50"):
        fit(squared, X, Y, weight=np.full(N, 1e-50))


def test_a_nan_that_a_branch_hides_is_named():
    def branching(pred, y):
        return jnp.where(y == 1, jax.nn.softplus(-pred), jax.nn.softplus(pred))

    with pytest.raises(ValueError, match=r"y is nan in row 7,.*isnan"):
        fit(branching, X, with_value(Y > 0, 7, np.nan))


def test_a_nan_that_the_loss_masks_is_ignored():
    def masked(pred, y):
        return jnp.sum((pred - jnp.nan_to_num(y)) ** 2, where=~jnp.isnan(y))

    y = with_value(X[:, :2], (slice(0, None, 3), 1), np.nan)
    assert rms(fit(jb.Loss(masked, 2), X, y).predict(X) - X[:, :2]) < 0.05


def test_an_infinite_target_is_blamed_only_if_it_is_the_cause():
    def capped(pred, y, scale):
        return jnp.mean((pred - jnp.minimum(y, 1)) ** 2 * jnp.log(scale))

    def uncapped(pred, y):
        return jnp.mean((pred - y) ** 2)

    y, scale = with_value(Y, 7, np.inf), np.full(N, 2.0)
    with pytest.raises(ValueError, match="y is inf in row 7,"):
        fit(jb.Loss(uncapped, scope="all"), X, y)
    for value, message in [(-1, "left its domain"), (np.nan, r"\['scale'\] is nan in row 9,")]:
        with pytest.raises(ValueError, match=message):
            fit(jb.Loss(capped, scope="all"), X, y, extras={"scale": with_value(scale, 9, value)})


def test_boolean_targets_keep_their_logic():
    def brier(pred, y):
        return (pred - y) ** 2 + (pred - 1 + ~y) ** 2

    start = fit(brier, CONSTANT, Y > 0.5, n_estimators=0).base_score
    assert start == pytest.approx(np.mean(Y > 0.5), abs=1e-5)


class Refusal(ValueError):
    pass


@pytest.mark.parametrize("rows", [N, 10], ids=["training", "evaluation"])
def test_the_users_own_exception_arrives_unchanged(rows):
    cause = KeyError("setting")

    def picky(pred, y):
        if len(y) == rows:
            raise Refusal("not an integer number of weeks") from cause
        return jnp.mean((pred - y) ** 2)

    with pytest.raises(Refusal) as caught:
        fit(jb.Loss(picky, scope="all"), X, CLASSES, evals={"valid": (X[:10], CLASSES[:10])})
    assert caught.value.args == ("not an integer number of weeks",)
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize(
    ("loss", "y", "cure"),
    [
        (lambda pred, y: (pred[0] - y) ** 2 + pred[1] ** 2, X[:, 0], "n_outputs=K"),
        (lambda pred, y: -jax.nn.log_softmax(pred)[y], X.argmax(axis=1), "n_outputs=K"),
        (lambda pred, y: (pred - y) ** 2, None, "pass y"),
    ],
)
def test_a_forgotten_argument_is_named(loss, y, cure):
    with pytest.raises((TypeError, IndexError, ValueError), match=cure):
        fit(loss, X, y)


def test_labels_can_go_through_one_hot():
    def loss(pred, y):
        return -jax.nn.one_hot(y, 3) @ jax.nn.log_softmax(pred)

    labels = X.argmax(axis=1)
    start = jb.init(jb.Loss(loss, 3), X, labels).scores[0]
    np.testing.assert_allclose(jax.nn.softmax(start), np.bincount(labels) / len(X), atol=1e-3)
