"""The von Mises likelihood, for an angle in radians: a wind direction, or a time of day.

    loss = −κ cos(y − μ) + log(2π I₀(κ))

The raw scores are the vector κ (cos μ, sin μ), so the direction can wind round the circle with
no seam. `predict` gives the columns (μ, κ): the mean direction and its concentration.

Source: https://docs.scipy.org/doc/scipy-1.15.1/reference/generated/scipy.stats.vonmises.html
"""

import jax.numpy as jnp
from jax.scipy.special import i0e

import jaxboost as jb


def loss(pred, y):
    concentration = jnp.linalg.norm(pred)
    alignment = pred[0] * jnp.cos(y) + pred[1] * jnp.sin(y)
    return concentration - alignment + jnp.log(2 * jnp.pi * i0e(concentration))


def link(pred):
    return jnp.stack([jnp.arctan2(pred[1], pred[0]), jnp.linalg.norm(pred)])


von_mises = jb.Loss(loss, n_outputs=2, link=link)
