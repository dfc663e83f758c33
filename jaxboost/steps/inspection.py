"""The loss and its gradient row by row, for checks that name a row."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.data.dataset import Data
from jaxboost.pytrees import is_traced
from jaxboost.steps.objective import Objective


@jax.jit
def inspect(
    objective: Objective, scores: Float[Array, "k n"]
) -> tuple[Float[Array, " #n"], Float[Array, "k n"]]:
    """`Objective.evaluate`, with no gradient in rows of weight zero."""
    terms, g = objective.evaluate(scores)
    return terms, jnp.where(objective.weight == 0, 0, g)


def known_inputs(data: Data) -> dict[str, Any]:
    """The targets and extras whose values can be read."""
    parts = {"y": data.y, **data.extras}
    return {name: a for name, a in parts.items() if a is not None and not is_traced(a)}


def describe_row(data: Data, row: int) -> str:
    values = ", ".join(f"{name} = {a[row]}" for name, a in known_inputs(data).items())
    return f"row {row} ({values})" if values else f"row {row}"
