"""Finding where slopes cross zero, for many lines at once and at any scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.runtime.arrays import ratio

FARTHEST = 1e30  # a search that gets this far has found no crossing


class Stop(NamedTuple):
    """A line is done at a slope within `slope` of zero, or a bracket under `atol + rtol * end`."""

    slope: Float[Array, " #lines"] | float
    rtol: Float[Array, ""] | float
    max_trials: int
    atol: Float[Array, " #lines"] | float = 0.0


class Shortcuts(NamedTuple):
    """Ways to end sooner, for searches whose every trial is a pass over many rows."""

    # From the slopes at the guess, the lines that end there.
    accept_guess: Callable[[Float[Array, " lines"]], Bool[Array, " lines"]] | None = None
    # End once the open lines have under this share of the initial slopes. They get an estimate.
    # But first follow any line that keeps much of its slope, as its crossing may be far away.
    open_share: Float[Array, ""] | float = 0.0


class Crossing(NamedTuple):
    distance: Float[Array, " lines"]
    slope_at_guess: Float[Array, " lines"]


class _Bracket(NamedTuple):
    trial: Float[Array, " lines"]
    low: Float[Array, " lines"]  # the slope is negative here
    low_slope: Float[Array, " lines"]
    high: Float[Array, " lines"]  # and here it is not, or is not a number
    high_slope: Float[Array, " lines"]
    done: Bool[Array, " lines"]
    found: Crossing
    count: Int[Array, ""]


def find_crossing(
    slope: Callable[[Float[Array, " lines"]], Float[Array, " lines"]],
    initial_slope: Float[Array, " lines"],
    guess: Float[Array, " lines"],
    stop: Stop,
    shortcuts: Shortcuts = Shortcuts(),  # noqa: B008
) -> Crossing:
    """Search from zero, where each slope is `initial_slope`; one that is not negative stays there.

    Ever longer strides from the guess find a bracket. Geometric bisection narrows it to a factor of
    four, and then regula falsi takes over, with every third trial a bisection.
    """
    accept_guess, open_share = shortcuts

    def advance(b: _Bracket) -> _Bracket:
        t, s = b.trial, slope(b.trial)
        short, first = s < 0, b.count == 0
        low, low_slope = jnp.where(short, t, b.low), jnp.where(short, s, b.low_slope)
        high, high_slope = jnp.where(short, b.high, t), jnp.where(short, b.high_slope, s)

        accepted, narrow = jnp.abs(s) <= stop.slope, high <= 4 * low
        if accept_guess is not None:
            accepted |= first & accept_guess(s)
        secant = low + (high - low) * ratio(-low_slope, high_slope - low_slope)
        estimate = jnp.where((narrow | (open_share > 0)) & jnp.isfinite(secant), secant, low)
        best = jnp.where(b.done, b.found.distance, jnp.where(accepted, t, estimate))
        closed = (high < jnp.inf) & (high - low <= stop.rtol * high + stop.atol)
        done = b.done | accepted | closed | (low > FARTHEST)

        # Until there is a bracket, trust the secant from zero if the slope has moved most of the
        # way, or with shortcuts not far beyond it; otherwise take ever longer strides.
        stride = 2.0 ** jnp.minimum(2 + b.count**2 // 2, 16).astype(t.dtype)
        from_zero = t * ratio(-initial_slope, s - initial_slope)
        beyond = jnp.where(open_share > 0, 3, 0.5)
        near = (s > 0.5 * initial_slope) & (s < -beyond * initial_slope) & first
        outside = jnp.where(near, from_zero, jnp.where(short, t * stride, t / stride))
        margin, middle = 0.02 * (high - low), jnp.sqrt(low) * jnp.sqrt(high)
        use_secant = narrow & jnp.isfinite(secant) & (b.count % 3 != 2)
        within = jnp.where(use_secant, jnp.clip(secant, low + margin, high - margin), middle)
        trial = jnp.where(done, best, jnp.where((low > 0) & (high < jnp.inf), within, outside))
        found = Crossing(best, jnp.where(first, s, b.found.slope_at_guess))
        return _Bracket(trial, low, low_slope, high, high_slope, done, found, b.count + 1)

    zero, idle = jnp.zeros_like(guess), ~(initial_slope < -stop.slope)
    weight = jnp.where(idle, 0, -initial_slope)

    def unfinished(b: _Bracket) -> Array:
        negligible = jnp.where(b.done, 0, weight).sum() < open_share * weight.sum()
        wide = (b.high == jnp.inf) | ((b.low > guess) & (b.high > 4 * b.low))
        far_off = ~b.done & wide & (b.low_slope < 0.25 * initial_slope)
        negligible &= ~far_off.any()
        return ~b.done.all() & ~negligible & (b.count < stop.max_trials)

    unbracketed = zero, initial_slope, zero + jnp.inf, zero
    first = jnp.where(idle, 0, guess)
    start = _Bracket(first, *unbracketed, idle, Crossing(zero, zero), jnp.int32(0))
    return lax.while_loop(unfinished, advance, start).found


def slopes_along(
    terms: Float[Array, " #n"],
    gradient: Float[Array, "k n"],
    direction: Array,
    was_finite: Any = True,
) -> Float[Array, "k n"]:
    """Each entry's slope. A row that a move has taken out of the loss's domain has gone too far."""
    slopes = gradient * direction
    slopes = jnp.where(jnp.isnan(slopes), 0, slopes)
    inside = jnp.isfinite(terms) | (direction == 0)
    return jnp.where(inside, slopes, jnp.where(was_finite, jnp.inf, 0))
