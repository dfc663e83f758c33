"""The continuous ranked probability score of a Normal forecast.

    loss = σ (z (2Φ(z) − 1) + 2φ(z) − 1/√π),  z = (y − μ) / σ

It is in the units of y and grows linearly with the error, so outliers pull less than they do
on a log-likelihood. `predict` gives the columns (μ, σ).

Source: crps_norm in R/scores_norm.R of https://github.com/FK83/scoringRules
"""

import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxboost as jb


def link(pred):
    return jnp.stack([pred[0], jnp.exp(pred[1])])


def loss(pred, y):
    mean, scale = link(pred)
    z = (y - mean) / scale
    return scale * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / jnp.sqrt(jnp.pi))


crps = jb.Loss(loss, n_outputs=2, link=link)
