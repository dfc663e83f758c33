"""One round of boosting, as a pure function. Every way to train calls it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.boosting import contract
from jaxboost.boosting.linear import DesignMatrix, linear_step
from jaxboost.boosting.state import Problem, RoundResult, State
from jaxboost.data.bins import Matrix
from jaxboost.distributed.mesh import keep_layout, of_first_device
from jaxboost.objective.derivatives import differentiate
from jaxboost.objective.objective import perturb
from jaxboost.objective.safeguards import LOCAL, Derivatives, of_outputs, safeguard
from jaxboost.objective.survey import Point
from jaxboost.runtime.arrays import AnyArray, ratio
from jaxboost.tree.forest import Forest, no_trees, unstack
from jaxboost.tree.grow import grow
from jaxboost.tree.leaf_search import Search, gather_values
from jaxboost.tree.leaves import Solved, fit_leaves
from jaxboost.tree.regularisation import choose_split_params, measure_rows
from jaxboost.tree.sampling import sample_rows
from jaxboost.tree.structure import FixedSplits

Updates = tuple[Float[Array, "k _"], ...]  # to the scores of the training rows, then of each set


@jax.jit
def step(problem: Problem, state: State, rate: Float[Array, " k"]) -> tuple[State, RoundResult]:
    """Add a round's trees to the scores of `n` rows and `k` outputs, at each output's rate."""
    params, kernels, X = problem.params, problem.kernels, problem.features
    monotone, interactions = problem.constraints
    objective, scores = replace(problem.objective, params=state.learned.params), state.scores
    width, n_trees = params.leaf_width(len(rate)), params.trees_per_round(len(rate))

    # 1. Each row's gradient and Hessian (objective/derivatives.py), made safe for a Newton step.
    if objective.coupled:
        scores = perturb(scores, state.perturbation, objective.identity, params.random_state)
    seed = params.random_state + (state.round.astype(jnp.uint32) << 12)  # each probe adds its own
    g, h = differentiate(objective, scores, params.hessian != "auto", seed)
    if len(g) > 1:  # an output that does not learn should not choose splits
        g = jnp.where(rate[:, None] != 0, g, 0)
    point, record, view = Point(objective, scores, g, h), state.record, jnp.int32(LOCAL)
    if params.step != "newton":
        record = contract.begin_round(record, point, problem.update_loss_params is not None)
    if params.step == "auto" and not isinstance(X, DesignMatrix):
        view = contract.choose_view(record)
    derivatives = safeguard(params.step, point, rate, record.survey, view)
    if isinstance(X, DesignMatrix):
        return _add_coefficients(problem, state._replace(record=record), X, derivatives)
    peaks = jnp.asarray(record.peak_null_gain)
    scale = measure_rows(derivatives, problem.weights, record.survey, peaks[view])
    search = Search(record.wants_search, record.stalled, record.survey)

    def add_tree(updates: Updates, index: Int[Array, ""]) -> tuple[Updates, Solved]:
        # g and h of this tree's outputs. Splits use `split_g`, which is g except near a kink.
        own = derivatives.of_outputs(index // params.num_parallel_tree * width, width)
        own_scale, own_search = of_outputs((scale, search), own.output, width)
        row_key, jitter_key, feature_key = _keys(params.random_state, state.round, index)
        split_params = choose_split_params(
            params, own, own_scale, record.unfitted, monotone, jitter_key
        )
        # 2. Sample the rows.
        sample = sample_rows(row_key, params, own.split_g, objective.weight > 0, problem.group)
        # 3. Grow a tree: at each node, sum g and h by bin (kernels/xla/histograms.py) and take the
        # cut of the highest gain (kernels/xla/split.py). On a CPU their twins in kernels/cpu run.
        if isinstance(X, FixedSplits):
            tree = X.tree(kernels, state.round * n_trees + index, split_params.monotone, params)
        else:
            tree = grow(kernels, X, own, sample, split_params, interactions, params, feature_key)
        # 4. Leaves: -G/(H+λ) (tree/gain.py) times the rate, or a line search where that is poor.
        solved = fit_leaves(kernels, tree, own, own_scale, sample, split_params, params, own_search)
        return _add_values(problem, updates, solved.tree, tree.leaf), solved

    nothing = tuple(map(jnp.zeros_like, (scores, *state.eval_scores)))
    updates, solved = lax.scan(add_tree, nothing, jnp.arange(n_trees, dtype=jnp.int32))
    trees, possible = solved.tree, scale.possible_gain.sum() * params.num_parallel_tree
    unfitted = lax.stop_gradient(jnp.maximum(1 - ratio(trees.nodes.gain.sum(), possible), 0))
    record = record._replace(unfitted=unfitted, peak_null_gain=peaks.at[view].max(scale.null_gain))

    # 5. Check the step against the true loss (boosting/contract.py), and update the scores.
    if params.step != "newton":
        record = contract.judge(record, view, solved.outcome, params.gamma > 0)
        record, multiple, shift = contract.settle(
            record, point, updates[0], solved.outcome, rate, params
        )
        updates = tuple(multiple * update + shift for update in updates)
        value = multiple * trees.nodes.value + shift / n_trees
        value = jnp.where(solved.leaves[..., None], value, trees.nodes.value)
        trees = trees._replace(nodes=trees.nodes._replace(value=value))
    scores, *others = map(jnp.add, (state.scores, *state.eval_scores), updates)
    state = state._replace(scores=scores, eval_scores=tuple(others), record=record)
    return _end_round(problem, state, unstack(trees), rate)


def _keys(seed: AnyArray, round_index: AnyArray, tree_index: Array) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), round_index), tree_index)
    return jax.random.split(key, 3)


def _add_values(
    problem: Problem, updates: Updates, tree: Forest, leaf: Int[Array, " n"]
) -> Updates:
    """Add a tree's values for the training rows, whose leaves are known, and for the other sets."""

    def added(update: Array, leaf: Array) -> Array:
        return update + gather_values(tree.nodes.value, leaf, tree.output[0], len(update))

    sets = (X for X in problem.eval_features if isinstance(X, Matrix))
    leaves = [problem.kernels.traverse(*lax.stop_gradient((tree, X)))[0] for X in sets]
    return tuple(map(added, updates, [leaf, *leaves]))


