"""Counts with excess zeros: a row is a structural zero with probability π, and otherwise Poisson.

    loss = −log(π [y = 0] + (1 − π) Poisson(y; λ))

`predict` gives the columns (π, λ).

Source: ZIPoisson in the R package distributions3,
https://rdrr.io/cran/distributions3/man/ZIPoisson.html
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

import jaxboost as jb


def loss(pred, y):
    logit, log_rate = pred
    counted = jax.nn.log_sigmoid(-logit) + y * log_rate - jnp.exp(log_rate) - gammaln(y + 1)
    return -jnp.where(y == 0, jnp.logaddexp(jax.nn.log_sigmoid(logit), counted), counted)


def link(pred):
    return jnp.stack([jax.nn.sigmoid(pred[0]), jnp.exp(pred[1])])


zero_inflated = jb.Loss(loss, n_outputs=2, link=link)
