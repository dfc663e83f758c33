"""A fit between two rounds, and the model that its rounds add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int, PyTree

from jaxboost.boosting.linear import DesignMatrix
from jaxboost.boosting.state import Problem, RoundResult, State
from jaxboost.config import LEAF_NUMBERS, Params
from jaxboost.distributed.mesh import in_input_order
from jaxboost.model.model import Model
from jaxboost.model.spec import Linear, Spec
from jaxboost.runtime.arrays import AnyArray, is_traced, numpy_for, read_only, require, static
from jaxboost.runtime.devices import Placement
from jaxboost.tree.forest import compact, concatenate, unstack


@dataclass(frozen=True, eq=False)
class Setup:
    """What never reaches a compiled round. Rounds are counted from the first of `init_model`."""

    params: Params
    spec: Spec
    placement: Placement
    n_rows: int
    first_round: int
    sets: tuple[str, ...]  # the names of the evaluation sets
    labels: tuple[str, ...]  # and of their values: the loss, then the metrics
    shift: Float[np.ndarray, "*n k"]  # what centring the targets has taken from the scores
    centred: bool  # whether the targets were moved, which they can be without the scores

    def history(self, values: Float[AnyArray, "rounds sets m"]) -> dict[str, dict[str, AnyArray]]:
        earlier = {} if self.params.init_model is None else self.params.init_model.history
        unknown = np.full(self.first_round, np.nan, values.dtype)

        def series(name: str, label: str, new: AnyArray) -> AnyArray:
            old = earlier.get(name, {}).get(label, unknown)[: self.first_round]
            return numpy_for(new).concatenate([old, new])

        labels = list(enumerate(self.labels))
        return {
            name: {label: series(name, label, values[:, i, j]) for j, label in labels}
            for i, name in enumerate(self.sets)
        }

    def best_iteration(self, n_rounds: int, best_round: Any, column: Any) -> Any:
        """The last of `n_rounds` or, with early stopping, the best round in that column."""
        if n_rounds == self.first_round or not self.params.early_stopping_rounds:
            return n_rounds - 1
        if is_traced(best_round):
            return jax.numpy.maximum(best_round, self.first_round)
        if best_round < self.first_round:
            raise FloatingPointError(
                f"{self.labels[int(column)]} on evals[{self.sets[-1]!r}] was never finite, so "
                "early stopping cannot choose a round. Check its targets, or use another "
                "eval_metric."
            )
        return int(best_round)


@register_dataclass
@dataclass(frozen=True, eq=False)
class Training:
    """A fit between two rounds. It is a pytree of fixed shape, so `lax.scan` can carry it."""

    problem: Problem
    state: State
    rates: Float[AnyArray, "rounds k"]
    intercept: Float[AnyArray, " k"]
    first_parameters: PyTree  # `State.parameters` before the first round
    place: Int[AnyArray, " n"] | None  # on a mesh, each input row's position
    setup: Setup = static()

    @property
    def round(self) -> Any:
        """The number of rounds so far."""
        return self.state.round

    @property
    def scores(self) -> Any:
        """The training rows' raw scores: `(n,)`, or `(n, outputs)`."""
        setup = self.setup
        with setup.placement.active():
            scores = self.in_order(self.state.scores)[:, : setup.n_rows].T + setup.shift
            return scores if setup.spec.n_outputs else scores[:, 0]

    def in_order(self, values: Float[Array, "... m"]) -> Float[Array, "... n"]:
        mesh = self.setup.placement.mesh
        return values if mesh is None else in_input_order(values, self.place, mesh)

    def model(self, rounds: RoundResult | Sequence[RoundResult]) -> Model:
        """The model from every round that `step` gave: in a list, or stacked by `lax.scan`."""
        if not isinstance(rounds, RoundResult):
            require(len(rounds), "A model needs at least one round from jb.step.")
            stack = numpy_for(rounds).stack
            rounds = jax.tree.map(lambda *parts: stack(parts), *rounds)
        rounds = rounds if is_traced(rounds) else jax.device_get(rounds)
        chunk = rounds._replace(trees=unstack(rounds.trees))
        return make_model(self, [chunk], self.setup.first_round + len(chunk.values))


def make_model(
    training: Training, chunks: Sequence[RoundResult], n_rounds: int, best: Any = None
) -> Model:
    """The model as it stood after `n_rounds`. `best` overrides its own best round."""
    setup, spec, earlier = training.setup, training.setup.spec, training.setup.params.init_model
    forests, first, xp = [chunk.trees for chunk in chunks], setup.first_round, numpy_for(chunks)
    if earlier is not None:
        forests.insert(0, compact(earlier.forest, first * spec.trees_per_round))
    forest, intercept = concatenate(forests), training.intercept
    if not is_traced(forest):
        forest = jax.tree.map(read_only, compact(forest, n_rounds * spec.trees_per_round))
        intercept = intercept if is_traced(intercept) else read_only(intercept)
    parts = (chunk[1:] for chunk in chunks)
    joined = jax.tree.map(lambda *a: xp.concatenate(a)[: n_rounds - first], *parts)
    values, rates, parameters, best_rounds, records = joined
    if best is None:
        found = best_rounds[-1] if n_rounds > first else None
        best = setup.best_iteration(n_rounds, found, training.state.stopping.column)
    loss_params, coef = jax.tree.map(
        lambda start, later: xp.concatenate([xp.asarray(start)[None], later])[best + 1 - first],
        training.first_parameters,
        parameters,
    )
    history, settings = setup.history(values), _settings(training, rates)
    if settings and records is not None and n_rounds > first:
        settings["record"] = records[best - first]
    model = Model(forest, intercept, best, history, loss_params, spec, settings=settings)
    if not isinstance(X := training.problem.features, DesignMatrix):
        return model
    centre, scale = (xp.asarray(a) for a in X.columns[:2])
    linear = Linear(coef[:, :-1] / scale, centre, n_rounds)
    return replace(model, intercept=intercept + coef[:, -1], linear=linear)


def _settings(training: Training, rates: Float[AnyArray, "rounds k"]) -> dict[str, Any]:
    """See `Model.settings`."""
    problem, setup = training.problem, training.setup
    if (earlier := setup.params.init_model) is not None:
        if (old := earlier.settings.get("learning_rate")) is None:
            return {}
        rates = numpy_for(rates).concatenate([old[: setup.first_round], rates])
    settings = {name: getattr(problem.params, name) for name in LEAF_NUMBERS}
    settings |= {"learning_rate": rates, "monotone": problem.constraints.monotone}
    return jax.tree.map(lambda a: numpy_for(a).asarray(a), settings)
