"""A classifier of rows, learned from nothing but each group's share of positives.

    loss = −size (y log p̄ + (1 − y) log(1 − p̄)),  p̄ = the group's mean probability

Pass `group=`, and give every row its group's share as y. `predict` gives a row's probability.

Source of the problem: the README of https://github.com/asanomitakanori/Mixbag
"""

import jax
import jax.numpy as jnp

import jaxboost as jb


def loss(pred, y, mask):
    share = y[0]
    positive = jnp.mean(jax.nn.sigmoid(pred), where=mask)
    negative = jnp.mean(jax.nn.sigmoid(-pred), where=mask)
    return -mask.sum() * (share * jnp.log(positive) + (1 - share) * jnp.log(negative))


label_proportions = jb.Loss(loss, link=jax.nn.sigmoid, scope="group")
