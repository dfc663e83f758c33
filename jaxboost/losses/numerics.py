"""Arithmetic that keeps derivatives finite in float32."""

from collections.abc import Callable

import jax.numpy as jnp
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


def log_rising_ratio(x: Float[Array, ""], n: Float[Array, ""] | float) -> Float[Array, ""]:
    """log(Γ(x + n) / (Γ(x) xⁿ)), with no difference of two large log-gammas."""

    def series(x: Float[Array, ""]) -> Float[Array, ""]:
        u = 1 / x
        return u * (1 / 12 - u**2 * (1 / 360 - u**2 / 1260))

    # Γ(x + 1) = x Γ(x) moves x up to where Stirling's series is accurate.
    far = x + 4
    moved = sum(jnp.log1p(n / (x + step)) for step in range(4))
    stirling = (far + n - 0.5) * jnp.log1p(n / far) - n + series(far + n) - series(far)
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
