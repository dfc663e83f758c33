"""Removing weak splits after growth, so that one which enables a strong split survives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxboost.config import Params
from jaxboost.tree.paths import ancestors, sum_above, sum_below
from jaxboost.tree.shape import Shape


def prune(shape: Shape, leaf: Int[Array, " n"], params: Params) -> tuple[Shape, Int[Array, " n"]]:
    """Keep the splits that reach `gamma` and all those above them, and renumber the nodes."""
    left, node = shape.left, jnp.arange(len(shape.left), dtype=jnp.int32)
    jumps = ancestors(left, params.max_depth)
    strong = (left > 0) & (shape.splits.gain >= params.gamma)
    kept = sum_below(jumps, strong.astype(jnp.int32)) > 0
    alive = (node == 0) | (kept[jumps[0]] & (node < shape.size))

    number, size = jnp.cumsum(alive, dtype=jnp.int32) - 1, alive.sum(dtype=jnp.int32)
    home = sum_above(jumps, number * (alive & ~kept))  # each path has one of the new leaves
    (survivors,) = jnp.nonzero(alive, size=len(left))
    shape = shape._replace(size=size, left=jnp.where(kept, number[left], 0))
    shape = jax.tree.map(lambda a: a[survivors] if a.ndim else a, shape)
    return shape._replace(left=shape.left * (node < size)), home[leaf]
