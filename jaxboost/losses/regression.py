"""Losses for numbers: of the residual, and for counts and amounts."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.losses import checks, links
from jaxboost.losses.loss import Loss
from jaxboost.losses.numerics import exp_remainder, safe_exp, with_value
from jaxboost.runtime.arrays import Scalar, is_traced

Outputs = Float[Array, "*m"]


def _of_residual(penalty: Callable[[Outputs], Outputs], metric: str | None) -> Loss:
    def fn(pred: Outputs, y: Outputs) -> Scalar:
        return jnp.sum(penalty(y - pred))

    return Loss(fn, checks.count_columns, check=checks.finite, metric=metric)


def _pinball(residual: Outputs, level: float | Outputs) -> Outputs:
    # A slope of zero on the kink keeps an exact fit at rest.
    return residual * jnp.where(residual > 0, level, jnp.where(residual < 0, level - 1, 0))


def _log_cosh(residual: Outputs) -> Outputs:
    # cosh overflows far from zero, and logaddexp cancels near it.
    near = jnp.abs(residual) < 1
    small = jnp.log1p(2 * jnp.sinh(jnp.where(near, residual, 0) / 2) ** 2)
    size = jnp.abs(residual)
    return jnp.where(near, small, size + jnp.log1p(jnp.exp(-2 * size)) - jnp.log(2))


# The half gives a Hessian of 1, so penalties mean what they do in XGBoost.
squared = _of_residual(lambda r: r**2 / 2, "rmse")

absolute = _of_residual(lambda r: r * jnp.sign(r), "mae")

log_cosh = _of_residual(_log_cosh, "mae")


def huber(delta: float = 1.0) -> Loss:
    """Squared within `delta` of the target, in the units of y, and linear beyond."""
    checks.between("delta", delta, 0)

    def penalty(r: Outputs) -> Outputs:
        return jnp.where(jnp.abs(r) <= delta, r**2 / 2, delta * (jnp.abs(r) - delta / 2))

    return _of_residual(penalty, "mae")


def pseudo_huber(delta: float = 1.0) -> Loss:
    """δ²(√(1 + (r/δ)²) − 1): a smooth `huber`."""
    checks.between("delta", delta, 0)

    def penalty(r: Outputs) -> Outputs:
        # The textbook form cancels near zero; the other loses its Hessian far from it.
        root = jnp.sqrt(1 + (r / delta) ** 2)
        return jnp.where(root < 2, r**2 / (root + 1), delta**2 * (root - 1))

    return _of_residual(penalty, "mae")


def quantile(q: float = 0.5) -> Loss:
    """The pinball loss, which the `q`-quantile minimises."""
    checks.between("q", q, 0, 1)
    return _of_residual(lambda r: _pinball(r, q), None)


def expectile(q: float = 0.5) -> Loss:
    """Squared loss, weighted by `q` above the prediction and by 1 − `q` below it."""
    checks.between("q", q, 0, 1)
    return _of_residual(lambda r: jnp.where(r > 0, q, 1 - q) * r**2, None)


def multi_quantile(levels: Sequence[float] = (0.1, 0.5, 0.9)) -> Loss:
    """Several quantiles at once. The link sorts them, which never raises the loss."""
    traced = is_traced(levels)
    if np.ndim(jnp.asarray(levels) if traced else levels) != 1 or len(levels) == 0:
        raise ValueError(f"levels must be a list such as [0.1, 0.5, 0.9], not {levels!r}.")
    levels = tuple(levels)
    for level in levels:
        checks.between("Each level", level, 0, 1)
    if not traced and np.any(np.diff(levels) <= 0):
        raise ValueError(f"levels must increase, but are {levels}. Sort them, without repeats.")

    def fn(pred: Float[Array, " k"], y: Scalar) -> Scalar:
        return jnp.mean(_pinball(y - pred, jnp.asarray(levels, pred.dtype)))

    return Loss(fn, len(levels), links.ascending, check=checks.finite_column)


def _check_positive(y: np.ndarray) -> None:
    checks.finite_column(y)
    checks.require(y, y > 0, "Gamma loss needs targets above 0. For zeros, use tweedie.")


def _one_for_zero(y: Scalar) -> Scalar:
    """An infinite slope at y = 0 would make the derivative of a fit in its targets NaN."""
    return jnp.where(y == 0, 1, y)


def _poisson(pred: Scalar, y: Scalar) -> Scalar:
    log_y = jnp.log(_one_for_zero(y))
    formula, t = safe_exp(pred) - y * pred + y * log_y - y, pred - log_y
    # Its terms are of size y log y, and near the target they cancel to about 1.
    return with_value(formula, jnp.where((y > 0) & (t < 1), y * exp_remainder(t), formula))


def _gamma(pred: Scalar, y: Scalar) -> Scalar:
    log_ratio = jnp.log(y) - pred
    return with_value(safe_exp(log_ratio) - log_ratio - 1, exp_remainder(log_ratio))


poisson = Loss(_poisson, link=jnp.exp, check=checks.non_negative, metric="rmse")

gamma = Loss(_gamma, link=jnp.exp, check=_check_positive, metric="rmse")


def tweedie(power: float = 1.5) -> Loss:
    """For amounts with exact zeros, and a variance proportional to mean^`power`."""
    checks.between("power", power, 1, 2)
    a, b = 1 - power, 2 - power

    def fn(pred: Scalar, y: Scalar) -> Scalar:
        size, t = y * _one_for_zero(y) ** a, pred - jnp.log(_one_for_zero(y))
        formula = safe_exp(b * pred) / b - y * safe_exp(a * pred) / a + size / (a * b)
        near = size * (exp_remainder(b * t) / b - exp_remainder(a * t) / a)  # nothing cancels
        return with_value(formula, jnp.where((y > 0) & (jnp.abs(t) < 1), near, formula))

    return Loss(fn, link=jnp.exp, check=checks.non_negative, metric="rmse")
