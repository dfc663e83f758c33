"""`jb.init` and `jb.step`: the set-up and the round of `fit`, for a loop of one's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxboost.boosting.init import init as set_up
from jaxboost.boosting.inputs import read_arguments, read_rates
from jaxboost.boosting.state import RoundResult
from jaxboost.boosting.step import step as run_round
from jaxboost.boosting.training import Training
from jaxboost.losses import Loss, as_loss
from jaxboost.objective.bind import rebind
from jaxboost.runtime.arrays import require
from jaxboost.runtime.cached_jit import guard_memory_maps


def init(
    loss: Any, X: Any, y: Any = None, *, evals: Mapping[str, Any] | None = None, **arguments: Any
) -> Training:
    """Check and bin the data, and find the intercept. It takes the arguments of `fit`."""
    for name in arguments.keys() & {"callbacks", "early_stopping_rounds"}:
        raise ValueError(f"{name} belongs to fit's loop. Your own can read each round's `values`.")
    return set_up(*read_arguments(loss, X, y, evals, **arguments))


def step(
    training: Training, loss: Any = None, *, learning_rate: Any = None
) -> tuple[Training, RoundResult]:
    """Add one round. The second result has its trees, and the evaluation sets' `values`.

    Args:
        loss: The loss for this round alone. It has the first one's scope and outputs, and can
            name the extras that that one named. Evaluation sets keep the first.
        learning_rate: The rate for this round. Past `n_estimators`, the last one holds by default.
    """
    guard_memory_maps()
    setup, problem, state = training.setup, training.problem, training.state
    with setup.placement.active():
        if loss is not None:
            if setup.centred:
                raise ValueError(
                    "y is so far from zero that init has centred it, which may change another "
                    "loss. Centre y yourself, or enable x64."
                )
            if callable(loss) and not isinstance(loss, Loss):
                loss = Loss(loss, scope=problem.objective.scope)
            objective = rebind(problem.objective, as_loss(loss), setup.spec.n_outputs)
            problem = replace(problem, objective=objective)
            state = state._replace(record=state.record._replace(age=0 * state.record.age))
        if learning_rate is None:
            require(len(training.rates) > 0, "With n_estimators=0, step needs a learning_rate.")
            rate = jnp.asarray(training.rates).at[state.round - setup.first_round].get(mode="clip")
        else:
            rate = jnp.asarray(read_rates(learning_rate, 0, 1, len(training.intercept))[0])
        state, result = run_round(problem, state, rate)
    return replace(training, state=state), result
