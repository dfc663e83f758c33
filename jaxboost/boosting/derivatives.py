"""What one round knows of the loss around the current scores."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.boosting.state import Problem
from jaxboost.objective import safeguards
from jaxboost.objective.derivatives import differentiate
from jaxboost.objective.objective import perturb
from jaxboost.objective.safeguards import RowScale, Safeguards, row_scale


class Derivatives(NamedTuple):
    """Every array but the last two has the outputs on its first axis.

    Attributes:
        split_g: The gradient that splits are chosen by.
        peak: The largest `typical.chance` of any round so far.
        due: Whether to try the Newton step on the true loss.
    """

    g: Float[Array, "k n"]
    split_g: Float[Array, "k n"]
    h: Float[Array, "k n"]
    typical: RowScale
    peak: Float[Array, " k"]
    guards: Safeguards
    scores: Float[Array, "k n"]
    due: Bool[Array, ""]

    def of_outputs(self, first: Array, width: int) -> "Derivatives":
        """The part that one tree fits. It still has all the scores."""
        own = jax.tree.map(lambda a: take_outputs(a, first, width) if a.ndim else a, self)
        return own._replace(scores=self.scores)


def take_outputs(values: Array, first: Array, width: int, axis: int = 0) -> Array:
    whole = values.shape[axis] == width
    return values if whole else lax.dynamic_slice_in_dim(values, first, width, axis)


def safeguarded(problem: Problem, state: Any, rate: Float[Array, " k"]) -> Derivatives:
    objective, params = problem.objective, problem.params
    scores, guards = state.scores, state.guards
    if objective.coupled:
        scores = perturb(scores, state.jitter, objective.identity, params.random_state)
    seed = params.random_state + (state.round.astype(jnp.uint32) << 12)
    g, h = differentiate(objective, scores, params.hessian != "auto", seed)
    if len(g) > 1:  # an output that does not learn should not choose splits
        g = jnp.where(rate[:, None] != 0, g, 0)
    split_g, age = g, state.round - problem.first_round
    if params.step != "newton":
        due = safeguards.is_due(age)
        guards = lax.cond(due, safeguards.measure, lambda *_: guards, objective, scores, guards)
    if params.step == "auto":
        split_g, h = safeguards.safe_derivatives(objective, scores, g, h, guards)
    elif params.step == "gradient":
        h = safeguards.constant_curvature(g, objective.weight, guards)
    typical = row_scale(objective, split_g, h)
    peak, due = jnp.maximum(state.peak, typical.chance), safeguards.is_trial_due(age)
    return Derivatives(g, split_g, h, typical, peak, guards, scores, due)
