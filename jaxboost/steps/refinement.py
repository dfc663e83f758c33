"""Rescaling each leaf's step on the true loss, where the Newton step is poor."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.kernels.gain import ratio
from jaxboost.kernels.interface import Kernels
from jaxboost.steps.implicit import as_root, search, smooth_slopes, solve_each
from jaxboost.steps.leaves import Leaves, spread
from jaxboost.steps.line_search import find_crossing, slopes_along
from jaxboost.steps.objective import finite_or_zero
from jaxboost.steps.safeguards import Safeguards

_POOR = 0.5  # a Newton step is poor if it leaves this share of the slope, or overshoots by it
_ROUNDING = 1e-3  # a smaller relative rise of the loss may be rounding
_SLACK_AT_FULL_RATE, _MOST_SLACK = 0.025, 0.25  # shares of the slope that a search may leave


def refine(
    kernels: Kernels,
    leaves: Leaves,
    step: Float[Array, "nodes w"],
    guards: Safeguards,
    rate: Float[Array, " w"],
    wanted: Bool[Array, ""],
    always: bool,
) -> tuple[Float[Array, " nodes"], Bool[Array, ""]]:
    """The multiple of each leaf's step that minimises its penalised loss, and if it was needed.

    Where rows are coupled, so are the leaves, and they share one multiple. Unless `always`, a
    Newton step that is good enough stays as it is.
    """

    def find(leaves: Leaves, step: Array, rate: Array, wanted: Array) -> tuple[Array, Array]:
        skip = jnp.ones(1 if leaves.objective.coupled else len(step), step.dtype), jnp.bool_(False)
        return lax.cond(
            wanted, lambda: _find_multiples(kernels, leaves, step, rate, always), lambda: skip
        )

    multiple, poor = search(find, leaves, step, rate, wanted)
    solved = (multiple != 1) & (multiple > 0)
    arguments = partial(_smooth_slope, kernels), solve_each, multiple, (leaves, step, guards)
    moving = lax.cond(solved.any(), lambda: as_root(*arguments), lambda: multiple)
    return jnp.broadcast_to(jnp.where(solved, moving, multiple), (len(step),)), poor


def _penalty_slope(leaves: Leaves, step: Float[Array, "nodes w"], multiple: Array | int) -> Array:
    rules = leaves.rules
    return (rules.l1 * jnp.abs(step)).sum(axis=1) + (rules.l2 * step**2).sum(axis=1) * multiple


def _smooth_slope(kernels: Kernels, multiple: Array, arguments: tuple) -> Array:
    """What the search brings to zero, in a form that has derivatives."""
    leaves, step, guards = arguments
    objective, k = leaves.objective, len(leaves.scores)
    direction = spread(step, leaves.leaf, leaves.output, k)
    moved = leaves.scores + spread(step * multiple[:, None], leaves.leaf, leaves.output, k)
    width = ratio(0.5, jnp.abs(step / guards.reach).max(axis=1))[leaves.leaf]
    slopes = finite_or_zero(smooth_slopes(objective, moved, direction, width, guards.kinked.any()))
    if objective.coupled:
        return slopes + _penalty_slope(leaves, step, multiple).sum()
    return leaves.add_up(kernels, slopes[None])[0][:, 0] + _penalty_slope(leaves, step, multiple)


def _find_multiples(
    kernels: Kernels, leaves: Leaves, step: Float[Array, "nodes w"], rate: Array, always: bool
) -> tuple[Float[Array, " #nodes"], Bool[Array, ""]]:
    objective, k = leaves.objective, len(leaves.scores)
    direction = spread(step, leaves.leaf, leaves.output, k)
    was_finite = (leaves.g != 0).any(axis=0)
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
        columns = jnp.where(broken, 0, rows), broken.astype(rows.dtype), rise
        slopes, broken, rise = (
            a[:, 0] for a in leaves.add_up(kernels, *(a[None] for a in columns))
        )
        slopes += _penalty_slope(leaves, step, multiple)
        climbed = (rise > 0) & (slopes * multiple < rise)  # never, if it is convex
        return by_line(jnp.where((broken > 0) | climbed, jnp.inf, slopes))

    initial = by_line((leaves.total_g * step).sum(axis=1) + _penalty_slope(leaves, step, 0))

    def is_poor(slopes: Array) -> Array:
        return ~(jnp.where(initial < 0, jnp.abs(slopes), 0).sum() <= _POOR * jnp.abs(initial).sum())

    tolerance, max_trials = (1e-4, 24) if always else (1e-2, 10)
    slack: Any = 0.0
    if step.dtype == np.float64:  # asked for by those who check derivatives, among others
        tolerance, max_trials = 1e-9, 40
    elif objective.sample is not None and not always:
        # Each trial is a pass over many rows, and later rounds mend what a small step misses.
        slack = jnp.minimum(_MOST_SLACK, ratio(_SLACK_AT_FULL_RATE, jnp.abs(rate).max()))
    crossing = find_crossing(
        slope,
        initial,
        jnp.ones_like(initial),
        flat=(tolerance + slack) * jnp.abs(initial),
        tolerance=tolerance,
        max_trials=max_trials,
        accept_guess=None if always else lambda s: ~is_poor(s) & (s <= -initial),
        neglect=slack / 2,
    )
    poor = is_poor(crossing.first_slope) | always
    return jnp.where(poor | (initial < 0), crossing.distance, 1), poor
