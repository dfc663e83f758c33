"""Leaf values: the Newton step, refined on the true loss where that step is poor."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.kernels.gain import clip, leaf_value
from jaxboost.kernels.interface import Kernels, Rules
from jaxboost.kernels.linear_maps import leaf_sums
from jaxboost.step.curvature import summed_hessians
from jaxboost.step.line_search import find_crossing, slopes_along
from jaxboost.step.objective import Objective, finite_or_zero

_POOR = 0.5  # a Newton step is poor if it leaves this share of the slope, or overshoots by it
_ROUNDING = 1e-3  # a smaller relative rise of the loss may be rounding
_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal


class Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores.

    Attributes:
        output: The first output that the tree adds to.
        draw: What row sampling multiplies each row by, or None.
        g: The gradient of the tree's outputs, sampling included.
        total_g: Its sum over each leaf.
        total_h: The same for the curvature.
    """

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""]
    leaf: Int[Array, " n"]
    draw: Any
    g: Float[Array, "w n"]
    total_g: Float[Array, "nodes w"]
    total_h: Float[Array, "nodes w"]
    rules: Rules

    def add_up(self, kernels: Kernels, values: Float[Array, "m n"]) -> Float[Array, "nodes m"]:
        values = values if self.draw is None else jnp.where(self.draw > 0, values * self.draw, 0)
        return leaf_sums(kernels, self.leaf, (values,), len(self.total_g))[0]


def spread(
    value: Float[Array, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
    update = value.T.at[:, leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return update if len(update) == k else jnp.where(jnp.arange(k)[:, None] == output, update, 0)


def diagonal_step(leaves: Leaves) -> Float[Array, "nodes w"]:
    return leaf_value(
        leaves.total_g, leaves.total_h, leaves.rules.l1, leaves.rules.l2, -jnp.inf, jnp.inf
    )


def full_step(
    kernels: Kernels, leaves: Leaves, learning: Bool[Array, " k"]
) -> Float[Array, "nodes k"]:
    """Solve with each leaf's summed Hessian, repaired where it is singular or indefinite."""
    rules, eye = leaves.rules, jnp.eye(len(learning), dtype=bool)
    hessian = summed_hessians(
        leaves.objective, leaves.scores, lambda rows: leaves.add_up(kernels, rows)
    )
    # With a unit diagonal, the repair does not depend on the outputs' units.
    size = leaves.total_h + rules.l2
    scale = jnp.where((size > 0) & learning, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    matrix = jnp.where(eye, 1, hessian * scale[:, :, None] * scale[:, None, :])
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    eigenvalues, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    raised = jnp.maximum(jnp.abs(eigenvalues), _SMALLEST_EIGENVALUE) - eigenvalues
    matrix += (vectors[:, :, None] * vectors[:, None] * raised[:, None, None]).sum(-1)
    pull = clip(leaves.total_g, -rules.l1, rules.l1) - leaves.total_g
    return scale * jnp.linalg.solve(matrix, (scale * pull)[..., None])[..., 0]


def refine(
    kernels: Kernels, leaves: Leaves, step: Float[Array, "nodes w"], always: bool
) -> tuple[Float[Array, " nodes"], Bool[Array, ""]]:
    """The multiple of each leaf's step that minimises its penalised loss, and if it was needed.

    Where rows are coupled, so are the leaves, and they share one multiple.
    """
    leaves, step = lax.stop_gradient((leaves, step))
    objective, k, rules = leaves.objective, len(leaves.scores), leaves.rules
    direction = spread(step, leaves.leaf, leaves.output, k)
    was_finite = (leaves.g != 0).any(axis=0)
    l1_slope, l2_slope = (rules.l1 * jnp.abs(step)).sum(axis=1), (rules.l2 * step**2).sum(axis=1)

    before = objective.terms(leaves.scores)
    ceiling = before + _ROUNDING * jnp.abs(before)

    def by_line(slopes: Array) -> Array:
        return slopes.sum(keepdims=True) if objective.coupled else slopes

    def slope(multiple: Array) -> Array:
        moved = leaves.scores + spread(step * multiple[:, None], leaves.leaf, leaves.output, k)
        terms, gradient = objective.evaluate(moved)
        rows = slopes_along(terms, gradient, direction, was_finite).sum(axis=0)
        broken = ~jnp.isfinite(rows)
        # Past a hill the slope can be level or downhill again, and only the value shows the climb.
        rise = jnp.zeros_like(rows) if objective.coupled else finite_or_zero(terms - ceiling)
        sums = leaves.add_up(kernels, jnp.stack([jnp.where(broken, 0, rows), broken, rise]))
        slopes = sums[:, 0] + l1_slope + l2_slope * multiple
        climbed = (sums[:, 2] > 0) & (slopes * multiple < sums[:, 2])  # never, if it is convex
        return by_line(jnp.where((sums[:, 1] > 0) | climbed, jnp.inf, slopes))

    initial = by_line((leaves.total_g * step).sum(axis=1) + l1_slope)

    def is_poor(slopes: Array) -> Array:
        return ~(jnp.where(initial < 0, jnp.abs(slopes), 0).sum() <= _POOR * jnp.abs(initial).sum())

    tolerance = 1e-4 if always else 1e-2
    crossing = find_crossing(
        slope,
        initial,
        jnp.ones_like(initial),
        flat=tolerance * jnp.abs(initial),
        tolerance=tolerance,
        max_trials=24 if always else 10,
        accept_guess=None if always else lambda s: ~is_poor(s) & (s <= -initial),
    )
    poor = is_poor(crossing.first_slope) | always
    multiple = jnp.where(poor | (initial < 0), crossing.distance, 1)
    return jnp.broadcast_to(multiple, (len(step),)), poor
