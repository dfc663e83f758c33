"""Arithmetic that keeps derivatives finite in float32."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

# The square of exp(40) still fits in float32.
_LARGEST_EXPONENT = 40.0


def safe_exp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp, continued along its tangent before it overflows, so the slope still points home."""
    capped = jnp.where(x < _LARGEST_EXPONENT, x, _LARGEST_EXPONENT)
    return jnp.exp(capped) * (1 + jnp.where(x < _LARGEST_EXPONENT, 0, x - _LARGEST_EXPONENT))


def clip_value(x: Float[Array, "*shape"], limit: float) -> Float[Array, "*shape"]:
    """Clip to ±`limit` with a slope of 1 throughout, so a score that overshoots can come back."""
    fixed = lax.stop_gradient(x)
    return jnp.clip(fixed, -limit, limit) + (x - fixed)


def exp_remainder(t: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp(t) − 1 − t, by its series near zero, where those terms cancel."""
    near = jnp.abs(t) < 0.25
    small, series = jnp.where(near, t, 0), 1.0
    for order in range(13 if jnp.result_type(t) == np.float64 else 8, 2, -1):
        series = 1 + small * (1 / order) * series
    return jnp.where(near, small**2 / 2 * series, safe_exp(t) - 1 - t)


def with_value(formula: Float[Array, ""], value: Float[Array, ""]) -> Float[Array, ""]:
    """A more precise `value`, with the derivatives of a cheaper formula for the same thing."""
    return lax.stop_gradient(value) + (formula - lax.stop_gradient(formula))


def stirling_error(x: Float[Array, ""]) -> Float[Array, ""]:
    """log Γ(x + 1) − log(√(2πx) (x/e)ˣ), for x > 0."""
    # Γ(x + 1) = x Γ(x) moves a small x up to where the series is accurate.
    is_small = x < 4
    small = jnp.where(is_small, x, 1)
    rise = (small + 1) * (small + 2) * (small + 3) / (small + 4) ** 3
    moved = (small + 0.5) * (jnp.log(small + 4) - jnp.log(small)) - jnp.log(rise) - 4
    return _stirling_series(jnp.where(is_small, x + 4, x)) + jnp.where(is_small, moved, 0)


def _stirling_series(x: Float[Array, ""]) -> Float[Array, ""]:
    u = 1 / x
    return u * (1 / 12 - u**2 * (1 / 360 - u**2 / 1260))


def log_rising_ratio(x: Float[Array, ""], n: Float[Array, ""] | float) -> Float[Array, ""]:
    """log(Γ(x + n) / (Γ(x) xⁿ)), with no difference of two large log-gammas."""
    # Γ(x + 1) = x Γ(x) moves x up to where Stirling's series is accurate.
    far = x + 4
    moved = sum(jnp.log1p(n / (x + step)) for step in range(4))
    series = _stirling_series(far + n) - _stirling_series(far)
    stirling = (far + n - 0.5) * jnp.log1p(n / far) - n + series
    return stirling + n * jnp.log1p(4 / x) - moved


def log_running_sum(log_term: Float[Array, " n"], restart: Bool[Array, " n"]) -> Float[Array, " n"]:
    """log(cumsum(exp(log_term))), begun afresh at each `restart`, of which row 0 is one."""
    # Each sum is held relative to its largest term so far, so none overflows or vanishes.
    fixed = lax.stop_gradient(log_term)
    peak = _carry(fixed, ~restart, lambda own, on, past: jnp.where(on, jnp.maximum(own, past), own))
    decay = jnp.where(restart, 0, jnp.exp(jnp.roll(peak, 1) - peak))

    def accumulate(terms: Array, decay: Array) -> Array:
        return _carry(terms, decay, lambda own, factor, past: own + factor * past)

    # As a linear system its derivatives are one more such loop, and store nothing from this one.
    total = lax.custom_linear_solve(
        lambda total: total - decay * jnp.roll(total, 1),
        jnp.exp(log_term - peak),
        lambda _, terms: accumulate(terms, decay),
        lambda _, terms: accumulate(terms[::-1], jnp.roll(decay, -1)[::-1])[::-1],
    )
    return peak + jnp.log(total)


def _carry(values: Array, factor: Array, merge: Callable[[Array, Array, Array], Array]) -> Array:
    """Solve out[i] = merge(values[i], factor[i], out[i − 1]), doubling the reach in each pass.

    `lax.associative_scan` would unroll its passes, which takes seconds to compile.
    """

    def double(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        values, factor = state
        shift = 1 << step
        return merge(values, factor, jnp.roll(values, shift)), factor * jnp.roll(factor, shift)

    return lax.fori_loop(0, len(values).bit_length(), double, (values, factor))[0]
