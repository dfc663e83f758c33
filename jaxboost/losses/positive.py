"""Losses for counts and amounts: half the deviance, with the log of the mean as the raw score."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.losses import checks
from jaxboost.losses.loss import Loss
from jaxboost.losses.numerics import safe_exp

Scalar = Float[Array, ""]


def _check_positive(y: np.ndarray) -> None:
    checks.finite_column(y)
    checks.require(y, y > 0, "Gamma loss needs targets above 0. For zeros, use tweedie.")


def _one_for_zero(y: Scalar) -> Scalar:
    """An infinite slope at y = 0 would make the derivative of a fit in its targets NaN."""
    return jnp.where(y == 0, 1, y)


def _poisson(pred: Scalar, y: Scalar) -> Scalar:
    return safe_exp(pred) - y * pred + y * jnp.log(_one_for_zero(y)) - y


def _gamma(pred: Scalar, y: Scalar) -> Scalar:
    log_ratio = jnp.log(y) - pred
    return safe_exp(log_ratio) - log_ratio - 1


poisson = Loss(_poisson, link=jnp.exp, check=checks.non_negative, metric="rmse")
gamma = Loss(_gamma, link=jnp.exp, check=_check_positive, metric="rmse")


def tweedie(power: float = 1.5) -> Loss:
    """For amounts with exact zeros, and a variance proportional to mean^`power`."""
    checks.between("power", power, 1, 2)
    a, b = 1 - power, 2 - power

    def fn(pred: Scalar, y: Scalar) -> Scalar:
        constant = y * _one_for_zero(y) ** a / (a * b)
        return safe_exp(b * pred) / b - y * safe_exp(a * pred) / a + constant

    return Loss(fn, link=jnp.exp, check=checks.non_negative, metric="rmse")
