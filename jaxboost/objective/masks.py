"""Finding a group loss that counts its padding as rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objective.objective import Batch, Objective

_TOLERANCE = 1e-3  # far above rounding, as from centring on a mean that includes the padding


def refuse_unmasked_padding(
    objective: Objective, scores: Float[Array, "k n"], evaluate: Callable[..., Any]
) -> None:
    """Which row the padding copies must not matter. No shape changes, so nothing compiles."""
    if objective.scope != "group" or all(np.all(b.inputs["mask"]) for b in objective.batches):
        return
    # At a constant score, most losses cannot tell one row's copy from another's.
    start = np.asarray(scores)
    move = np.random.default_rng(0).random(start.shape) * (0.5 + 0.01 * np.abs(start))
    moved = (start + move).astype(start.dtype)
    other = replace(objective, batches=tuple(map(_padded_with_first_row, objective.batches)))
    (value, g), (other_value, other_g) = jax.device_get(
        [evaluate(o, moved) for o in (objective, other)]
    )
    with np.errstate(invalid="ignore", over="ignore"):  # a NaN compares as false, and shows nothing
        size = np.abs(value) + np.abs(g * move).sum()
        differs = np.abs(value - other_value) > _TOLERANCE / 10 * size
        differs |= np.abs(g - other_g).max() > _TOLERANCE * np.abs(g).max()
    if differs.any():
        raise ValueError(
            "The loss counts padding as rows: its value or gradient depends on the places where "
            "mask is false. Use mask in every sum, mean, softmax or sort over the group, as in "
            "jnp.sum(terms, where=mask)."
        )


def _padded_with_first_row(batch: Batch) -> Batch:
    mask = np.asarray(batch.inputs["mask"])

    def pad(values: Any) -> np.ndarray:
        values = np.asarray(values)
        return np.where(np.expand_dims(mask, tuple(range(2, values.ndim))), values, values[:, :1])

    inputs = jax.tree.map(pad, batch.inputs) | {"mask": mask}
    return batch._replace(inputs=inputs, rows=pad(batch.rows))
