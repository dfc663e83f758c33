"""Finding where slopes cross zero, for many lines at once and at any scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxboost.runtime.arrays import ratio

FARTHEST = 1e30  # a search that gets this far has found no crossing


class Crossing(NamedTuple):
    """`distance` is near the crossing, and `first_slope` is the slope at the first trial."""

    distance: Float[Array, " lines"]
    first_slope: Float[Array, " lines"]


class _Bracket(NamedTuple):
    trial: Array
    low: Array  # the slope is negative here
    low_slope: Array
    high: Array  # and here it is not, or is not a number
    high_slope: Array
    done: Array
    best: Array
    first_slope: Array
    count: Array


def find_crossing(
    slope: Callable[[Float[Array, " lines"]], Float[Array, " lines"]],
    initial_slope: Float[Array, " lines"],
    guess: Float[Array, " lines"],
    *,
    flat: Any,
    tolerance: float,
    max_trials: int,
    resolution: Any = 0.0,
    settle: Callable[[Array], Float[Array, " lines"]] | None = None,
    neglect: Any = 0.0,
    pursue: Any = 0.0,
) -> Crossing:
    """Search from zero, where each slope is `initial_slope`; one that is not negative stays there.

    A line is done at a slope within `flat` of zero, or once its bracket is narrower than
    `resolution` plus `tolerance` times its length. `settle` turns the slopes at `guess` into
    the distances to take, with NaN for lines that need more trials.

    The search ends once the open lines have at most the share `neglect` of the initial slopes.
    These get the best estimate so far. But a line whose slope has hardly moved is followed until it
    has gone as far as `pursue`.
    """

    def advance(b: _Bracket) -> _Bracket:
        t, s = b.trial, slope(b.trial)
        short, first = s < 0, b.count == 0
        low, low_slope = jnp.where(short, t, b.low), jnp.where(short, s, b.low_slope)
        high, high_slope = jnp.where(short, b.high, t), jnp.where(short, b.high_slope, s)
        answer = jnp.where(jnp.abs(s) <= flat, t, jnp.nan)
        if settle is not None:
            answer = jnp.where(first & ~jnp.isnan(settle(s)), settle(s), answer)
        accepted = ~jnp.isnan(answer)
        secant = low + (high - low) * ratio(-low_slope, high_slope - low_slope)
        closed = (high < jnp.inf) & (high - low <= tolerance * high + resolution)
        inside = jnp.where(((high <= 4 * low) | (neglect > 0)) & jnp.isfinite(secant), secant, low)
        best = jnp.where(b.done, b.best, jnp.where(accepted, answer, inside))

        # Until there is a bracket, trust the secant from zero if the slope has moved most of the
        # way, or in a quick search not far beyond it; otherwise take ever longer strides.
        stride = 2.0 ** jnp.minimum(2 + b.count**2 // 2, 16).astype(t.dtype)
        from_zero = t * ratio(-initial_slope, s - initial_slope)
        beyond = jnp.where(neglect > 0, 3, 0.5)
        near = (s > 0.5 * initial_slope) & (s < -beyond * initial_slope) & first
        outside = jnp.where(near, from_zero, jnp.where(short, t * stride, t / stride))
        margin = 0.02 * (high - low)
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        use_secant = (high <= 4 * low) & jnp.isfinite(secant) & (b.count % 3 != 2)
        within = jnp.where(use_secant, jnp.clip(secant, low + margin, high - margin), middle)
        trial = jnp.where((low > 0) & (high < jnp.inf), within, outside)
        done = b.done | accepted | closed | (low > FARTHEST)
        first_slope = jnp.where(first, s, b.first_slope)
        trial = jnp.where(done, best, trial)
        return _Bracket(
            trial, low, low_slope, high, high_slope, done, best, first_slope, b.count + 1
        )

    zero, idle = jnp.zeros_like(guess), ~(initial_slope < -flat)
    start = _Bracket(
        jnp.where(idle, 0, guess),
        zero,
        initial_slope,
        zero + jnp.inf,
        zero,
        idle,
        zero,
        zero,
        jnp.int32(0),
    )
    weight = jnp.where(idle, 0, -initial_slope)

    def unfinished(b: _Bracket) -> Array:
        negligible = jnp.where(b.done, 0, weight).sum() < neglect * weight.sum()
        far_off = ~b.done & (b.high == jnp.inf) & (b.low_slope < 0.6 * initial_slope)
        negligible &= ~(far_off & (b.low < pursue)).any()
        return ~b.done.all() & ~negligible & (b.count < max_trials)

    end = lax.while_loop(unfinished, advance, start)
    return Crossing(end.best, end.first_slope)


def slopes_along(
    terms: Float[Array, " #n"],
    gradient: Float[Array, "k n"],
    direction: Array,
    was_finite: Any = True,
) -> Float[Array, "k n"]:
    """Each entry's slope. A row that a move has taken out of the loss's domain has gone too far."""
    slopes = gradient * direction
    slopes = jnp.where(jnp.isnan(slopes), 0, slopes)
    return jnp.where(
        jnp.isfinite(terms) | (direction == 0), slopes, jnp.where(was_finite, jnp.inf, 0)
    )
