"""Leaf values: the Newton step, and a line search on the true loss where that step is poor."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.objective.derivatives import summed_hessians
from jaxboost.objective.implicit import as_root, smooth_slopes, solve_each, undifferentiated
from jaxboost.objective.line_search import find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.objective.safeguards import Safeguards
from jaxboost.runtime.arrays import clip, ratio
from jaxboost.tree.gain import leaf_value
from jaxboost.tree.protocol import Kernels, SplitParams, leaf_sums

_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal

_product = partial(jnp.matmul, precision="highest")

_POOR = 0.5  # a Newton step is poor if it leaves this share of the slope, or overshoots by it
_ROUNDING = 1e-3  # a smaller relative rise of the loss may be rounding
_CLIFF, _HIGHEST_CLIFF = 1e4, 1e28  # times the total loss, and what float32 can still add up
_SLACK_AT_FULL_RATE, _MOST_SLACK = 0.025, 0.25  # shares of the slope that a search may leave
_KINKED_GUESS = 0.125  # a kinked loss's stand-in curvature makes most steps far too long
_KINKED_PURSUIT = 16.0  # but a small, distant group needs many of them


class Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores.

    Attributes:
        output: The first output that the tree adds to.
        draw: What row sampling multiplies each row by, or None.
        g: The gradient of the tree's outputs, sampling included.
        total_g: Its sum over each leaf.
        total_h: The same for the curvature.
        most_pull: In a line search, the L2 penalty's slope grows no further than this.
    """

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""]
    leaf: Int[Array, " n"]
    draw: Any
    g: Float[Array, "w n"]
    total_g: Float[Array, "nodes w"]
    total_h: Float[Array, "nodes w"]
    rules: SplitParams
    most_pull: Float[Array, " w"]

    def add_up(
        self, kernels: Kernels, *values: Float[Array, "m n"]
    ) -> tuple[Float[Array, "nodes m"], ...]:
        if self.draw is not None:
            values = tuple(jnp.where(self.draw > 0, a * self.draw, 0) for a in values)
        return leaf_sums(kernels, self.leaf, values, len(self.total_g))


