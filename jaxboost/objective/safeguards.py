"""The parabola that stands for each row's loss while a tree is grown.

There are three *views* of the loss. `boosting/contract.py` chooses one for each round.

- `LOCAL`: the loss's own Hessian or, where the loss is rough, a parabola around the row's minimum.
- `GRADIENT`: the gradient alone, with the same curvature in every row.
- `DISTANT`: a parabola around the row's best point however far away, even across flat ground.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.objective.implicit import undifferentiated
from jaxboost.objective.objective import Objective
from jaxboost.objective.survey import FAR, Point, Survey, scan_far
from jaxboost.runtime.arrays import AnyArray, ratio

LOCAL, GRADIENT, DISTANT = VIEWS = range(3)

_KINK_WIDTH = 3.0  # in reaches
_OCTAVES, _HALVINGS = 10, 6  # of the search for a row's own minimum, around 8 reaches


class Derivatives(NamedTuple):
    """The loss around the current scores, for the `w` outputs from `output` on."""

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""] | int
    g: Float[Array, "w n"]
    split_g: Float[Array, "w n"]  # the gradient that splits are chosen by: `g`, except near kinks
    h: Float[Array, "w n"]
    rate: Float[Array, " w"]
    stand_in: Bool[AnyArray, " w"]  # `h` is not the loss's own, so leaves need a line search
    distant: Bool[AnyArray, " w"]  # `g` may be flat, so leaves follow `split_g` too

    def of_outputs(self, first: Int[Array, ""], width: int) -> "Derivatives":
        """The part that one tree fits."""
        return Derivatives(self.objective, self.scores, first, *of_outputs(self[3:], first, width))


def of_outputs(tree: Any, first: Any, width: int, axis: int = 0) -> Any:
    """Some outputs of each array that has them."""

    def take(values: Array) -> Array:
        whole = not values.ndim or values.shape[axis] == width
        return values if whole else lax.dynamic_slice_in_dim(values, first, width, axis)

    return jax.tree.map(take, tree)


def safeguard(
    method: str, point: Point, rate: Float[Array, " k"], survey: Survey, view: Int[AnyArray, ""]
) -> Derivatives:
    """The derivatives that `step=method` uses in this view."""
    (objective, scores, g, h), none = point, jnp.zeros(len(rate), bool)
    if method == "newton":
        return Derivatives(objective, scores, 0, g, g, h, rate, none, none)
    if method == "gradient":
        h = _even_curvature(point, survey.reach)
        return Derivatives(objective, scores, 0, g, g, h, rate, ~none, none)

    reach, distant = jnp.asarray(survey.reach), (view == DISTANT) & survey.stranded
    even = (view == GRADIENT) | (survey.rough & objective.coupled)
    rounded = survey.rough & ~even & ~distant

    def own() -> tuple[Array, Array]:
        return g, _floored(point, reach)

    def stand_ins() -> tuple[Array, Array]:
        found = _where(even, (g, _even_curvature(point, reach)), own())
        if not objective.coupled:
            found = _where(rounded, _around_minima(point, reach, rounded), found)
            found = _where(distant, undifferentiated(_towards_best, point, reach, distant), found)
        # A kink can block the move that all rows share, whose penalty would then bar every split.
        shared = ratio(*(a.sum(axis=1) for a in found)) * (even | rounded)
        return found[0] - shared[:, None] * found[1], found[1]

    stand_in = even | rounded | distant
    found = lax.cond(stand_in.any(), stand_ins, own)
    return Derivatives(objective, scores, 0, g, *found, rate, stand_in, distant)


def _where(outputs: Bool[Array, " k"], chosen: tuple, others: tuple) -> tuple:
    return jax.tree.map(lambda a, b: jnp.where(outputs[:, None], a, b), chosen, others)


def _floored(point: Point, reach: Float[AnyArray, " k"]) -> Float[Array, "k n"]:
    """Enough curvature that no row's step is far. A parabola keeps its own, however far."""
    sample, h = point.objective.sampled(point.h)
    half_mean = ratio(jnp.abs(h).sum(axis=1), 2 * sample.weight.sum())[:, None]
    floor = jnp.abs(point.g) * (1 / (FAR * reach[:, None]))
    return jnp.maximum(point.h, jnp.minimum(floor, half_mean * point.objective.weight))


def _even_curvature(point: Point, reach: Float[AnyArray, " k"]) -> Float[Array, "k n"]:
    """Least squares on the gradient, in which an average row's step is two reaches."""
    weight = point.objective.weight
    return ratio(jnp.abs(point.g).sum(axis=1), 2 * reach * weight.sum())[:, None] * weight


def _around_minima(
    point: Point, reach: Float[Array, " k"], outputs: Bool[Array, " k"]
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The derivatives of a parabola that has its minimum where the row does.

    This is reweighted least squares: a row far from its minimum is free to move a long way. Within
    a few reaches the kink is rounded off, or a row on it would let nothing move.
    """
    (_, _, g, h), weight = point, point.objective.weight
    distance = undifferentiated(_own_distances, point, reach, outputs) * (g != 0)
    # A row with no gradient may be on a kink, so it resists a move as an average row would.
    size = jnp.abs(g)
    average = ratio(size.sum(axis=1), (weight * (g != 0)).sum(axis=1))
    size = jnp.where(g == 0, average[:, None] * weight, size)
    length = jnp.hypot(distance, _KINK_WIDTH)
    return g * (distance / length), jnp.maximum(h, size / (length * reach[:, None]))


def _own_distances(
    point: Point, reach: Float[Array, " k"], moved: Bool[Array, " k"]
) -> Float[Array, "k n"]:
    """Roughly how many reaches each row must go to lose half of its slope."""

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distance, factor = state
        short = point.slopes(reach[:, None] * distance, moved) < -jnp.abs(point.g) / 2
        return distance * jnp.where(short, factor, 1 / factor), jnp.sqrt(factor)

    first = jnp.full_like(point.g, 8), jnp.full((), 2 ** (_OCTAVES / 2), point.g.dtype)
    return lax.fori_loop(0, _HALVINGS * moved.any(), halve, first)[0]


def _towards_best(
    point: Point, reach: Float[Array, " k"], outputs: Bool[Array, " k"]
) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
    """The derivatives of a Huber loss that takes stranded rows to their best, and holds others."""
    (move, fall, hidden), weight = scan_far(point, reach, outputs), point.objective.weight
    move, fall, total = move * hidden, fall * hidden, partial(jnp.sum, axis=1, keepdims=True)
    slopes = total(ratio(fall, jnp.abs(move)))
    length = jnp.maximum(jnp.abs(move), ratio(total(fall), slopes))
    h = ratio(weight * ratio(slopes, total(weight * hidden)), length)
    return -h * move, h
