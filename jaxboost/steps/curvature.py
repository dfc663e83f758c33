"""Second derivatives, without ever holding a matrix for every row or across the rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxboost.steps.noise import noise
from jaxboost.steps.objective import Objective, finite_or_zero, off_zero

FEW_OUTPUTS = 8  # up to this many, `hessian="auto"` is exact and full
_COUPLED_PROBES = 2


def hessian_product(objective: Objective, scores: Float[Array, "k n"]) -> Callable[[Array], Array]:
    gradient = jax.grad(lambda scores: objective.terms(scores, curvature=True).sum())
    return jax.linearize(gradient, scores)[1]


def diagonal(
    objective: Objective, scores: Float[Array, "k n"], exact: bool, seed: Any
) -> Float[Array, "k n"]:
    """The Hessian's diagonal, or an unbiased estimate of it.

    Each probe is a Hessian-vector product on some of the outputs. Where one covers entries that
    are coupled, random signs make their cross terms cancel in a node's sum.
    """
    k = len(scores)
    if not objective.has_hessian:
        return jnp.zeros_like(scores)
    if k == 1 and not objective.coupled:
        (batch,) = objective.batches
        fn: Any = batch.curvature
        hessian = jax.hessian(lambda pred, *rest: fn(pred[None], *rest))
        per_row = jax.vmap(hessian, (0, 0, None))(
            off_zero(scores[0]), batch.inputs, objective.params
        )
        return finite_or_zero(objective.weight * per_row)[None]

    product = hessian_product(objective, scores)
    colours, repeats = (
        k if exact else min(k, FEW_OUTPUTS),
        _COUPLED_PROBES if objective.coupled else 1,
    )

    def probe(index: Array, total: Array) -> Array:
        vector = jnp.broadcast_to(jnp.arange(k)[:, None] % colours == index % colours, scores.shape)
        vector = vector.astype(scores.dtype)
        if objective.coupled or colours < k:
            vector *= jnp.sign(noise(objective.identity, seed + index.astype(jnp.uint32), scores))
        return total + finite_or_zero(vector * product(vector))

    return lax.fori_loop(0, colours * repeats, probe, jnp.zeros_like(scores)) / repeats


def summed_hessians(
    objective: Objective,
    scores: Float[Array, "k n"],
    add_up: Callable[[Array], Float[Array, "nodes k"]],
) -> Float[Array, "nodes k k"]:
    """Each leaf's Hessian, a column at a time."""
    product = hessian_product(objective, scores)

    def column(unit: Array) -> Array:
        return add_up(finite_or_zero(product(jnp.broadcast_to(unit[:, None], scores.shape))))

    return lax.map(column, jnp.eye(len(scores), dtype=scores.dtype)).transpose(1, 0, 2)
