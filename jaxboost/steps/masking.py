"""`pred[y]` as a masked sum. For all rows at once, its gradient would be a serial scatter."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.steps.interpreter import interpret
from jaxboost.steps.tracing import Traced


def without_gathers(fn: Traced, pred: Float[Array, " k"], *rest: Any) -> Float[Array, ""]:
    """`fn(pred, *rest)`, with a mask wherever it takes one entry of a vector like `pred`."""

    def mask(equation: Any, inputs: list[Any], result: Any) -> Any:
        if equation.primitive.name != "dynamic_slice" or result.shape != (1,):
            return result
        vector, index = inputs
        if (vector.shape, vector.dtype) != (pred.shape, pred.dtype):
            return result
        chosen = jnp.arange(len(pred)) == jnp.clip(jnp.asarray(index, int), 0, len(pred) - 1)
        return jnp.where(chosen, vector, 0).sum(keepdims=True)

    return interpret(jax.make_jaxpr(fn)(pred, *rest), jax.tree.leaves((pred, rest)), mask)[0]
