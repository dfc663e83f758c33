"""What every round is held to, and what one round passes on to the next.

    No round raises the training loss materially.
    If a tree can lower it materially, the fit finds one or says why not.

`settle` keeps the first promise. `choose_view` keeps the second, by giving each round to the view
of the loss that has lately gained most.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.objective.implicit import undifferentiated
from jaxboost.objective.objective import finite_or_zero
from jaxboost.objective.safeguards import LOCAL, VIEWS
from jaxboost.objective.survey import NEGLIGIBLE, Point, Survey, survey
from jaxboost.runtime.arrays import AnyArray, clip, numpy_for, ratio
from jaxboost.tree.leaves import Outcome

_PERIOD = 16  # rounds between surveys
_KEPT = 0.25  # a step has failed if it gains less than this share of what it promised
_HEAD_START = 2.0  # another view must gain this many times as much as the local one
_MATERIAL = 1e-3  # a rise of the loss, as a share of its fall so far
_MULTIPLES = np.append([0, 1], 0.5 ** np.arange(12))
_SHORT, _DRIFT = 0.5, 5e-4  # in reaches


class Record(NamedTuple):
    """What earlier rounds have found."""

    age: Int[AnyArray, ""]  # the rounds so far with this loss
    survey: Survey
    loss: Float[AnyArray, ""]  # the total, at the current scores
    measured: Bool[AnyArray, ""]  # and not only foreseen
    fall: Float[AnyArray, ""]  # in all rounds so far
    gains: Float[AnyArray, " views"]  # of each view's last round, or infinity if it is due a turn
    stalled: Bool[AnyArray, ""]  # the last local round gained far less than its splits promised
    searches: Int[AnyArray, ""]  # the rounds, from this one on, that must try their Newton step
    peak_null_gain: Float[AnyArray, "views k"]  # the largest of any round
    unfitted: Float[AnyArray, ""]  # the share of g² that the last round's splits left unexplained

    @classmethod
    def empty(cls, k: int, dtype: Any) -> "Record":
        zero, none, no = np.zeros((), dtype), np.zeros((), np.int32), np.array(False)
        gains, peak = np.full(len(VIEWS), np.inf, dtype), np.zeros((len(VIEWS), k), dtype)
        return cls(none, Survey.none(k, dtype), zero, no, zero, gains, no, none, peak, zero)

    @property
    def wants_search(self) -> Bool[AnyArray, ""]:
        return self.searches > 0

    def flatten(self) -> Float[Array, " m"]:
        """As a model stores it."""
        parts = [jnp.ravel(part).astype(self.loss.dtype) for part in jax.tree.leaves(self)]
        return lax.stop_gradient(jnp.concatenate(parts))

    def resume(self, stored: Float[AnyArray, " m"], loss: Float[Array, ""]) -> "Record":
        """The record that a model stored, if the current `loss` shows that its fit goes on."""
        parts, structure = jax.tree.flatten(self)
        ends = np.cumsum([part.size for part in parts])
        if stored.shape != (ends[-1],):
            return self
        xp = numpy_for((stored, loss))
        pairs = zip(xp.split(stored, ends[:-1]), parts, strict=True)
        old = structure.unflatten([a.reshape(like.shape).astype(like.dtype) for a, like in pairs])
        loss = xp.asarray(lax.stop_gradient(loss))
        same = xp.abs(old.loss - loss) < NEGLIGIBLE * old.fall
        return jax.tree.map(partial(xp.where, same), old._replace(loss=loss), self)


def begin_round(record: Record, point: Point, loss_moves: bool) -> Record:
    """Survey the loss if that is due: most often at first, when it changes fastest."""
    age = record.age
    doubled, periodic = age & (age - 1) == 0, age % _PERIOD == 0
    trial = (age % (2 * _PERIOD) == 0) | (age == _PERIOD // 4)
    return record._replace(
        age=age + 1,
        survey=lax.cond(doubled | periodic, survey, lambda _, last: last, point, record.survey),
        measured=record.measured & (age > 0) & (not loss_moves),
        gains=jnp.where(periodic & (age > 0), jnp.inf, record.gains),
        searches=jnp.maximum(record.searches - 1, trial),
    )


def choose_view(record: Record) -> Int[Array, ""]:
    """Gains fall as a fit goes on, so a view that is passed over gets its turn again in time."""
    in_doubt = record.survey.rough.any() | record.stalled
    eligible = jnp.stack([True, in_doubt, record.survey.stranded.any()])
    gains = record.gains * jnp.array([_HEAD_START, 1, 1], record.gains.dtype)
    return jnp.argmax(jnp.where(eligible, gains, -jnp.inf)).astype(jnp.int32)


def judge(record: Record, view: Int[Array, ""], trees: Outcome, may_stop: Any) -> Record:
    """Note how a view has done. A round with no split is a stall, unless growth `may_stop`."""
    promised, gained = lax.stop_gradient((trees.promised.sum(), trees.gained.sum()))
    stalled = jnp.where(promised > 0, gained < _KEPT * promised, ~may_stop)
    return record._replace(
        gains=jnp.asarray(record.gains).at[view].set(jnp.maximum(gained, 0) * (promised > 0)),
        stalled=jnp.where(view == LOCAL, stalled, record.stalled),
        searches=jnp.maximum(record.searches, 2 * trees.needed_search.any()),
    )


def settle(
    record: Record,
    point: Point,
    update: Float[Array, "k n"],
    trees: Outcome,
    rate: Float[Array, " k"],
    params: Params,
) -> tuple[Record, Float[Array, ""], Float[Array, ""]]:
    """The multiple of the round's update to take, and a constant to add to it."""
    found, (g, h, value) = record.survey, trees[-3:]
    # Only for one tree on all rows, each with one score, do its sums say how the loss will move.
    foreseen = g.shape[::2] == (1, 1) and params.subsample is None and not point.objective.coupled
    searched = trees.needed_search.any()
    expected = lax.stop_gradient(-(value * (g + h * value / 2)).sum()) * (foreseen & ~searched)
    # A parabola falls as its sums say, and a convex loss nearly so over a short step.
    short = ~found.bends | (jnp.abs(value) <= _SHORT * found.reach.min()).all()
    sure = foreseen & found.convex & short & ~record.wants_search
    record, multiple = _accept(record, point, update, rate, expected, sure)

    shift = jnp.zeros_like(multiple)
    if params.step == "auto" and len(rate) == 1 and not point.objective.coupled:
        # The pass is spared while the sums show that the total cannot be far out.
        reach = found.reach[0]
        drift = jnp.abs((g + h * value).sum()) + (h * value * (value / reach)).sum()
        wanted = found.convex & found.bends & ~found.rough[0] & (params.max_delta_step == 0)
        wanted &= (not foreseen) | (drift > _DRIFT * reach * h.sum())

        def improve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            shift, wanted = state
            balance = lambda: _balance(point, multiple * update + shift, reach, rate[0])
            change = lax.cond(wanted, balance, lambda: jnp.zeros_like(shift))
            return (shift + change, jnp.abs(change) > NEGLIGIBLE / 4 * reach), None

        shift = lax.scan(improve, (shift, wanted), length=3)[0][0]
    return record, multiple, shift