def _add_coefficients(
    problem: Problem, state: State, X: DesignMatrix, derivatives: Derivatives
) -> tuple[State, RoundResult]:
    """The linear booster's round, in place of trees."""
    last: Any = state.descent
    descent, moves = linear_step(X, derivatives, problem.params, last)
    sets: Any = zip(state.eval_scores, problem.eval_features, strict=True)
    eval_scores = tuple(scores + rows.times(descent.coef - last.coef) for scores, rows in sets)
    state = state._replace(scores=state.scores + moves, eval_scores=eval_scores)
    state = state._replace(descent=descent)
    return _end_round(problem, state, no_trees(len(moves), moves.dtype), derivatives.rate)


def _end_round(
    problem: Problem, state: State, trees: Forest, rate: Float[Array, " k"]
) -> tuple[State, RoundResult]:
    """Move the loss's own parameters, and score the evaluation sets."""
    learned, values = state.learned, jnp.zeros((0, 1), state.scores.dtype)
    if problem.update_loss_params is not None:
        learned = problem.update_loss_params(problem.objective, state.scores, learned)
    stopping = state.stopping._replace(best_round=state.round)
    if problem.scorers:
        sets = zip(problem.scorers, state.eval_scores, strict=True)
        values = jnp.stack([scorer.values(scores, learned.params) for scorer, scores in sets])
        values = of_first_device(problem.kernels, values)
        stopped = state.stopping.has_stopped(state.round)  # a scan goes on, but cannot resume
        stopping = state.stopping.after(state.round, jnp.where(stopped, jnp.nan, values[-1]))
    state = state._replace(round=state.round + 1, perturbation=0 * state.perturbation)
    state = state._replace(stopping=stopping, learned=learned)
    result = RoundResult(
        trees, values, rate, state.parameters, stopping.best_round, state.record.flatten()
    )
    return keep_layout(problem.kernels, state, result)
