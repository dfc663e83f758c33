"""One round of boosting, as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.boosting.derivatives import Derivatives, differentiate
from jaxboost.boosting.evaluation import Best, agreed
from jaxboost.boosting.linear import linear_step
from jaxboost.boosting.one_tree import Fitted, fit_tree
from jaxboost.boosting.problem import Problem
from jaxboost.kernels.forest import Forest, unstack
from jaxboost.kernels.gain import ratio
from jaxboost.model.linear import no_trees
from jaxboost.steps.learning import Learned
from jaxboost.steps.leaves import spread
from jaxboost.steps.safeguards import Safeguards


class State(NamedTuple):
    """All that changes from round to round.

    Attributes:
        round: The number of rounds so far, those of `init_model` included.
        peak: See `Derivatives`.
        jitter: The size of the noise that moves the scores off a singular start, in one round.
        descent: The linear booster's `Descent`, or None.
    """

    round: Int[Array, ""]
    scores: Float[Array, "k n"]
    eval_scores: tuple[Float[Array, "k m"], ...]
    guards: Safeguards
    peak: Float[Array, " k"]
    jitter: Float[Array, ""]
    best: Best
    learned: Learned
    descent: Any = None

    def next_round(self) -> "State":
        return self._replace(round=self.round + 1, jitter=0 * self.jitter)


class Outcome(NamedTuple):
    """A round's padded trees, and each evaluation set's loss and metrics after them.

    The linear booster has no trees, and gives its standardised coefficients as `coef`.
    """

    trees: Forest
    values: Float[Array, "sets m"]
    rate: Any = None
    loss_params: Any = None
    coef: Any = None


def boost_round(problem: Problem, state: State, rate: Float[Array, " k"]) -> tuple[State, Outcome]:
    problem = problem.with_loss_params(state.learned.params)
    at = differentiate(problem, state, rate)
    if state.descent is None:
        fit_one = partial(fit_tree, problem, at, rate, state.round)
        state, trees = add_trees(problem, state, at, fit_one)
    else:
        state, trees = _add_linear(problem, state, at, rate)
    if problem.update is not None:
        learned = problem.update(problem.objective, state.scores, state.learned)
        state = state._replace(learned=learned)
        problem = problem.with_loss_params(state.learned.params)

    values, best = jnp.zeros((0, 1), state.scores.dtype), state.best._replace(round=state.round)
    if problem.scorers:
        sets = zip(problem.scorers, state.eval_scores, strict=True)
        values = agreed(problem.kernels, jnp.stack([s.values(scores) for s, scores in sets]))
        best = state.best.updated(problem.stopping, values, state.round)
    state = state.next_round()._replace(best=best)
    coef = None if state.descent is None else state.descent.coef
    return state, Outcome(trees, values, rate, state.learned.params, coef)


def add_trees(
    problem: Problem, state: State, at: Derivatives, fit_one: Callable[[Array], Fitted]
) -> tuple[State, Forest]:
    """Add the round's trees, `fit_one(0)`, `fit_one(1)` and so on, to every set's scores."""

    def add_tree(totals: tuple, index: Array) -> tuple[tuple, Forest]:
        scores, eval_scores, _ = totals
        tree, leaf, poor = fit_one(index)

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
    possible = at.typical.chance.sum() * problem.n_rows * problem.params.num_parallel_tree
    unfitted = lax.stop_gradient(jnp.maximum(1 - ratio(trees.nodes.gain.sum(), possible), 0))
    guards = at.guards._replace(poor=poor, unfitted=unfitted.astype(scores.dtype))
    state = state._replace(scores=scores, eval_scores=eval_scores, guards=guards, peak=at.peak)
    return state, unstack(trees)


def _add_linear(
    problem: Problem, state: State, at: Derivatives, rate: Float[Array, " k"]
) -> tuple[State, Forest]:
    descent, moves = linear_step(problem, at, state.descent, rate)
    step, sets = descent.coef - state.descent.coef, problem.eval_features
    eval_scores = tuple(s + X.times(step) for s, X in zip(state.eval_scores, sets, strict=True))
    state = state._replace(scores=state.scores + moves, eval_scores=eval_scores)
    return state._replace(guards=at.guards, descent=descent), no_trees(len(rate), moves.dtype)
