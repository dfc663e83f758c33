"""Second derivatives, without ever holding a matrix for every row or across the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.steps.noise import noise
from jaxboost.steps.objective import Objective, finite_or_zero, off_zero
from jaxboost.steps.separable import Separable, separate

FEW_OUTPUTS = 8  # up to this many, `hessian="auto"` is exact and full
_COUPLED_PROBES = 2  # on a table so large that it has a sample, the nodes' sums need only one
_ZERO = np.uint32(0)


def _linearize(objective: Objective, scores: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The gradient of the function whose Hessian is used, and products with that Hessian."""
    gradient = jax.grad(lambda scores: objective.terms(scores, curvature=True).sum())
    return jax.linearize(gradient, scores)


def separable_parts(objective: Objective, k: int) -> Separable | None:
    fn = objective.batches[0].curvature
    return None if fn is None or k == 1 or objective.coupled else separate(fn.program)


def derivatives(
    objective: Objective, scores: Float[Array, "k n"], exact: bool = False, seed: Any = _ZERO
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient, and the Hessian's diagonal or an unbiased estimate of it. Both are finite."""
    k, batch = len(scores), objective.batches[0]
    fn: Any = batch.curvature
    g, rows = None, (off_zero(scores), batch.inputs, objective.params)
    if not objective.has_hessian:
        h = jnp.zeros_like(scores)
    elif parts := separable_parts(objective, k):
        h = objective.weight * jax.vmap(partial(parts.diagonal, fn), (1, 0, None), 1)(*rows)
    elif k == 1 and not objective.coupled:
        hessian = jax.hessian(lambda pred, *rest: fn(pred[None], *rest))
        h = (objective.weight * jax.vmap(hessian, (0, 0, None))(rows[0][0], *rows[1:]))[None]
    else:
        colours = k if exact else min(k, FEW_OUTPUTS)
        slope, h = objective.run(partial(_probe, objective, scores, colours, seed))
        g = slope if fn.program.jaxpr is batch.fn.program.jaxpr else None  # one pass serves both
    return finite_or_zero(objective.evaluate(scores)[1] if g is None else g), finite_or_zero(h)


def _probe(
    objective: Objective, scores: Array, colours: int, seed: Any
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The gradient and the diagonal, from a Hessian-vector product for each colour of outputs.

    Where one covers entries that are coupled, random signs make their cross terms cancel in a
    node's sum.
    """
    (slope, product), k = _linearize(objective, scores), len(scores)
    repeats = _COUPLED_PROBES if objective.coupled and objective.sample is None else 1

    def probe(index: Array, total: Array) -> Array:
        vector = jnp.broadcast_to(jnp.arange(k)[:, None] % colours == index % colours, scores.shape)
        vector = vector.astype(scores.dtype)
        if objective.coupled or colours < k:
            vector *= jnp.sign(noise(objective.identity, seed + index.astype(jnp.uint32), scores))
        return total + finite_or_zero(vector * product(vector))

    if colours * repeats == 1:  # a loop would store all that the gradient's pass had worked out
        return slope, probe(jnp.int32(0), jnp.zeros_like(scores))
    return slope, lax.fori_loop(0, colours * repeats, probe, jnp.zeros_like(scores)) / repeats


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
