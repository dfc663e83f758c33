"""The loss and its gradient row by row, for checks that name a row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.dataset import Data
from jaxboost.kernels.cpu.programs import kept
from jaxboost.pytrees import is_traced
from jaxboost.steps.objective import Objective


@kept()
def inspect(
    objective: Objective, scores: Float[Array, "k n"]
) -> tuple[Float[Array, " #n"], Float[Array, "k n"]]:
    """`Objective.evaluate`, with no gradient in rows of weight zero."""
    terms, g = objective.evaluate(scores)
    return terms, jnp.where(objective.weight == 0, 0, g)


@kept()
def total_loss(objective: Objective, scores: Float[Array, "k n"]) -> Float[Array, ""]:
    return objective.run(lambda: objective.terms(scores)).sum()


@kept()
def moved_by(scores: Float[Array, "k n"], constant: Float[Array, " k"]) -> Float[Array, "k n"]:
    """One kept program, where the bare operations would compile in every process."""
    return scores + constant[:, None]


def by_row(
    objective: Objective, scores: Array, data: Data, in_order: Callable[..., Any] = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    terms, g = inspect(objective, scores)
    terms, g = jax.device_get((terms if objective.coupled else in_order(terms), in_order(g)))
    return np.broadcast_to(terms[: len(data)], len(data)), g[:, : len(data)]


def known_inputs(data: Data) -> dict[str, Any]:
    """The targets and extras whose values can be read."""
    parts = {"y": data.y, **data.extras}
    return {name: a for name, a in parts.items() if a is not None and not is_traced(a)}


def describe_row(data: Data, row: int) -> str:
    values = ", ".join(f"{name} = {a[row]}" for name, a in known_inputs(data).items())
    return f"row {row} ({values})" if values else f"row {row}"
