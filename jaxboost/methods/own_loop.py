"""The pure `init` and `step` that `fit` is made of, for those who write their own loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxboost.boosting.fit import prepare
from jaxboost.boosting.init import Setup
from jaxboost.boosting.loop import one_round
from jaxboost.boosting.state import RoundResult, State
from jaxboost.boosting.training import Record
from jaxboost.config import Params
from jaxboost.losses import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.objective.bind import rebind
from jaxboost.runtime.arrays import as_real, is_traced, static
from jaxboost.tree.forest import unstack


@dataclass(frozen=True, eq=False)
class _Origin:
    """What never reaches the compiled loop, compared by identity."""

    params: Params
    centred: bool


@register_dataclass
@dataclass(frozen=True, eq=False)
class Training:
    """A fit between two rounds. It is a pytree of fixed shape, so `lax.scan` can carry it."""

    setup: Setup
    state: State
    n_rows: int = static()
    origin: _Origin = static()

    @property
    def round(self) -> Any:
        """The number of rounds so far."""
        return self.state.round

    @property
    def scores(self) -> Any:
        """The training rows' raw scores: `(n,)`, or `(n, outputs)`."""
        setup = self.setup
        with setup.placement.active():
            scores = setup.in_order(self.state.scores)[:, : self.n_rows].T + setup.shift
            return scores if setup.spec.n_outputs else scores[:, 0]

    def model(self, rounds: RoundResult | Sequence[RoundResult]) -> Model:
        """The model from every round that `step` gave: in a list, or stacked by `lax.scan`."""
        if not isinstance(rounds, RoundResult):
            if not len(rounds):
                raise ValueError("A model needs at least one round from jb.step.")
            stack = jnp.stack if is_traced(rounds) else np.stack
            rounds = jax.tree.map(lambda *parts: stack(parts), *rounds)
        rounds = rounds if is_traced(rounds) else jax.device_get(rounds)
        outcome = rounds._replace(trees=unstack(rounds.trees))
        record = Record(self.setup, self.origin.params, [outcome])
        return record.model(record.first_round + len(outcome.values))


def init(
    loss: Any, X: Any, y: Any = None, *, evals: Mapping[str, Any] | None = None, **arguments: Any
) -> Training:
    """Check and bin the data, and find the intercept. It takes the arguments of `fit`."""
    for name in arguments.keys() & {"callbacks", "early_stopping_rounds"}:
        raise ValueError(f"{name} belongs to fit's loop. Your own can read each round's `values`.")
    setup, data, params = prepare(loss, X, y, evals=evals, **arguments)
    return Training(setup, setup.state, len(data), _Origin(params, bool(np.any(setup.shift))))


def step(
    training: Training, loss: Any = None, *, learning_rate: Any = None
) -> tuple[Training, RoundResult]:
    """Add one round. The second result has its trees, and the evaluation sets' `values`.

    Args:
        loss: The loss for this round alone. It has the first one's scope and outputs, and can
            name the extras that that one named. Evaluation sets keep the first.
        learning_rate: The rate for this round. Past `n_estimators`, the last one holds by default.
    """
    with training.setup.placement.active():
        return _step(training, loss, learning_rate)


def _step(training: Training, loss: Any, learning_rate: Any) -> tuple[Training, RoundResult]:
    setup, state, problem = training.setup, training.state, training.setup.problem
    if loss is not None:
        if training.origin.centred:
            raise ValueError(
                "y is so far from zero that init has centred it, which may change another loss. "
                "Centre y yourself, or enable x64."
            )
        if callable(loss) and not isinstance(loss, Loss):
            loss = Loss(loss, scope=problem.objective.scope)
        objective = rebind(problem.objective, as_loss(loss), setup.spec.n_outputs)
        problem = replace(problem, objective=objective, first_round=state.round)  # measure it anew
    if learning_rate is None:
        rate = jnp.asarray(setup.rates).at[state.round - setup.problem.first_round].get(mode="clip")
    else:
        rate = jnp.broadcast_to(as_real(learning_rate), (problem.n_outputs,))
    state, outcome = one_round(problem, state, rate)
    return replace(training, state=state), outcome
