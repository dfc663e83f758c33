"""A line search on the true loss in every leaf of a tree at once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.objective.implicit import as_root, smooth_slopes, solve_each, undifferentiated
from jaxboost.objective.line_search import Shortcuts, Stop, find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.objective.safeguards import Derivatives
from jaxboost.objective.survey import NEGLIGIBLE, Survey
from jaxboost.runtime.arrays import AnyArray, ratio
from jaxboost.tree.protocol import Kernels, leaf_sums

_POOR = 0.5  # a Newton step is poor if it leaves this share of the slope, or overshoots by it
_CLIFF, _HIGHEST_CLIFF = 1e4, 1e28  # times the total loss, and what float32 can still add up
_SLACK_AT_FULL_RATE = 0.002  # the share of the slope that a search may leave
_LEVEL = 1e-4  # as a share of the first slope
_MOST_TRIALS, _AIMING_TRIALS = 40, 8


class Search(NamedTuple):
    """What a line search needs from earlier rounds."""

    wanted: Bool[AnyArray, ""]  # even if the Hessian is the loss's own
    stalled: Bool[AnyArray, ""]
    survey: Survey


class Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores."""

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""] | int  # the first that the tree adds to
    leaf: Int[Array, " n"]
    factor: Float[Array, " n"] | None  # as in `RowSample`
    g: Float[Array, "w n"]  # times that factor
    total_g: Float[Array, "nodes w"]
    total_h: Float[Array, "nodes w"]
    l1: Float[AnyArray, ""]
    l2: Float[AnyArray, " w"]
    max_l2_slope: Float[Array, " w"]  # in a line search

    def add_up(self, kernels: Kernels, *values: Float[Array, "m n"]) -> tuple[Array, ...]:
        """Each array's `(nodes, m)` sums over the sampled rows."""
        if self.factor is not None:
            values = tuple(jnp.where(self.factor > 0, a * self.factor, 0) for a in values)
        return leaf_sums(kernels, self.leaf, values, len(self.total_g))

    def by_row(self, value: Float[Array, "nodes w"]) -> Float[Array, "k n"]:
        return gather_values(value, self.leaf, self.output, len(self.scores))


