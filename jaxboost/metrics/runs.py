"""Runs of equal keys in sorted arrays: the ties, groups and strata of order-based scores."""

from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped


def starts(*keys: Shaped[Array, " n"]) -> Bool[Array, " n"]:
    """True where any key differs from the row before."""
    changed = reduce(jnp.logical_or, [key[1:] != key[:-1] for key in keys])
    return jnp.concatenate([jnp.ones(1, bool), changed])


def first(start: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The first index of each row's run."""
    return lax.cummax(jnp.where(start, jnp.arange(len(start)), 0))


def last(start: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The last index of each row's run."""
    n = len(start)
    return lax.cummin(jnp.where(jnp.roll(start, -1), jnp.arange(n), n), reverse=True)
