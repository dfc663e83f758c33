"""Losses for labels. Every link gives probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.losses import checks, links
from jaxboost.losses.loss import Loss
from jaxboost.losses.numerics import safe_exp
from jaxboost.runtime.arrays import Scalar, Vector


def _check_probabilities(y: np.ndarray) -> None:
    cure = "Labels must lie from 0 to 1: recode two classes as 0 and 1, or use softmax for more."
    checks.require(y, (y >= 0) & (y <= 1), cure)


def _check_binary(y: np.ndarray) -> None:
    checks.one_column(y)
    _check_probabilities(y)


def _check_classes(y: np.ndarray) -> None:
    checks.finite_column(y)
    cure = "Classes must be 0, 1, 2 and so on: recode with np.unique(y, return_inverse=True)[1]."
    checks.require(y, (y >= 0) & (y == np.floor(y)), cure)


def _count_classes(y: np.ndarray) -> int:
    _check_classes(y)
    return max(int(y.max()) + 1, 2)


def _logistic(pred: Float[Array, "*k"], y: Float[Array, "*k"]) -> Scalar:
    # Mirroring the positives spares their gradient, sigmoid(pred) - 1, from cancelling.
    margin = jnp.where(y > 0.5, -pred, pred)
    return jnp.sum(jax.nn.softplus(margin) - jnp.minimum(y, 1 - y) * margin)


def _exponential(pred: Scalar, y: Scalar) -> Scalar:
    return y * safe_exp(-pred) + (1 - y) * safe_exp(pred)


def _softmax(pred: Vector, y: Scalar) -> Scalar:
    # A mask, as the gradient of pred[y] is a scatter, which is slow.
    chosen = jnp.where(jnp.arange(len(pred)) == y, jax.nn.log_softmax(pred), 0)
    return jnp.where(y < len(pred), -jnp.sum(chosen), jnp.inf)


def _ordinal(pred: Vector, y: Scalar) -> Scalar:
    """The continuation-ratio model: `pred[k]` is the log-odds of passing class k, once there."""
    step = jnp.arange(len(pred))
    surprise = jax.nn.softplus(jnp.where(step < y, -pred, pred))
    return jnp.where(y <= len(pred), jnp.sum(surprise, where=step <= y), jnp.inf)


logistic = Loss(_logistic, link=jax.nn.sigmoid, check=_check_binary, metric="error")
exponential = Loss(_exponential, link=links.sigmoid_of_double, check=_check_binary, metric="error")
softmax = Loss(_softmax, _count_classes, jax.nn.softmax, check=_check_classes, metric="merror")
multilabel = Loss(
    _logistic, checks.count_columns, jax.nn.sigmoid, check=_check_probabilities, metric="error"
)
ordinal = Loss(
    _ordinal,
    lambda y: _count_classes(y) - 1,
    links.continuation,
    check=_check_classes,
    metric="merror",
)


def focal(gamma: float = 2.0, alpha: float | None = None) -> Loss:
    """Log loss times (1 − p)^`gamma`, where p is the probability given to the true class.

    With `alpha`, positives weigh `alpha` and negatives 1 − `alpha`.
    """
    checks.between("gamma", gamma, 0, or_low=True)
    if alpha is not None:
        checks.between("alpha", alpha, 0, 1)
    positive, negative = (1, 1) if alpha is None else (alpha, 1 - alpha)

    def fn(pred: Scalar, y: Scalar) -> Scalar:
        # In logs, as a power below 1 has an infinite slope where p saturates.
        log_p, log_q = jax.nn.log_sigmoid(pred), jax.nn.log_sigmoid(-pred)
        return -(
            positive * y * jnp.exp(gamma * log_q) * log_p
            + negative * (1 - y) * jnp.exp(gamma * log_p) * log_q
        )

    return Loss(fn, link=jax.nn.sigmoid, check=_check_binary, metric="logloss")
