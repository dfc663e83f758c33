"""Each row's gradient and Hessian, with no matrix ever held for every row or across the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.objective.objective import Objective, finite_or_zero, noise, off_zero
from jaxboost.objective.rewrites import Separable, separate

FEW_OUTPUTS = 8  # up to this many, `hessian="auto"` is exact and full
_COUPLED_PROBES = 2  # on a table so large that it has a sample, the nodes' sums need only one
_ZERO = np.uint32(0)


def differentiate(
    objective: Objective, scores: Float[Array, "k n"], exact: bool = False, seed: Any = _ZERO
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient, and the Hessian's diagonal or an unbiased estimate of it. Both are finite.

    The diagonal is estimated if rows are coupled or, unless `exact`, if outputs are many.
    """
    k, batch = len(scores), objective.batches[0]
    loss: Any = batch.curvature  # the loss itself, unless it names another function for this
    rows = batch.inputs, objective.params
    g = None
    if not objective.has_hessian:
        h = jnp.zeros_like(scores)
    elif k == 1 and not objective.coupled:  # the usual case: one score for each row
        hessian = jax.hessian(lambda pred, *row: loss(pred[None], *row))
        h = (objective.weight * jax.vmap(hessian, (0, 0, None))(off_zero(scores)[0], *rows))[None]
    elif parts := separable_parts(objective, k):  # outputs that are treated alike, as in softmax
        diagonal = jax.vmap(partial(parts.diagonal, loss), (1, 0, None), 1)
        h = objective.weight * diagonal(off_zero(scores), *rows)
    else:  # Hessian-vector products, which give the gradient of `loss` on the way
        n_sets = k if exact else min(k, FEW_OUTPUTS)
        g, h = objective.compute(partial(_probe, objective, n_sets, seed), scores)
    # The gradient, unless those products gave it and were of the loss itself.
    if g is None or loss.program.jaxpr is not batch.fn.program.jaxpr:
        g = objective.compute(jax.grad(lambda scores: objective.terms(scores).sum()), scores)
    return finite_or_zero(g), finite_or_zero(h)


def separable_parts(objective: Objective, k: int) -> Separable | None:
    fn = objective.batches[0].curvature
    return None if fn is None or k == 1 or objective.coupled else separate(fn.program)


def _linearize(objective: Objective, scores: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The gradient of the function whose Hessian is used, and products with that Hessian."""
    gradient = jax.grad(lambda scores: objective.terms(scores, curvature=True).sum())
    return jax.linearize(gradient, scores)


def _probe(
    objective: Objective, n_sets: int, seed: Any, scores: Float[Array, "k n"]
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient and the diagonal, from a Hessian-vector product for each set of outputs.

    Where one covers entries that are coupled, random signs make their cross terms cancel in a
    node's sum.
    """
    (slope, product), k = _linearize(objective, scores), len(scores)
    repeats = _COUPLED_PROBES if objective.coupled and objective.sample is None else 1

    def probe(index: Array, total: Array) -> Array:
        vector = jnp.broadcast_to(jnp.arange(k)[:, None] % n_sets == index % n_sets, scores.shape)
        vector = vector.astype(scores.dtype)
        if objective.coupled or n_sets < k:
            vector *= jnp.sign(noise(objective.identity, seed + index.astype(jnp.uint32), scores))
        return total + finite_or_zero(vector * product(vector))

    if n_sets * repeats == 1:  # a loop would store all that the gradient's pass had worked out
        return slope, probe(jnp.int32(0), jnp.zeros_like(scores))
    return slope, lax.fori_loop(0, n_sets * repeats, probe, jnp.zeros_like(scores)) / repeats


def summed_hessians(
    objective: Objective,
    scores: Float[Array, "k n"],
    add_up: Callable[[Array], Float[Array, "nodes k"]],
) -> Float[Array, "nodes k k"]:
    """Each leaf's Hessian, a column at a time."""
    product = _linearize(objective, scores)[1]

    def column(unit: Array) -> Array:
        return add_up(finite_or_zero(product(jnp.broadcast_to(unit[:, None], scores.shape))))

    return lax.map(column, jnp.eye(len(scores), dtype=scores.dtype)).transpose(1, 0, 2)
