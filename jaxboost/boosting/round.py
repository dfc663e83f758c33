"""One round of boosting, as a pure function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.boosting.evaluation import Best
from jaxboost.boosting.one_tree import Derivatives, fit_tree
from jaxboost.boosting.problem import Problem
from jaxboost.kernels.forest import Forest, unstack
from jaxboost.step import safeguards
from jaxboost.step.curvature import diagonal
from jaxboost.step.leaves import spread
from jaxboost.step.noise import noise
from jaxboost.step.objective import finite_or_zero
from jaxboost.step.safeguards import Safeguards


class State(NamedTuple):
    """All that changes from round to round.

    Attributes:
        round: The number of rounds so far, those of `init_model` included.
        jitter: The size of the noise that moves the scores off a singular start, in one round.
    """

    round: Int[Array, ""]
    scores: Float[Array, "k n"]
    eval_scores: tuple[Float[Array, "k m"], ...]
    guards: Safeguards
    jitter: Float[Array, ""]
    best: Best


class Outcome(NamedTuple):
    """A round's padded trees, and each evaluation set's loss and metrics after them."""

    trees: Forest
    values: Float[Array, "sets m"]


def boost_round(problem: Problem, state: State, rate: Float[Array, " k"]) -> tuple[State, Outcome]:
    key = jax.random.fold_in(jax.random.key(problem.params.random_state), state.round)
    at = _differentiate(problem, state, rate)

    def add_tree(totals: tuple, index: Array) -> tuple[tuple, Forest]:
        scores, eval_scores, _ = totals
        tree, leaf, poor = fit_tree(problem, at, rate, index, jax.random.fold_in(key, index))

        def added(scores: Array, leaf: Array) -> Array:
            return scores + spread(tree.nodes.value, leaf, tree.output[0], len(scores))

        leaves = [
            problem.kernels.traverse(*lax.stop_gradient((tree, X)))[0]
            for X in problem.eval_features
        ]
        return (added(scores, leaf), tuple(map(added, eval_scores, leaves)), totals[2] | poor), tree

    totals = state.scores, state.eval_scores, jnp.bool_(False)
    (scores, eval_scores, poor), trees = lax.scan(
        add_tree, totals, jnp.arange(problem.trees_per_round, dtype=jnp.int32)
    )
    values, best = jnp.zeros((0, 1), scores.dtype), state.best._replace(round=state.round)
    if problem.scorers:
        values = jnp.stack(
            [s.values(scores) for s, scores in zip(problem.scorers, eval_scores, strict=True)]
        )
        best = state.best.updated(problem.stopping, values, state.round)
    guards = at.guards._replace(poor=poor)
    state = State(state.round + 1, scores, eval_scores, guards, 0 * state.jitter, best)
    return state, Outcome(unstack(trees), values)


def _differentiate(problem: Problem, state: State, rate: Float[Array, " k"]) -> Derivatives:
    objective, params, scores, guards = (
        problem.objective,
        problem.params,
        state.scores,
        state.guards,
    )
    seed = params.random_state + (state.round.astype(jnp.uint32) << 12)
    if objective.coupled:
        scores += state.jitter * noise(objective.identity, params.random_state, scores)
    g = finite_or_zero(objective.evaluate(scores)[1])
    h = (
        0 * g
        if params.step == "gradient"
        else diagonal(objective, scores, params.hessian != "auto", seed)
    )
    due = safeguards.is_due(state.round - problem.first_round)
    if params.step != "newton":
        inputs = lax.stop_gradient((objective, scores, g, h, guards))
        guards = lax.cond(due, lambda: safeguards.measure(*inputs), lambda: inputs[-1])
    if params.step == "auto":
        h = safeguards.safe_curvature(g, h, guards)
    elif params.step == "gradient":
        h = safeguards.constant_curvature(g, objective.weight, guards)
    if len(g) > 1:  # an output that does not learn should not choose splits
        g = jnp.where(rate[:, None] != 0, g, 0)
    return Derivatives(scores, g, h, guards, due)
