"""A mixture of K Normals, for a target with several modes.

    loss = −log Σₖ πₖ N(y; μₖ, σₖ)

`predict` gives shape (n, 3, K): weights π, means μ and standard deviations σ, in no fixed order
of components.

Source: the README of https://github.com/forgi86/mixture-density-network
"""

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxboost as jb


def mixture_density(n_components=2):
    def loss(pred, y):
        logits, mean, log_scale = pred.reshape(3, -1)
        log_density = norm.logpdf((y - mean) * jnp.exp(-log_scale)) - log_scale
        return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + log_density)

    def link(pred):
        logits, mean, log_scale = pred.reshape(3, -1)
        return jnp.stack([jax.nn.softmax(logits), mean, jnp.exp(log_scale)])

    return jb.Loss(loss, n_outputs=3 * n_components, link=link)
