"""Arithmetic that keeps derivatives finite in float32."""

import jax.numpy as jnp
from jaxtyping import Array, Float

# exp(60) leaves room in float32 for weights and for a sum over many rows.
_LARGEST_EXPONENT = 60.0


def safe_exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp, continued along its tangent before it overflows, so the slope still points home."""
    capped = jnp.where(x < _LARGEST_EXPONENT, x, _LARGEST_EXPONENT)
    return jnp.exp(capped) * (1 + jnp.where(x < _LARGEST_EXPONENT, 0, x - _LARGEST_EXPONENT))