def gather_values(
    value: Float[Array, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
    value = lax.optimization_barrier(value)  # or XLA works it out again for every row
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
        leaves.objective, leaves.scores, lambda rows: leaves.add_up(kernels, rows)[0]
    )
    # With a unit diagonal, the repair does not depend on the outputs' units.
    size = leaves.total_h + rules.l2
    scale = jnp.where((size > 0) & learning, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    matrix = jnp.where(eye, 1, hessian * scale[:, :, None] * scale[:, None, :])
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    pull = clip(leaves.total_g, -rules.l1, rules.l1) - leaves.total_g
    return scale * (_repaired_inverse(matrix) * (scale * pull)[:, None]).sum(axis=-1)


def _inverted(eigenvalues: Array) -> Array:
    return 1 / jnp.maximum(jnp.abs(eigenvalues), _SMALLEST_EIGENVALUE)


@jax.custom_jvp
def _repaired_inverse(matrix: Float[Array, "nodes k k"]) -> Float[Array, "nodes k k"]:
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    return _product(vectors * _inverted(eigenvalues)[:, None], vectors.mT)


@_repaired_inverse.defjvp
def _repaired_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By divided differences, as `eigh` has no derivative where eigenvalues repeat."""
    eigenvalues, vectors = jnp.linalg.eigh(primals[0])
    values, slopes = jax.jvp(_inverted, (eigenvalues,), (jnp.ones_like(eigenvalues),))
    gap = eigenvalues[:, :, None] - eigenvalues[:, None]
    close = jnp.abs(gap) < 1e-2 * _SMALLEST_EIGENVALUE
    divided = (values[:, :, None] - values[:, None]) / jnp.where(close, 1, gap)
    change = _product(_product(vectors.mT, tangents[0]), vectors)
    change *= jnp.where(close, slopes[:, None], divided)
    return _repaired_inverse(*primals), _product(_product(vectors, change), vectors.mT)


def search_multiples(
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

    def find(
        leaves: Leaves, step: Array, wanted: Array, rate: Array, kinked: Array
    ) -> tuple[Array, Array]:
        skip = jnp.ones(1 if leaves.objective.coupled else len(step), step.dtype), jnp.bool_(False)
        return lax.cond(
            wanted,
            lambda: _find_multiples(kernels, leaves, step, rate, kinked, always),
            lambda: skip,
        )

    multiple, poor = undifferentiated(find, leaves, step, wanted, rate, guards.kinked)
    solved = (multiple != 1) & (multiple > 0)
    arguments = partial(_smooth_slope, kernels), solve_each, multiple, (leaves, step, guards)
    moving = lax.cond(solved.any(), lambda: as_root(*arguments), lambda: multiple)
    return jnp.broadcast_to(jnp.where(solved, moving, multiple), (len(step),)), poor


def _penalty_slope(leaves: Leaves, step: Float[Array, "nodes w"], multiple: Array | int) -> Array:
    rules, size = leaves.rules, jnp.abs(step)
    pull = rules.l2 * size * jnp.reshape(multiple, (-1, 1))
    return ((rules.l1 + jnp.where(pull > leaves.most_pull, leaves.most_pull, pull)) * size).sum(1)


def _smooth_slope(kernels: Kernels, multiple: Array, arguments: tuple) -> Array:
    """What the search brings to zero, in a form that has derivatives."""
    leaves, step, guards = arguments
    objective, k = leaves.objective, len(leaves.scores)
    direction = gather_values(step, leaves.leaf, leaves.output, k)
    moved = leaves.scores + gather_values(step * multiple[:, None], leaves.leaf, leaves.output, k)
    width = ratio(0.5, jnp.abs(step / guards.reach).max(axis=1))[leaves.leaf]
    slopes = finite_or_zero(smooth_slopes(objective, moved, direction, width, guards.kinked.any()))
    if objective.coupled:
        return slopes + _penalty_slope(leaves, step, multiple).sum()
    return leaves.add_up(kernels, slopes[None])[0][:, 0] + _penalty_slope(leaves, step, multiple)


def _true_slopes(kernels: Kernels, leaves: Leaves, step: Float[Array, "nodes w"]) -> Callable:
    """Each leaf's slope at a multiple of its step. It is infinite where that has gone too far."""
    objective, k = leaves.objective, len(leaves.scores)
    direction = gather_values(step, leaves.leaf, leaves.output, k)
    was_finite = (leaves.g != 0).any(axis=0)
    before = jnp.zeros(1, step.dtype) if objective.coupled else objective.terms(leaves.scores)
    ceiling = before + _ROUNDING * jnp.abs(before)
    cliff = _CLIFF * (finite_or_zero(jnp.abs(before)).sum() + jnp.abs(leaves.total_g * step).sum())

    def each_leaf(multiple: Array) -> Array:
        return jnp.broadcast_to(multiple[:, None], (len(step), 1))

    def slope(multiple: Array) -> Array:
        moved = leaves.scores + direction * gather_values(each_leaf(multiple), leaves.leaf, 0, 1)
        terms, gradient = objective.evaluate(moved)
        rows = slopes_along(terms, gradient, direction, was_finite).sum(axis=0)
        # Past a hill the slope can be level or downhill again, and only the value shows the climb.
        # A row that has left the loss's domain counts as a climb that nothing makes up for.
        rise = jnp.zeros_like(rows) if objective.coupled else finite_or_zero(terms - ceiling)
        rise = jnp.where(jnp.isfinite(rows), rise, jnp.minimum(cliff, _HIGHEST_CLIFF))
        slopes, rise = leaves.add_up(kernels, finite_or_zero(rows)[None], rise[None])
        slopes, rise = slopes[:, 0] + _penalty_slope(leaves, step, multiple), rise[:, 0]
        climbed = (rise > 0) & (slopes * multiple < rise)  # never, if it is convex
        return _by_line(leaves, jnp.where(climbed, jnp.inf, slopes))

    return slope


def _by_line(leaves: Leaves, slopes: Float[Array, " nodes"]) -> Float[Array, " #nodes"]:
    return slopes.sum(keepdims=True) if leaves.objective.coupled else slopes


def _exponential_crossing(change: Array) -> Array:
    """Where `(exp(c t) - 1) / c` reaches 1, if at `t = 1` it is `change`. At most about 2."""
    c = jnp.log(change)
    c = jnp.maximum(c + jnp.log1p(c), -0.8)
    return jnp.where(jnp.abs(c) < 1e-3, 1, jnp.log1p(c) / c)


def _find_multiples(
    kernels: Kernels,
    leaves: Leaves,
    step: Float[Array, "nodes w"],
    rate: Float[Array, " w"],
    kinked: Bool[Array, " k"],
    always: bool,
) -> tuple[Float[Array, " #nodes"], Bool[Array, ""]]:
    initial = (leaves.total_g * step).sum(axis=1) + _penalty_slope(leaves, step, 0)
    initial = _by_line(leaves, initial)
    tolerance, max_trials = (1e-4, 24) if always else (1e-2, 10)
    slack: Any = 0.0
    guess = jnp.ones_like(initial)
    if step.dtype == np.float64:  # asked for by those who check derivatives, among others
        tolerance, max_trials = 1e-9, 40
    elif leaves.objective.sample is not None and not always:
        # Each trial is a pass over many rows, and later rounds mend what a small step misses.
        slack = jnp.minimum(_MOST_SLACK, ratio(_SLACK_AT_FULL_RATE, jnp.abs(rate).max()))
        guess = jnp.where(kinked.all(), _KINKED_GUESS, guess)

    def is_poor(slopes: Array) -> Array:
        return ~(jnp.where(initial < 0, jnp.abs(slopes), 0).sum() <= _POOR * jnp.abs(initial).sum())

    def settle(slopes: Array) -> Array:
        change = 1 - slopes / initial  # over what the Newton step expected
        enough = (slack > _MOST_SLACK / 2) & ~kinked.any() & (change > 0.6) & (change < jnp.inf)
        good = (guess == 1) & ~is_poor(slopes) & (slopes <= -initial)
        return jnp.where(good, 1, jnp.where(enough, _exponential_crossing(change), jnp.nan))

    slope = _true_slopes(kernels, leaves, step)
    # A leaf of one class has no minimum, and any long stride would pass for one. Aim just short.
    aim = tolerance * initial if always else 0
    crossing = find_crossing(
        lambda multiple: slope(multiple) - aim,
        initial - aim,
        guess,
        flat=(tolerance + slack) * jnp.abs(initial) + aim / 2,
        tolerance=tolerance,
        max_trials=max_trials,
        settle=None if always else settle,
        neglect=slack / 2,
        pursue=_KINKED_PURSUIT * (guess != 1),
    )
    poor = is_poor(crossing.first_slope) | always | (guess != 1).any()
    return jnp.where(poor | (initial < 0), crossing.distance, 1), poor
