"""Derivatives of what a search has found, taken from the equation that it solves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.runtime.arrays import ratio

SEARCHED = "searched"  # names what reverse mode stores; it computes all else again


def undifferentiated(fn: Callable[..., Any], *args: Any) -> Any:
    """Call a function that has loops and branches, but no derivative.

    Under `vmap` it runs once for each element, as a batched branch would run both its sides.
    """
    found = jax.custom_batching.sequential_vmap(fn)(*lax.stop_gradient(args))
    return jax.tree.map(lambda a: checkpoint_name(a, SEARCHED), found)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def as_root(
    residual: Callable[..., Array], solve: Callable[..., Array], root: Array, args: Any
) -> Array:
    """`root`, which moves with `args` so as to keep `residual(root, args)` at zero.

    `solve(product, change, args)` inverts `product`, the residual's derivative in the root.
    """
    return root


@as_root.defjvp
def _as_root_jvp(residual: Any, solve: Any, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root, args = primals
    change = jax.jvp(lambda args: residual(root, args), (args,), (tangents[1],))[1]

    def product(direction: Array) -> Array:
        return jax.jvp(lambda root: residual(root, args), (root,), (direction,))[1]

    return as_root(residual, solve, root, args), -solve(product, change, args)


def solve_each(product: Callable[[Array], Array], change: Array, _: Any) -> Array:
    """For equations that have one unknown each. One with no slope does not move."""
    return change * ratio(1.0, finite_or_zero(product(jnp.ones(change.shape, change.dtype))))


def smooth_slopes(
    objective: Objective,
    scores: Float[Array, "k n"],
    direction: Float[Array, "k #n"],
    width: Float[Array, " #n"],
    kinked: Bool[Array, ""],
) -> Float[Array, " #n"]:
    """Each row's slope along a direction, or their total if they are coupled.

    A kink has no curvature to differentiate, so there this is a difference over `width`.
    """

    def terms(distance: Array) -> Array:
        values = objective.terms(scores + distance * direction)
        return values.sum(keepdims=True) if objective.coupled else values

    width = lax.stop_gradient(width.mean(keepdims=True) if objective.coupled else width)
    exact = jax.jvp(terms, (0 * width,), (jnp.ones_like(width),))[1]
    width = jnp.where(kinked, width, 0)
    return jnp.where(kinked, (terms(width) - terms(-width)) * ratio(0.5, width), exact)
