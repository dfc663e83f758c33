"""Measuring the loss around the current scores, which a fit does every few rounds.

The *reach* is the loss's own unit of length: move every row downhill by that distance, and the
total slope halves. All other distances are counted in reaches, so none depends on the units.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.objective.implicit import as_root, solve_each, undifferentiated
from jaxboost.objective.line_search import FARTHEST, Stop, find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.runtime.arrays import AnyArray, ratio

FAR = 16.0  # in reaches
NEGLIGIBLE = 0.02  # as a share
_OUTPUTS_MOVED_APART = 16
_MOST_THINNING = 8  # of the sample, as each row of many outputs costs more
_SCAN_SIZES = 8  # of moves, from one reach up by factors of four


class Survey(NamedTuple):
    """What was last found out about the loss."""

    reach: Float[AnyArray, " k"]
    # Most of the gradient is in rows whose Newton step would be far, as with a kinked loss.
    rough: Bool[AnyArray, " k"]
    # A rough loss's steeper side over its mean slope: 1 if it is symmetric, 5 for a 0.9 quantile.
    lopsided: Float[AnyArray, " k"]
    rounding: Float[AnyArray, ""]  # the error of the total loss
    stranded: Bool[AnyArray, " k"]  # many rows have a lower loss that their gradient does not show
    convex: Bool[AnyArray, ""]  # with a positive Hessian in nearly every row
    bends: Bool[AnyArray, ""]  # the Hessian changes, so it is no parabola
    # The share of the rows that is worth counting. It is small if one class is rare.
    informative: Float[AnyArray, " k"]

    @classmethod
    def none(cls, k: int, dtype: Any) -> "Survey":
        no, ones = np.zeros(k, bool), np.ones(k, dtype)
        return cls(ones, no, ones, np.zeros((), dtype), no, np.array(False), np.array(True), ones)


class Point(NamedTuple):
    """The loss at some scores, with its gradient and the diagonal of its Hessian."""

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

    def sampled(self) -> "Point":
        stride = min(_MOST_THINNING, len(self.g) // 2 or 1)
        return Point(*self.objective.sampled(self.scores, self.g, self.h, stride=stride))


def survey(point: Point, last: Survey) -> Survey:
    reach = measure_reach(point.sampled(), last.reach, fresh=last.rounding == 0)
    return Survey(reach, *undifferentiated(_look_around, point, reach))


def _look_around(point: Point, reach: Float[Array, " k"]) -> tuple[Array, ...]:
    """The other fields of a `Survey`."""
    sample, k, ones = point.sampled(), len(reach), jnp.ones_like(reach)
    (rows, _, g, h), rough = sample, is_rough(sample, reach)
    rounding = _rounding(sample, reach) * (point.objective.weight.sum() / rows.weight.sum())
    if rows.coupled:  # no row has a loss of its own
        return rough, ones, rounding, jnp.zeros(k, bool), jnp.bool_(False), jnp.bool_(True), ones
    lopsided = lax.cond(
        rough.any(), lambda: jnp.where(rough, _lopsidedness(sample, reach), 1), lambda: ones
    )

    _, fall, hidden = scan_far(sample, reach, _share(rows, h <= 0) > NEGLIGIBLE)
    stranded = (fall * hidden).sum(axis=1) > NEGLIGIBLE * fall.sum(axis=1)

    distance = FAR * reach[:, None]
    slopes, expected = sample.slopes(distance, ones > 0), h * distance * (g != 0)
    convex = (_share(rows, (h <= 0) & (g != 0)) <= NEGLIGIBLE).all()
    bends = ~(jnp.abs(slopes + jnp.abs(g) - expected) <= NEGLIGIBLE * expected).all()

    informative = _informative(sample, slopes)
    if point.objective.sample is not None:  # which may hold too few of a rare class
        on_all_rows = lambda: _informative(point, point.slopes(distance, ones > 0))
        informative = lax.cond(informative.min() < NEGLIGIBLE, on_all_rows, lambda: informative)
    informative = jnp.where(informative > 0, informative, 1)
    return rough, lopsided, rounding, stranded, convex, bends, informative


def _share(objective: Objective, rows: Bool[Array, "k n"]) -> Float[Array, " k"]:
    counted, real = objective.weight > 0, objective.weight.dtype
    return (rows & counted).sum(axis=1, dtype=real) / counted.sum(dtype=real)


def _informative(point: Point, far_slopes: Float[Array, "k n"]) -> Float[Array, " k"]:
    """Rows that would fall for ever in one direction, as a class does, are held by the rest alone.

    If the rest are a small share p, the gradients have the effective size of a share 4p.
    """
    down, up = (
        _share(point.objective, (far_slopes <= 0) & (side * point.g > 0)) for side in (1, -1)
    )
    return jnp.minimum(1, 4 * (1 - jnp.maximum(down, up)))


def _lopsidedness(point: Point, reach: Float[Array, " k"]) -> Float[Array, " k"]:
    def slopes(side: Array) -> Array:
        g = point.objective.evaluate(point.scores + side * FAR**3 * reach[:, None])[1]
        return jnp.maximum(finite_or_zero(side * g), 0)

    left, right = lax.map(slopes, 2 * jnp.arange(2, dtype=reach.dtype) - 1)
    # At its best constant, a loss with these two slopes has their harmonic mean.
    mean = 2 * left * ratio(right, left + right)
    return jnp.clip(ratio((jnp.maximum(left, right) * (mean > 0)).sum(1), mean.sum(1)), 1, FAR)


def _rounding(point: Point, reach: Float[Array, " k"]) -> Float[Array, ""]:
    """How far the values stray from the gradient over a tiny move, as when large terms cancel."""
    (objective, scores, g, _), eps = point, jnp.finfo(reach.dtype).eps

    def look(lengths: Array, moves: Array) -> tuple[Array, tuple[Array, Array]]:
        move = -jnp.sign(g) * jnp.maximum(lengths[:, None], 8 * eps * jnp.abs(scores)) * moves
        terms = objective.compute(objective.terms, scores + move)
        # The move is tiny beside the loss too, as the reach of a loss that overflows says nothing.
        to_zero = ratio(finite_or_zero(jnp.abs(terms)).sum(), jnp.abs(g).sum(axis=1))
        return 1e-3 * jnp.minimum(reach, to_zero), (terms, (g * move).sum(axis=0))

    (before, after), (_, expected) = lax.scan(look, 0 * reach, jnp.arange(2, dtype=g.dtype))[1]
    error = after - before - (0 if objective.coupled else expected)
    error, size = (finite_or_zero(jnp.abs(a)).sum() for a in (error, before))
    return error + 100 * eps * size


def is_rough(point: Point, reach: Float[Array, " k"]) -> Bool[Array, " k"]:
    # A rare class or one wild target holds just half of the gradient.
    size = jnp.abs(point.g)
    return (size * (point.h * FAR * reach[:, None] < size)).sum(axis=1) > 0.75 * size.sum(axis=1)


def measure_reach(
    point: Point, guess: Float[AnyArray, " k"], fresh: Any = False
) -> Float[Array, " k"]:
    """The guess stands where the slope never halves, as if rows' own losses fall for ever.

    A `fresh` search starts from a length in the loss's own units, so that it rounds alike in any.
    """
    halved, widening = undifferentiated(_search_reach, point, guess, jnp.asarray(fresh))

    def excess(reach: Array, point: Point) -> Array:
        left = lax.map(partial(_slope_left, point, reach), _blocks(len(reach))).sum(axis=0)
        return jnp.abs(point.g).sum(axis=1) / 2 - left

    return jnp.where(halved > 0, as_root(excess, solve_each, halved, point) * widening, guess)


def _search_reach(point: Point, guess: Float[Array, " k"], fresh: Array) -> tuple[Array, Array]:
    """The distance that halves the slope, and the factor from that to the reach.

    Rows that sit on a kink lose their slope at once, which says nothing of the others' distances.
    So for a rough loss, what slope is left far beyond is halved too, and counts by its share.
    """
    total, tolerance = jnp.abs(point.g).sum(axis=1), float(np.finfo(guess.dtype).eps) ** 0.6
    size = finite_or_zero(point.objective.compute(point.objective.terms, point.scores))
    to_zero = finite_or_zero(ratio(jnp.abs(size).sum(), total))
    guess = jnp.where(fresh & (to_zero > 0), to_zero, guess)

    def of_block(moved: Array) -> Array:
        def halve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            half, guess = state[0] / 2, state[1]
            stop = Stop(slope=tolerance * half, rtol=tolerance, max_trials=60)
            found = find_crossing(lambda t: half - _slope_left(point, t, moved), -half, guess, stop)
            distance = jnp.where(found.distance <= FARTHEST, found.distance, 0)
            left = _slope_left(point, FAR * distance, moved) * is_rough(point, distance)
            return (left, jnp.maximum(guess, FAR * distance)), jnp.stack([distance, 2 * half])

        return lax.scan(halve, (total * moved, guess), length=2)[1]

    (near, _), (far, left) = lax.map(of_block, _blocks(len(guess))).sum(axis=0)
    return near, jnp.maximum(1, ratio(left, total) ** 2 * ratio(far, near))


def _slope_left(point: Point, distance: Float[Array, " k"], moved: Bool[Array, " k"]) -> Array:
    """A row past its minimum counts as flat, so a few cannot decide."""
    return jnp.maximum(-point.slopes(distance[:, None], moved), 0).sum(axis=1) * moved


def _blocks(n_outputs: int) -> Bool[Array, "blocks k"]:
    """The outputs that move together: each alone, unless there are too many."""
    if n_outputs <= _OUTPUTS_MOVED_APART:
        return jnp.eye(n_outputs, dtype=bool)
    return jnp.ones((1, n_outputs), bool)


def scan_far(
    point: Point, reach: Float[Array, " k"], wanted: Bool[Array, " k"]
) -> tuple[Float[Array, "k n"], Float[Array, "k n"], Bool[Array, "k n"]]:
    """Each row's best move of one output, its fall, and whether the gradient hides that fall.

    It tries moves of every size, and the target itself, as a well around that may be narrow.
    """
    (objective, scores, g, _), k = point, len(reach)
    y = objective.batches[0].inputs["y"]
    to_target = y.T - scores if y is not None and y.shape[1:] in ((), (k,)) else 0 * scores
    wanted &= k <= _OUTPUTS_MOVED_APART
    order, n_tries = jnp.argsort(~wanted), 2 * _SCAN_SIZES + 2

    def attempt(index: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (here, best, fall), turn = found, index % n_tries
        # Turn 0 finds the loss here, and turn 1 at the target.
        length = (1 - turn % 2 * 2) * (4 ** (turn // 2) // 4) * reach[:, None]
        own = (jnp.arange(k) == order[index // n_tries])[:, None]
        move = jnp.where(own, jnp.where(turn == 1, to_target, length), 0).astype(g.dtype)
        terms = objective.terms(scores + move)
        here = jnp.where(turn == 0, terms, here)
        # A longer move must do much better, and by more than rounding.
        better = own & (here - terms > 1.25 * fall + 1e-4 * jnp.abs(here)) & jnp.isfinite(terms)
        return here, jnp.where(better, move, best), jnp.where(better, here - terms, fall)

    start = jnp.zeros_like(g[0]), jnp.zeros_like(g), jnp.zeros_like(g)
    _, move, fall = lax.fori_loop(0, n_tries * wanted.sum(), attempt, start)
    return move, fall, fall > 1.5 * jnp.maximum(-g * move, 0)
