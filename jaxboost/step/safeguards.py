"""Curvature that a Newton step can trust, whatever the loss's own is.

The *reach* is the loss's own unit of length: move every row downhill by that distance, and the total
slope halves. Curvature is floored so that no step exceeds a fixed number of reaches.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.kernels.gain import ratio
from jaxboost.step.line_search import find_crossing, slopes_along
from jaxboost.step.objective import Objective, finite_or_zero

REACHES_PER_STEP = 16.0
_OUTPUTS_MOVED_APART = 16
_PERIOD = 16
_LINEAR = 1e-3
_SAMPLE_ROWS = 8192


class Safeguards(NamedTuple):
    """What is known of the loss near the current scores.

    Attributes:
        quadratic: Whether the curvature predicted every row's slope one reach away.
        poor: Whether the last Newton step that was tried missed the minimum by much.
    """

    reach: Float[Array, " k"]
    quadratic: Bool[Array, " k"]
    poor: Bool[Array, ""]


def unmeasured(n_outputs: int, dtype: Any) -> Safeguards:
    return Safeguards(np.ones(n_outputs, dtype), np.zeros(n_outputs, bool), np.bool_(False))


def is_due(round_index: Array) -> Bool[Array, ""]:
    """The loss changes fastest at the start, so measure then, and now and again after it."""
    return (round_index % _PERIOD == 0) | (round_index & (round_index - 1) == 0)


def output_blocks(n_outputs: int) -> Bool[np.ndarray, "blocks k"]:
    """The outputs that move together in a search: each alone, unless there are too many."""
    if n_outputs <= _OUTPUTS_MOVED_APART:
        return np.eye(n_outputs, dtype=bool)
    return np.ones((1, n_outputs), bool)


def _sample(objective: Objective, *arrays: Float[Array, "k n"]) -> tuple[Any, ...]:
    """One row from each of equal runs. A length needs no more, and then costs next to nothing."""
    bounds = np.arange(_SAMPLE_ROWS + 1) * len(objective.weight) // _SAMPLE_ROWS
    rows = np.random.default_rng(0).integers(bounds[:-1], bounds[1:], dtype=np.int32)
    (batch,) = objective.batches
    batch = batch._replace(inputs=jax.tree.map(lambda a: a[rows], batch.inputs))
    few = replace(objective, batches=(batch,), weight=objective.weight[rows])
    return few, *(a[:, rows] for a in arrays)


def measure(
    objective: Objective,
    scores: Float[Array, "k n"],
    g: Float[Array, "k n"],
    h: Float[Array, "k n"],
    last: Safeguards,
) -> Safeguards:
    if not objective.coupled and len(objective.weight) > 2 * _SAMPLE_ROWS:
        objective, scores, g, h = _sample(objective, scores, g, h)
    downhill, half = -jnp.sign(g), jnp.abs(g).sum(axis=1) / 2

    def measure_block(moved: Array) -> tuple[Array, Array]:
        def slopes(distance: Array) -> Array:
            direction = downhill * moved[:, None]
            return slopes_along(
                *objective.evaluate(scores + distance[:, None] * direction), direction
            )

        # A row that has passed its minimum counts as flat, so a few near theirs cannot decide.
        reach = find_crossing(
            lambda distance: jnp.minimum(slopes(distance), 0).sum(axis=1) + half,
            -half * moved,
            last.reach,
            flat=1e-4 * half,
            tolerance=1e-4,
            max_trials=40,
        ).distance
        change = h * reach[:, None]
        error = jnp.abs(finite_or_zero(slopes(reach)) + jnp.abs(g) - change)
        linear = (error <= _LINEAR * change + 1e-5 * jnp.abs(g)) & (h > 0)
        return reach * moved, (linear | (g == 0)).all(axis=1) & moved

    reach, quadratic = lax.map(measure_block, jnp.asarray(output_blocks(len(g))))
    reach = reach.sum(axis=0)
    return Safeguards(jnp.where(reach > 0, reach, last.reach), quadratic.any(axis=0), last.poor)


def safe_curvature(
    g: Float[Array, "k n"], h: Float[Array, "k n"], guards: Safeguards
) -> Float[Array, "k n"]:
    floor = jnp.abs(g) * (1 / (REACHES_PER_STEP * guards.reach))[:, None]
    return jnp.where(guards.quadratic[:, None] & (h > 0), h, jnp.maximum(h, floor))


def constant_curvature(
    g: Float[Array, "k n"], weight: Float[Array, " n"], guards: Safeguards
) -> Float[Array, "k n"]:
    """Least squares on the gradient, scaled so that an average row's step is two reaches."""
    return ratio(jnp.abs(g).sum(axis=1), 2 * guards.reach * weight.sum())[:, None] * weight
