"""The derivatives that XGBoost 3.4 gives its absolute and quantile errors, which have a kink.

Both round the kink off over a share of the residuals' scale, which each round measures anew.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.runtime.arrays import AnyArray, ratio

Pair = tuple[Float[AnyArray, "n k"], Float[AnyArray, "n k"]]  # the gradient and the Hessian

_WIDTH, _LEAST_BEND = 0.04, 3e-4  # of a quantile's kink


def _scale(residual: Float[AnyArray, "n k"], weight: Float[AnyArray, "n 1"]) -> Float[Array, " k"]:
    return ratio(jnp.sum(weight * jnp.sqrt(jnp.abs(residual)), axis=0), weight.sum()) ** 2


def absolute(residual: Float[AnyArray, "n k"], weight: Float[AnyArray, "n 1"]) -> Pair:
    scale = _scale(residual, weight)
    bend = weight * jnp.where(residual == 0, 1, ratio(scale, jnp.hypot(scale, residual)))
    return residual * bend, bend


def quantile(
    levels: Float[AnyArray, " k"], residual: Float[AnyArray, "n k"], weight: Float[AnyArray, "n 1"]
) -> Pair:
    scale = _scale(residual, weight)
    x = ratio(jnp.abs(residual), _WIDTH * scale)
    slope = scale * (jnp.sign(residual) * jnp.tanh(x) + 1 - 2 * levels) / 2
    bend = jnp.maximum(jnp.where(x == 0, 1, ratio(jnp.tanh(x), x)), _LEAST_BEND) / (2 * _WIDTH)
    return weight * slope, weight * bend
