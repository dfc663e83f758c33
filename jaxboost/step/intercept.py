"""The constant that minimises a loss, found with no assumption about its scale."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.pytrees import is_traced
from jaxboost.step import safeguards
from jaxboost.step.line_search import find_crossing, slopes_along
from jaxboost.step.noise import noise
from jaxboost.step.objective import Objective, finite_or_zero

_MAX_SWEEPS = 25


def find_intercept(
    objective: Objective, margin: Float[Array, "k n"], guesses: Float[Array, " guesses"], seed: Any
) -> Float[Array, " k"]:
    """Start from one of `guesses`, the first of which is zero, and descend."""
    objective, margin, guesses = lax.stop_gradient((objective, margin, guesses))
    constant = _descend(objective, margin, _best_guess(objective, margin, guesses))
    if len(margin) == 1:
        return constant
    # Outputs with one gradient, such as a mixture's components, would otherwise never part.
    twinned = _twinned(objective, margin, constant)
    if not is_traced(twinned) and not twinned.any():
        return constant
    parted = _descend(objective, margin, _part(objective, margin, constant, twinned, seed))
    return jnp.where(twinned.any(), parted, constant)


@jax.jit
def _best_guess(objective: Objective, margin: Array, guesses: Array) -> Float[Array, " k"]:
    values = lax.map(lambda guess: objective.mean(margin + guess), guesses)
    finite = jnp.isfinite(values)
    # A typical target says nothing about several outputs of different kinds.
    best = (
        jnp.argmin(jnp.where(finite, values, jnp.inf)) if len(margin) == 1 else jnp.argmax(finite)
    )
    return jnp.full(len(margin), guesses[best])


def _twins(g: Float[Array, "k n"]) -> Bool[Array, "k k"]:
    """Which outputs have the same gradient, judged by one random projection."""
    terms = g * noise(None, 0, g[:1])
    projection, size = terms.sum(axis=1), jnp.sqrt(g.shape[1]) * jnp.abs(terms).mean(axis=1)
    return jnp.abs(projection[:, None] - projection) <= 1e-5 * jnp.minimum(size[:, None], size)


@jax.jit
def _twinned(objective: Objective, margin: Array, constant: Array) -> Bool[Array, " k"]:
    g = finite_or_zero(objective.evaluate(margin + constant[:, None])[1])
    return (_twins(g).sum(axis=1) > 1) & (g != 0).any(axis=1)


@jax.jit
def _part(objective: Objective, margin: Array, constant: Array, twinned: Array, seed: Any) -> Array:
    scores = margin + constant[:, None]
    g = finite_or_zero(objective.evaluate(scores)[1])
    reach = safeguards.measure(
        objective, scores, g, 0 * g, safeguards.unmeasured(len(g), g.dtype)
    ).reach
    return constant + twinned * reach * noise(None, seed, g[:, :1])[:, 0]


@jax.jit
def _descend(objective: Objective, margin: Array, start: Float[Array, " k"]) -> Float[Array, " k"]:
    """Minimise over one block of outputs after another until none moves."""
    blocks = jnp.asarray(safeguards.output_blocks(len(start)))
    precision = 8 * float(np.finfo(margin.dtype).eps) if margin.dtype == np.float32 else 1e-10
    # Losses that couple rows are often shift-invariant, and then their total slope is rounding.
    flatness = 1e-3 if objective.coupled else precision

    def slopes(constant: Array, direction: Array) -> Float[Array, " k"]:
        terms, gradient = objective.evaluate(margin + constant[:, None])
        return slopes_along(terms, gradient, direction[:, None]).sum(axis=1)

    def move_block(state: tuple[Array, Array], block: Array) -> tuple[tuple[Array, Array], Array]:
        constant, stride = state
        g = finite_or_zero(objective.evaluate(margin + constant[:, None])[1])
        total, flat = g.sum(axis=1), flatness * jnp.abs(g).sum(axis=1)
        moved = block if len(start) == 1 else (_twins(g) & block).any(axis=1)
        direction = -jnp.sign(total) * (moved & (jnp.abs(total) > flat))
        options = {"tolerance": precision, "max_trials": 60}
        if len(blocks) < len(start):  # searched side by side, the outputs only propose a direction
            step = (
                direction
                * find_crossing(
                    lambda t: slopes(constant + t * direction, direction),
                    total * direction,
                    stride,
                    flat=0.05 * jnp.abs(total),
                    tolerance=0.1,
                    max_trials=12,
                ).distance
            )
        else:
            step = direction * stride
        step *= find_crossing(
            lambda t: slopes(constant + t * step, step).sum(keepdims=True),
            (total * step).sum(keepdims=True),
            jnp.ones(1, step.dtype),
            flat=(flat * jnp.abs(step)).sum(),
            resolution=precision * jnp.where(step != 0, jnp.abs(constant / step), jnp.inf).min(),
            **options,
        ).distance
        significant = jnp.abs(step) > 4 * precision * jnp.abs(constant)
        stride = jnp.where(significant, jnp.abs(step), stride)
        return (constant + step, stride), significant.any()

    def sweep(loop: tuple) -> tuple:
        state, moved = lax.scan(move_block, loop[0], blocks)
        return state, moved.any(), loop[2] + 1

    state = start, jnp.where(start == 0, 1, jnp.abs(start) / 4)
    return lax.while_loop(lambda loop: loop[1] & (loop[2] < _MAX_SWEEPS), sweep, (state, True, 0))[
        0
    ][0]
