"""Sums up and down a padded tree. Each step doubles the distance, so they have a fixed length."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def child_places(left: Int[Array, " w"], n_nodes: int) -> Int[Array, "w 2"]:
    """Both children of each node. A leaf gets an index past the end, which a scatter drops."""
    return jnp.where(left[:, None] > 0, left[:, None] + jnp.arange(2), n_nodes)


def parents(left: Int[Array, " nodes"]) -> Int[Array, " nodes"]:
    """Each node's parent. The root and padding get an index past the end."""
    n = len(left)
    node = jnp.arange(n, dtype=left.dtype)
    return jnp.full_like(left, n).at[child_places(left, n)].set(node[:, None], mode="drop")


def ancestors(left: Int[Array, " nodes"], max_depth: int) -> list[Int[Array, " nodes"]]:
    """Each node's ancestor 1, 2, 4, ... levels up. A `max_depth` of 0 is no limit."""
    jumps = [parents(left)]
    while 2 ** len(jumps) <= min(max_depth or len(left), len(left) // 2):
        jumps.append(jumps[-1].at[jumps[-1]].get(mode="fill", fill_value=len(left)))
    return jumps


def sum_above(jumps: list[Array], values: Array) -> Array:
    """The sum over each node and its ancestors."""
    for jump in jumps:
        values += values.at[jump].get(mode="fill", fill_value=0)
    return values


def sum_below(jumps: list[Array], values: Array) -> Array:
    """The sum over each node and its descendants."""
    for jump in jumps:
        values = values.at[jump].add(values, mode="drop")
    return values
