"""Removing weak splits after growth, so that one which enables a strong split survives."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.tree.paths import parents
from jaxboost.tree.shape import Shape


def prune(
    shape: Shape, leaf: Int[Array, " n"], gamma: Float[Array, ""]
) -> tuple[Shape, Int[Array, " n"]]:
    """Keep the splits that reach `gamma` and all those above them, and renumber the nodes."""
    left, node = shape.left, jnp.arange(len(shape.left), dtype=jnp.int32)
    inner, levels = left > 0, shape.depth.max()
    strong = inner & (shape.splits.gain >= gamma)
    kept = lax.fori_loop(0, levels, lambda _, k: strong | inner & (k[left] | k[left + 1]), strong)

    parent = parents(left)
    alive = (node == 0) | (kept[parent] & (node < shape.size))
    home = lax.fori_loop(0, levels, lambda _, at: jnp.where(alive[at], at, parent[at]), node)

    number, size = jnp.cumsum(alive, dtype=jnp.int32) - 1, alive.sum(dtype=jnp.int32)
    (survivors,) = jnp.nonzero(alive, size=len(left))
    shape = shape._replace(size=size, left=jnp.where(kept, number[left], 0))
    shape = jax.tree.map(lambda a: a[survivors] if a.ndim else a, shape)
    return shape._replace(left=shape.left * (node < size)), number[home][leaf]
