"""A classifier learned from positives (y = 1) and unlabelled rows (y = 0), with no negatives.

    loss = π mean_P ℓ(f) + max(0, mean_U ℓ(−f) − π mean_P ℓ(−f)),  ℓ(f) = log(1 + exp(−f))

The `prior` π is the share of positives among the unlabelled rows. The second term estimates the
loss on negatives, so it may not fall below zero. `predict` gives the probability of a positive.

Source: pu_loss.py of https://github.com/kiryor/nnPUlearning, whose default ℓ is a sigmoid
"""

import jax
import jax.numpy as jnp

import jaxboost as jb


def positive_unlabelled(prior):
    def loss(pred, y):
        positive, unlabelled = prior * y / y.sum(), (1 - y) / (1 - y).sum()
        on_negatives = (unlabelled - positive) @ jax.nn.softplus(pred)
        return positive @ jax.nn.softplus(-pred) + jnp.maximum(on_negatives, 0)

    return jb.Loss(loss, link=jax.nn.sigmoid, scope="all")
