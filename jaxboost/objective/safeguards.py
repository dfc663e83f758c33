"""Derivatives that a Newton step can trust, whatever the loss's own are.

The *reach* is the loss's own unit of length: move every row downhill by that distance, and the
total slope halves. Curvature is floored so that no step exceeds a fixed number of reaches.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.objective.derivatives import differentiate
from jaxboost.objective.implicit import as_root, solve_each, undifferentiated
from jaxboost.objective.line_search import FARTHEST, Stop, find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.runtime.arrays import AnyArray, ratio

_REACHES_PER_STEP = 16.0
_KINK_WIDTH = 3.0  # in reaches
_OCTAVES, _HALVINGS = 10, 6  # of the search for a row's own minimum, around 8 reaches
_OUTPUTS_MOVED_APART = 16
_MOST_THINNING = 8  # of the sample, as each row of many outputs costs more
_PERIOD = 16
_LINEAR = 1e-3


class Safeguards(NamedTuple):
    """What earlier rounds have found out about the loss near the current scores."""

    reach: Float[AnyArray, " k"]
    quadratic: Bool[AnyArray, " k"]  # the Hessian predicted every row's slope one reach away
    kinked: Bool[AnyArray, " k"]  # it missed most of the change in slope
    peak_null_gain: Float[AnyArray, " k"]  # the largest of any round
    needs_line_search: Bool[AnyArray, ""]  # the last Newton step that was tried missed by much
    unfitted: Float[AnyArray, ""]  # the share of g² that the last round's splits left unexplained

    @classmethod
    def unmeasured(cls, k: int, dtype: Any) -> "Safeguards":
        no, zeros = np.zeros(k, bool), np.zeros(k, dtype)
        return cls(zeros + 1, no, no, zeros, np.array(False), np.zeros((), dtype))


class RowScale(NamedTuple):
    """The size of a typical row, which the "auto" parameters are measured in."""

    mean_hessian: Float[Array, " k"]
    harmonic_hessian: Float[Array, " k"]  # the harmonic mean of those that are positive
    null_gain: Float[Array, " k"]  # mean g² over mean Hessian: the gain of a split that fits noise


class Derivatives(NamedTuple):
    """The loss around the current scores, for the `w` outputs from `output` on."""

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""] | int
    g: Float[Array, "w n"]
    split_g: Float[Array, "w n"]  # the gradient that splits are chosen by: `g`, except near kinks
    h: Float[Array, "w n"]
    rate: Float[Array, " w"]
    scale: RowScale
    guards: Safeguards
    n_rows: Float[AnyArray, ""]  # of positive weight
    trial_due: Bool[AnyArray, ""]  # whether to try the Newton step on the true loss

    def of_outputs(self, first: Int[Array, ""], width: int) -> "Derivatives":
        """The part that one tree fits."""
        parts = jax.tree.map(lambda a: take_outputs(a, first, width) if a.ndim else a, self[3:])
        return Derivatives(self.objective, self.scores, first, *parts)


def take_outputs(values: Array, first: Any, width: int, axis: int = 0) -> Array:
    whole = values.shape[axis] == width
    return values if whole else lax.dynamic_slice_in_dim(values, first, width, axis)


def safeguard(
    method: str,
    objective: Objective,
    scores: Float[Array, "k n"],
    g: Float[Array, "k n"],
    h: Float[Array, "k n"],
    rate: Float[Array, " k"],
    guards: Safeguards,
    n_rows: Float[AnyArray, ""],
    age: Int[AnyArray, ""],
) -> Derivatives:
    """The derivatives that `step=method` uses, `age` rounds after this loss's first."""
    if len(g) > 1:  # an output that does not learn should not choose splits
        g = jnp.where(rate[:, None] != 0, g, 0)
    split_g = g
    if method != "newton":  # the loss changes fastest at the start
        due = (age % _PERIOD == 0) | (age & (age - 1) == 0)
        guards = lax.cond(due, measure, lambda *_: guards, objective, scores, guards)
    if method == "auto":
        split_g, h = _floor_and_round_off(_Point(objective, scores, g, h), guards)
    elif method == "gradient":  # least squares on g, in which an average row's step is two reaches
        weight = objective.weight
        h = ratio(jnp.abs(g).sum(axis=1), 2 * guards.reach * weight.sum())[:, None] * weight
    scale = _row_scale(objective, split_g, h)
    guards = guards._replace(peak_null_gain=jnp.maximum(guards.peak_null_gain, scale.null_gain))
    trial_due = (age % (2 * _PERIOD) == 0) | (age == _PERIOD // 4)  # it is a pass over all rows
    return Derivatives(objective, scores, 0, g, split_g, h, rate, scale, guards, n_rows, trial_due)


def update_safeguards(used: Derivatives, gain: Array, searched: Array, copies: int) -> Safeguards:
    """After a round whose trees, `copies` for each output, had this total gain."""
    possible = used.scale.null_gain.sum() * used.n_rows * copies
    unfitted = lax.stop_gradient(jnp.maximum(1 - ratio(gain, possible), 0)).astype(used.g.dtype)
    return used.guards._replace(needs_line_search=searched, unfitted=unfitted)


def _row_scale(objective: Objective, g: Float[Array, "k n"], h: Float[Array, "k n"]) -> RowScale:
    def over(rows: Objective, g: Array, h: Array) -> RowScale:
        n = (rows.weight > 0).sum().astype(h.dtype)
        average = jnp.abs(h).sum(axis=1) / n
        scale = ratio(1.0, average)[:, None]
        counted = h * scale > 1e-12
        inverses = ratio(1.0, h * scale * counted).sum(axis=1)
        low = average * ratio(counted.sum(axis=1).astype(h.dtype), inverses)
        return RowScale(average, low, (g * scale * g).sum(axis=1) / n)

    estimate = over(*objective.sampled(g, h))
    if not objective.is_large:
        return estimate
    return lax.cond((estimate.null_gain > 0).all(), lambda: estimate, lambda: over(objective, g, h))


class _Point(NamedTuple):
    objective: Objective
    scores: Float[Array, "k n"]
    g: Float[Array, "k n"]
    h: Float[Array, "k n"]

    def slopes(
        self, distance: Float[AnyArray, "k #n"], moved: Bool[AnyArray, " k"]
    ) -> Float[Array, "k n"]:
        """After moving some outputs of every row downhill."""
        direction = -jnp.sign(self.g) * moved[:, None]
        return slopes_along(*self.objective.evaluate(self.scores + distance * direction), direction)

    def excess(self, distance: Float[Array, " k"], moved: Bool[Array, " k"]) -> Float[Array, " k"]:
        """Zero at the reach. A row past its minimum counts as flat, so a few cannot decide."""
        left = jnp.minimum(self.slopes(distance[:, None], moved), 0)
        return (left + jnp.abs(self.g) / 2).sum(axis=1) * moved


def _blocks(n_outputs: int) -> Bool[Array, "blocks k"]:
    """The outputs that move together: each alone, unless there are too many."""
    if n_outputs <= _OUTPUTS_MOVED_APART:
        return jnp.eye(n_outputs, dtype=bool)
    return jnp.ones((1, n_outputs), bool)


def measure(objective: Objective, scores: Float[Array, "k n"], last: Safeguards) -> Safeguards:
    objective, scores = objective.sampled(scores, stride=min(_MOST_THINNING, len(scores) // 2 or 1))
    point = _Point(objective, scores, *differentiate(objective, scores))
    reach, quadratic, kinked = undifferentiated(_survey, point, last.reach)

    def excess(reach: Array, point: _Point) -> Array:
        return lax.map(lambda moved: point.excess(reach, moved), _blocks(len(reach))).sum(axis=0)

    reach = jnp.where(reach > 0, as_root(excess, solve_each, reach, point), last.reach)
    return last._replace(reach=reach, quadratic=quadratic, kinked=kinked)


def _survey(point: _Point, guess: Float[Array, " k"]) -> tuple[Array, Array, Array]:
    size, h = jnp.abs(point.g), point.h
    half, tolerance = size.sum(axis=1) / 2, float(np.finfo(size.dtype).eps) ** 0.6

    def survey_block(moved: Array) -> tuple[Array, Array, Array]:
        stop = Stop(slope=tolerance * half, rtol=tolerance, max_trials=60)
        excess = partial(point.excess, moved=moved)
        reach = find_crossing(excess, -half * moved, guess, stop).distance
        # Rows whose own loss falls for ever may keep the slope from halving. That is no length.
        found = reach <= FARTHEST
        reach, moved = jnp.where(found, reach, 0), moved & found
        # A little beyond it, since a kinked loss may have its very kinks at the reach.
        distance = 1.25 * reach[:, None]
        actual, expected = finite_or_zero(point.slopes(distance, moved)) + size, h * distance
        linear = (jnp.abs(actual - expected) <= _LINEAR * expected + 1e-5 * size) & (h > 0)
        missed = jnp.maximum(actual - 4 * jnp.abs(expected), 0).sum(axis=1)
        kinked = 2 * missed > jnp.abs(actual).sum(axis=1)
        return reach * moved, (linear | (size == 0)).all(axis=1) & moved, kinked & moved

    reach, quadratic, kinked = lax.map(survey_block, _blocks(len(size)))
    return reach.sum(axis=0), quadratic.any(axis=0), kinked.any(axis=0)


def _floor_and_round_off(point: _Point, guards: Safeguards) -> tuple[Float[Array, "k n"], ...]:
    """The gradient to choose splits by, and the curvature for both splits and leaves."""
    (objective, _, g, h), reach, kinked = point, guards.reach[:, None], guards.kinked[:, None]
    floor = jnp.abs(g) * (1 / (_REACHES_PER_STEP * reach))
    h = jnp.where(guards.quadratic[:, None] & (h > 0), h, jnp.maximum(h, floor))
    if objective.coupled:
        return g, h

    def round_off_kinks() -> tuple[Array, Array]:
        # A kinked loss's gradient does not say how far a row has to go. Rows near their minimum
        # should count for little, and those far from it should be free to move a long way.
        distance = undifferentiated(_own_distances, point, guards)
        length = jnp.hypot(distance, _KINK_WIDTH)
        floored = h * (_REACHES_PER_STEP * reach) <= 1.001 * jnp.abs(g)
        secant = h * jnp.minimum(1, _REACHES_PER_STEP / (2 * length))
        # A leaf's outputs share one line search, so beside a smooth one the step must be realistic.
        secant *= jnp.where(kinked.all(), 1, _REACHES_PER_STEP / _KINK_WIDTH)
        return jnp.where(kinked, g * (distance / length), g), jnp.where(kinked & floored, secant, h)

    return lax.cond(kinked.any(), round_off_kinks, lambda: (g, h))


def _own_distances(point: _Point, guards: Safeguards) -> Float[Array, "k n"]:
    """How many reaches each row is from its own minimum, roughly."""

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distance, factor = state
        short = point.slopes(guards.reach[:, None] * distance, guards.kinked) < 0
        return distance * jnp.where(short, factor, 1 / factor), jnp.sqrt(factor)

    first = jnp.full_like(point.g, 8), jnp.full((), 2 ** (_OCTAVES / 2), point.g.dtype)
    return lax.fori_loop(0, _HALVINGS * guards.kinked.any(), halve, first)[0]