def _accept(
    record: Record, point: Point, update: Array, rate: Array, expected: Array, sure: Array
) -> tuple[Record, Float[Array, ""]]:
    """The first multiple of the update that the true loss, on every row, bears out."""
    # A loss that is not convex may rise on the way to a lower valley, so try the whole step too.
    whole = jnp.maximum(ratio(1.0, lax.stop_gradient(rate).max()), 1)
    multiples = jnp.asarray(_MULTIPLES, rate.dtype).at[2].set(whole)
    rises = _MATERIAL * record.fall + record.survey.rounding - _KEPT * expected * multiples
    start = _Trial(
        jnp.where(sure, 1, record.measured.astype(jnp.int32) - 1),
        record.loss,
        record.loss - expected,
        sure,
    )
    index, before, after, passed = undifferentiated(_try, point, update, multiples, rises, start)
    multiple, after = multiples[index] * passed, jnp.where(passed, after, before)
    searches = jnp.where(multiple == 1, record.searches, _PERIOD)
    record = record._replace(loss=after, measured=~sure, fall=record.fall + (before - after))
    return record._replace(searches=searches), multiple


class _Trial(NamedTuple):
    place: Int[Array, ""]  # among the multiples, of which the first is zero
    before: Float[AnyArray, ""]
    after: Float[AnyArray, ""]
    passed: Bool[Array, ""]


def _try(point: Point, update: Array, multiples: Array, rises: Array, start: _Trial) -> _Trial:
    def attempt(last: _Trial) -> _Trial:
        place = last.place + 1
        loss = _total(point, point.scores + multiples[place] * update)
        before = jnp.where(place == 0, loss, last.before)
        return _Trial(place, before, loss, (place > 0) & (loss <= before + rises[place]))

    return lax.while_loop(lambda t: ~t.passed & (t.place + 1 < len(multiples)), attempt, start)


def _total(point: Point, scores: Float[Array, "k n"]) -> Float[Array, ""]:
    """A row that had no gradient left may turn NaN, as 0 × log 0 does. Others may not."""
    terms = point.objective.compute(point.objective.terms, scores)
    if not point.objective.coupled:
        terms = jnp.where(jnp.isnan(terms) & (point.g == 0).all(axis=0), 0, terms)
    return terms.sum()


def _balance(point: Point, update: Float[Array, "1 n"], reach: Any, rate: Any) -> Float[Array, ""]:
    """The constant to add so that the total gradient ends nearer to zero than it began.

    For a log or logit link, that total is the predicted total less the observed one. Steps that are
    right in each leaf would let it drift, as the link is curved.
    """
    objective, scores, g, h = point
    after = jax.grad(lambda scores: objective.terms(scores).sum())(scores + update)
    before, after = (ratio(a.sum(), h.sum()) for a in (g, finite_or_zero(after)))
    most = jnp.maximum(jnp.abs(before) - NEGLIGIBLE * rate * reach, 0)
    return clip(clip(after, -most, most) - after, -reach, reach)
