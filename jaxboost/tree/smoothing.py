"""Hierarchical shrinkage: each split's effect is shrunk by how few rows it was learned from."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.kernels.gain import ratio
from jaxboost.tree.paths import sum_above, sum_below


def node_means(
    jumps: list[Array], value: Float[Array, "nodes k"], cover: Float[Array, "nodes k"]
) -> Float[Array, "nodes k"]:
    """The weighted mean of the leaves under each node."""
    total, cover = sum_below(jumps, jnp.stack([value * cover, cover], axis=1)).transpose(1, 0, 2)
    return ratio(total, cover)


def smooth_paths(
    jumps: list[Array],
    value: Float[Array, "nodes k"],
    cover: Float[Array, "nodes k"],
    leaf_rows: Float[Array, "nodes 1"],
    prior_rows: Any,
) -> Float[Array, "nodes k"]:
    """A split of `n` rows keeps `n / (n + prior_rows)` of its effect."""
    parent, rows, mean = jumps[0], sum_below(jumps, leaf_rows), node_means(jumps, value, cover)
    lost = ratio(prior_rows, rows[parent] + prior_rows) * (mean - mean[parent])
    return value - sum_above(jumps, jnp.where(parent[:, None] < len(parent), lost, 0))