def gather_values(
    value: Float[AnyArray, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
    value = lax.optimization_barrier(jnp.asarray(value))  # or XLA works it out for every row
    update = value.T.at[:, leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return update if len(update) == k else jnp.where(jnp.arange(k)[:, None] == output, update, 0)


def aim(
    kernels: Kernels,
    leaves: Leaves,
    step: Float[Array, "nodes k"],
    derivatives: Derivatives,
    search: Search,
) -> Float[Array, "nodes k"]:
    """A step whose outputs each go about as far as their own slopes lead.

    With one length for all, an output at its kink would hold back the others. Beside a smooth
    output, such as a scale, that slows overfitting, so there it waits for a stall.
    """

    def find(wanted: Array, leaves: Leaves, step: Array) -> Array:
        lengths = partial(_own_lengths, kernels, leaves, step)
        return lax.cond(wanted, lengths, lambda: jnp.ones_like(step))

    rough = search.survey.rough
    wanted = (rough.all() | (rough.any() & search.stalled)) & ~derivatives.distant.any()
    return step * undifferentiated(find, wanted, leaves, step)


def _own_lengths(
    kernels: Kernels, leaves: Leaves, step: Float[Array, "nodes k"]
) -> Float[Array, "nodes k"]:
    direction, was_finite = leaves.by_row(step), (leaves.g != 0).any(axis=0)

    def slope(lengths: Array) -> Array:
        lengths = lengths.reshape(step.shape)
        at = leaves.objective.evaluate(leaves.scores + leaves.by_row(step * lengths))
        rows = jnp.clip(slopes_along(*at, direction, was_finite), -_HIGHEST_CLIFF, _HIGHEST_CLIFF)
        return (leaves.add_up(kernels, rows)[0] + _penalty_slopes(leaves, step, lengths)).ravel()

    initial = (leaves.total_g * step + _penalty_slopes(leaves, step, 0)).ravel()
    stop = Stop(NEGLIGIBLE * jnp.abs(initial), rtol=_POOR, max_trials=_AIMING_TRIALS)
    return find_crossing(slope, initial, jnp.ones_like(initial), stop).distance.reshape(step.shape)


def line_search(
    kernels: Kernels,
    leaves: Leaves,
    step: Float[Array, "nodes w"],
    derivatives: Derivatives,
    search: Search,
    params: Params,
) -> tuple[Float[Array, " nodes"], Bool[Array, ""]]:
    """The multiple of each leaf's step that minimises its penalised loss, and if it was needed.

    Where rows are coupled, so are the leaves, and they share one multiple. A Newton step that is
    good enough stays as it is.
    """
    n_lines, real = 1 if leaves.objective.coupled else len(step), step.dtype
    stand_in, exact = derivatives.stand_in, params.step == "gradient"

    def find(wanted: Array, *arguments: Any) -> tuple[Array, Array]:
        # It must close over no array, not even a constant, or `vmap` leaks a tracer.
        search = partial(_find_multiples, kernels, exact, *arguments)
        return lax.cond(wanted, search, lambda: (jnp.ones(n_lines, real), jnp.bool_(False)))

    wanted = search.wanted | stand_in.any()
    known = derivatives.rate, stand_in.any(), derivatives.distant.any(), search.survey.rounding
    multiple, needed = undifferentiated(find, wanted, leaves, step, *known)
    solved = (multiple != 1) & (multiple > 0)
    arguments = leaves, step, search.survey
    equation = partial(_smooth_slope, kernels), solve_each, multiple, arguments
    moving = lax.cond(solved.any(), lambda: as_root(*equation), lambda: multiple)
    return jnp.broadcast_to(jnp.where(solved, moving, multiple), (len(step),)), needed


def _find_multiples(
    kernels: Kernels,
    exact: bool,
    leaves: Leaves,
    step: Float[Array, "nodes w"],
    rate: Float[Array, " w"],
    stand_in: Bool[Array, ""],
    distant: Bool[Array, ""],
    rounding: Float[Array, ""],
) -> tuple[Float[Array, " #nodes"], Bool[Array, ""]]:
    initial = (leaves.total_g * step).sum(axis=1) + _penalty_slope(leaves, step, 0)
    initial = _by_line(leaves, initial)

    def is_needed(slopes: Array) -> Array:
        left = jnp.where(initial < 0, jnp.fmin(jnp.abs(slopes), -initial), 0).sum()
        return stand_in | ~(left <= _POOR * jnp.abs(initial).sum())

    def accept_guess(slopes: Array) -> Array:
        return ~is_needed(slopes) & (slopes <= -initial)

    # A smooth slope is brought to zero in a few secant steps, up to its last digits. A kinked one
    # takes many, each a pass over the rows, and later rounds mend what a small step misses.
    eps = float(jnp.finfo(step.dtype).eps)
    loose = _SLACK_AT_FULL_RATE / jnp.maximum(rate.max(), 0.1) ** 2
    slack = 1e3 * eps if exact else jnp.where(stand_in, loose, 1e5 * eps)
    slope = _true_slopes(kernels, leaves, step, rounding, -initial, stand_in, distant)
    stop = Stop(slack * jnp.abs(initial), rtol=slack / 4, max_trials=_MOST_TRIALS)
    shortcuts = Shortcuts(accept_guess, 0.0 if exact else slack / 2)
    guess = jnp.ones_like(initial)
    crossing = find_crossing(slope, initial, guess, stop, shortcuts)
    needed = is_needed(crossing.slope_at_guess)
    return jnp.where(needed | (initial < 0), crossing.distance, 1), needed


def _true_slopes(
    kernels: Kernels,
    leaves: Leaves,
    step: Float[Array, "nodes w"],
    rounding: Float[Array, ""],
    steepness: Float[Array, " #nodes"],
    stand_in: Bool[Array, ""],
    distant: Bool[Array, ""],
) -> Callable[[Array], Array]:
    """Each leaf's slope at a multiple of its step. It is infinite where that has gone too far."""
    objective, direction = leaves.objective, leaves.by_row(step)
    was_finite, weight = (leaves.g != 0).any(axis=0), objective.weight
    before = jnp.zeros(1, step.dtype) if objective.coupled else objective.terms(leaves.scores)
    ceiling = before + weight * (rounding / weight.sum())
    cliff = _CLIFF * (finite_or_zero(jnp.abs(before)).sum() + jnp.abs(leaves.total_g * step).sum())

    def slope(multiple: Array) -> Array:
        each = gather_values(jnp.broadcast_to(multiple[:, None], (len(step), 1)), leaves.leaf, 0, 1)
        terms, gradient = objective.evaluate(leaves.scores + direction * each)
        rows = slopes_along(terms, gradient, direction, was_finite).sum(axis=0)
        # Past a hill the slope can be flat or downhill again, and only the value shows the climb.
        # A row that has left the loss's domain counts as a climb that nothing makes up for.
        rise = jnp.zeros_like(rows) if objective.coupled else finite_or_zero(terms - ceiling)
        rise = jnp.where(jnp.isfinite(rows), rise, jnp.minimum(cliff, _HIGHEST_CLIFF))
        sums = leaves.add_up(kernels, finite_or_zero(rows)[None], rise[None])
        slopes, rise = (_by_line(leaves, a[:, 0]) for a in sums)
        # Where a loss levels out, any long stride would pass for its minimum. Seek the near edge.
        too_far = stand_in & (jnp.abs(slopes) < _LEVEL * steepness)
        if not objective.coupled:  # Armijo's rule, or a wavy loss would be followed for ever
            too_far |= rise > -NEGLIGIBLE * steepness * multiple
        too_far &= ~(distant & (multiple <= 1))  # such a step may cross flat ground
        slopes += _by_line(leaves, _penalty_slope(leaves, step, multiple))
        return jnp.where((rise > 0) | too_far, jnp.inf, slopes)

    return slope


def _smooth_slope(kernels: Kernels, multiple: Array, arguments: tuple) -> Array:
    """What the search brings to zero, in a form that has derivatives."""
    leaves, step, survey = arguments
    objective, direction = leaves.objective, leaves.by_row(step)
    moved = leaves.scores + leaves.by_row(step * multiple[:, None])
    width = ratio(0.5, jnp.abs(step / survey.reach).max(axis=1))[leaves.leaf]
    slopes = finite_or_zero(smooth_slopes(objective, moved, direction, width, survey.rough.any()))
    if objective.coupled:
        return slopes + _penalty_slope(leaves, step, multiple).sum()
    return leaves.add_up(kernels, slopes[None])[0][:, 0] + _penalty_slope(leaves, step, multiple)


def _penalty_slope(leaves: Leaves, step: Float[Array, "nodes w"], multiple: Array | int) -> Array:
    return _penalty_slopes(leaves, step, jnp.reshape(multiple, (-1, 1))).sum(axis=1)


def _penalty_slopes(leaves: Leaves, step: Float[Array, "nodes w"], lengths: Array | int) -> Array:
    size, limit = jnp.abs(step), leaves.max_l2_slope
    l2_slope = leaves.l2 * size * lengths
    return (jnp.where(l2_slope > limit, limit, l2_slope) + leaves.l1) * size


def _by_line(leaves: Leaves, slopes: Float[Array, " nodes"]) -> Float[Array, " #nodes"]:
    return slopes.sum(keepdims=True) if leaves.objective.coupled else slopes
