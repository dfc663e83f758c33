"""Collecting rounds into a model."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxboost.boosting.init import Setup
from jaxboost.boosting.state import Problem, RoundResult
from jaxboost.config import LEAF_NUMBERS, Params
from jaxboost.model.model import Model
from jaxboost.model.spec import Linear
from jaxboost.runtime.arrays import is_traced, read_only
from jaxboost.tree.forest import compact, concatenate


def _numpy_for(tree: Any) -> Any:
    return jax.numpy if is_traced(tree) else np


def leaf_settings(problem: Problem, rates: Any) -> dict[str, Any]:
    """See `Model.settings`."""
    settings = {name: getattr(problem.params, name) for name in LEAF_NUMBERS}
    settings |= {"learning_rate": rates, "monotone": problem.constraints.monotone}
    return jax.tree.map(lambda a: _numpy_for(a).asarray(a), settings)


@dataclass
class Record:
    """The outcomes so far. Rounds are counted from the first of `init_model`."""

    setup: Setup
    params: Params
    outcomes: list[RoundResult] = field(default_factory=list)

    @property
    def first_round(self) -> int:
        earlier = self.params.init_model
        return 0 if earlier is None else int(earlier.best_iteration) + 1

    def history(self, n_rounds: int) -> dict[str, dict[str, Any]]:
        xp = _numpy_for([outcome.values for outcome in self.outcomes])
        values = xp.concatenate([outcome.values for outcome in self.outcomes])
        earlier = {} if self.params.init_model is None else self.params.init_model.history
        unknown = np.full(self.first_round, np.nan, values.dtype)

        def series(name: str, label: str, new: Any) -> Any:
            old = earlier.get(name, {}).get(label, unknown)[: self.first_round]
            return xp.concatenate([old, new])[:n_rounds]

        return {
            name: {label: series(name, label, values[:, i, j]) for j, label in enumerate(labels)}
            for i, (name, labels) in enumerate(self.setup.labels)
        }

    def model(self, n_rounds: int, best: Any = None) -> Model:
        """The model as it stood after `n_rounds`. `best` overrides its own best round."""
        setup, earlier = self.setup, self.params.init_model
        forests = [outcome.trees for outcome in self.outcomes]
        if earlier is not None:
            forests.insert(
                0, compact(earlier.forest, self.first_round * setup.spec.trees_per_round)
            )
        forest, intercept = concatenate(forests), setup.intercept
        if not is_traced(forest):
            forest = compact(forest, n_rounds * setup.spec.trees_per_round)
            forest, intercept = jax.tree.map(read_only, (forest, intercept))
        best = self.best_round(n_rounds) if best is None else best
        learned = self._after(best, setup.state.learned.params, "loss_params")
        history, settings = self.history(n_rounds), self._settings(n_rounds)
        model = Model(forest, intercept, best, history, learned, setup.spec, settings=settings)
        return model if setup.state.descent is None else self._with_coefficients(model, n_rounds)

    def _after(self, best: Any, first: Any, name: str) -> Any:
        """A field of the outcomes as it stood after round `best`."""
        path = [
            jax.tree.map(lambda a: _numpy_for(a).asarray(a)[None], first),
            *(getattr(o, name) for o in self.outcomes),
        ]
        xp = _numpy_for((path, best))
        return jax.tree.map(lambda *a: xp.concatenate(a)[best + 1 - self.first_round], *path)

    def _settings(self, n_rounds: int) -> dict[str, Any]:
        rates, earlier = [outcome.rate for outcome in self.outcomes], self.params.init_model
        if earlier is not None:
            if "learning_rate" not in earlier.settings:
                return {}
            rates.insert(0, earlier.settings["learning_rate"][: self.first_round])
        return leaf_settings(self.setup.problem, _numpy_for(rates).concatenate(rates)[:n_rounds])

    def _with_coefficients(self, model: Model, n_rounds: int) -> Model:
        coef = self._after(model.best_iteration, self.setup.state.descent.coef, "coef")
        xp = _numpy_for(coef)
        centre, scale = (xp.asarray(a) for a in self.setup.problem.columns[:2])
        linear = Linear(coef[:, :-1] / scale, centre, n_rounds)
        return replace(model, intercept=model.intercept + coef[:, -1], linear=linear)

    def best_round(self, n_rounds: int) -> Any:
        stopping, new_rounds = self.setup.problem.stopping, n_rounds - self.first_round
        if new_rounds == 0 or not self.params.early_stopping_rounds:
            return n_rounds - 1
        values = [outcome.values for outcome in self.outcomes]
        xp = _numpy_for(values)
        watched = xp.concatenate(values)[:new_rounds, -1, xp.asarray(stopping.column)] * xp.asarray(
            stopping.sign
        )
        best = self.first_round + xp.argmin(xp.where(xp.isnan(watched), np.inf, watched))
        if xp is np and not (watched < np.inf).any():
            name, labels = self.setup.labels[-1]
            raise FloatingPointError(
                f"{labels[int(stopping.column)]} on evals[{name!r}] was never finite, so early "
                "stopping cannot choose a round. Check its targets, or use another eval_metric."
            )
        return int(best) if xp is np else best
