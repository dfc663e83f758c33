"""Learning the loss's own parameters, one optimiser step a round."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxboost.objective.objective import Objective
from jaxboost.objective.signatures import shapes
from jaxboost.runtime.arrays import as_real
from jaxboost.runtime.jaxprs import Traced, trace

_DEFAULT_RATE = 0.05


class Learned(NamedTuple):
    params: PyTree
    optimizer_state: PyTree


def read_loss_params(given: Any) -> Any:
    try:
        return jax.tree.map(as_real, given)
    except (TypeError, ValueError):
        raise ValueError(
            f"loss_params must be a pytree of numbers and arrays, such as {{'scale': 1.0}}, "
            f"not {given!r}."
        ) from None


def start_learning(
    optimizer: Any, objective: Objective, scores: Float[Array, "k n"]
) -> tuple[Traced | None, Learned]:
    """`update(objective, scores, learned)`, traced so that an equal optimiser compiles nothing."""
    if objective.params is None:
        return None, Learned(None, None)
    import optax  # slow to import, and needed only here

    optimizer = optax.adam(_DEFAULT_RATE) if optimizer is None else optimizer
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must come from optax, as optax.adam(0.05) does, not {optimizer!r}."
        )
    optimizer = optax.with_extra_args_support(optimizer)

    def update(objective: Objective, scores: Array, learned: Learned) -> Learned:
        def loss_at(params: Any) -> Array:
            return replace(objective, params=params).mean(scores)

        value, grad = jax.value_and_grad(loss_at)(learned.params)
        extra = {"value": value, "grad": grad, "value_fn": loss_at}
        changes, state = optimizer.update(grad, learned.optimizer_state, learned.params, **extra)
        return Learned(optax.apply_updates(learned.params, changes), state)

    learned = Learned(objective.params, optimizer.init(objective.params))
    learned = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), learned)  # no weak types
    return trace(update, *shapes((objective, scores, learned))), learned
