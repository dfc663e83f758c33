"""Log loss with a penalty on the gap between two groups' rates of positive predictions.

    loss = mean log loss + strength (mean(p | protected) − mean(p | not protected))²

The mean probability p stands in for the rate, which has no gradient. The extra `protected` is 0
or 1, and is needed in training only. `predict` gives p.

Source of the criterion: demographic_parity in the R package yardstick,
https://rdrr.io/cran/yardstick/man/demographic_parity.html
"""

import jax
import jax.numpy as jnp

import jaxboost as jb


def demographic_parity(strength):
    def loss(pred, y, protected):
        p = jax.nn.sigmoid(pred)
        gap = jnp.average(p, weights=protected) - jnp.average(p, weights=1 - protected)
        return jnp.mean(jax.nn.softplus(pred) - y * pred) + strength * gap**2

    return jb.Loss(loss, link=jax.nn.sigmoid, scope="all")
