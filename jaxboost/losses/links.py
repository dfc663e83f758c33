"""Links of the built-in losses. Model files store them by name, so they have no settings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def sigmoid_of_double(pred: Float[Array, ""]) -> Float[Array, ""]:
    """The probability, from half its log-odds."""
    return jax.nn.sigmoid(2 * pred)


def ascending(pred: Float[Array, " k"]) -> Float[Array, " k"]:
    """Sort the outputs, so that quantiles never cross."""
    return jnp.sort(pred)


def location_scale(pred: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """(location, scale), from (location, log scale)."""
    return jnp.stack([pred[0], jnp.exp(pred[1])])


def continuation(pred: Float[Array, " k"]) -> Float[Array, " k+1"]:
    """Probabilities of ordered classes, from the log-odds of passing each one, once there."""
    one = jnp.ones(1, pred.dtype)
    reach = jnp.concatenate([one, jnp.cumprod(jax.nn.sigmoid(pred))])
    return reach * jnp.concatenate([jax.nn.sigmoid(-pred), one])


LINKS: dict[str, Callable[..., Any]] = {
    "exp": jnp.exp,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "sigmoid_of_double": sigmoid_of_double,
    "ascending": ascending,
    "location_scale": location_scale,
    "continuation": continuation,
}
