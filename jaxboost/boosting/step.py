"""One round of boosting, as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.boosting.derivatives import Derivatives, safeguarded, take_outputs
from jaxboost.boosting.evaluation import agreed
from jaxboost.boosting.linear import linear_step
from jaxboost.boosting.state import Problem, RoundResult, State
from jaxboost.distributed.mesh import grow_sharded, propose_sharded_bins
from jaxboost.objective.implicit import undifferentiated
from jaxboost.runtime.arrays import clip, ratio
from jaxboost.tree.constraints import monotone_bounds
from jaxboost.tree.forest import Forest, no_trees, unstack
from jaxboost.tree.gain import leaf_score
from jaxboost.tree.grow import Task
from jaxboost.tree.leaves import Leaves, diagonal_step, full_step, gather_values, search_multiples
from jaxboost.tree.protocol import SplitParams, leaf_sums
from jaxboost.tree.regularisation import (
    choose_split_params,
    max_l2_slope,
    node_means,
    path_smooth,
    smooth_paths,
)
from jaxboost.tree.sampling import sample_rows
from jaxboost.tree.structure import Outline, ancestors, to_forest

Fitted = tuple[Forest, Int[Array, " n"], Bool[Array, ""]]


def boost_round(
    problem: Problem, state: State, rate: Float[Array, " k"]
) -> tuple[State, RoundResult]:
    problem = problem.with_loss_params(state.learned.params)
    at = safeguarded(problem, state, rate)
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
    return state, RoundResult(trees, values, rate, state.learned.params, coef)


def add_trees(
    problem: Problem, state: State, at: Derivatives, fit_one: Callable[[Array], Fitted]
) -> tuple[State, Forest]:
    """Add the round's trees, `fit_one(0)`, `fit_one(1)` and so on, to every set's scores."""

    def add_tree(totals: tuple, index: Array) -> tuple[tuple, Forest]:
        scores, eval_scores, _ = totals
        tree, leaf, poor = fit_one(index)

        def added(scores: Array, leaf: Array) -> Array:
            return scores + gather_values(tree.nodes.value, leaf, tree.output[0], len(scores))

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


def fit_tree(
    problem: Problem, at: Derivatives, rate: Float[Array, " k"], round_index: Array, index: Array
) -> Fitted:
    """A round's `index`th tree, each row's leaf, and whether its Newton step was poor."""
    params, kernels, bins = problem.params, problem.kernels, problem.bins
    output = index // params.num_parallel_tree * problem.leaf_width
    key = jax.random.fold_in(
        jax.random.fold_in(jax.random.key(params.random_state), round_index), index
    )
    at, rate = (
        at.of_outputs(output, problem.leaf_width),
        take_outputs(rate, output, problem.leaf_width),
    )
    row_key, rule_key, key = jax.random.split(key, 3)
    rules = rules_for(problem, at, output, jax.random.key_data(rule_key)[0])
    g, h, sampled, draw = at.split_g, at.h, problem.objective.weight > 0, None
    if params.tree_method == "approx":
        mass = lax.stop_gradient(ratio(jnp.abs(h), rules.average[:, None]).sum(axis=0))
        bins = propose_sharded_bins(bins, mass, params.max_bin, kernels)
    if params.subsample is not None:
        draw = sample_rows(row_key, params, lax.stop_gradient(g), sampled, problem.group)
        draw = lax.stop_gradient(draw)
        g, h, sampled = g * draw, h * draw, sampled & (draw > 0)

    task = Task(
        bins, g, h, sampled, rules, jnp.asarray(problem.constraints.interactions), params, key
    )
    shape, leaf = undifferentiated(partial(grow_sharded, kernels), task)
    leaves = gather_leaves(problem, at, rules, output, leaf, draw, len(shape.left))
    value, poor = solve_leaves(problem, at, leaves, shape.outline, rate)
    return (
        to_forest(shape, bins.layout, value, lax.stop_gradient(leaves.total_h), output),
        leaf,
        poor,
    )


def rules_for(problem: Problem, at: Derivatives, output: Int[Array, ""], seed: Any) -> SplitParams:
    monotone = take_outputs(jnp.asarray(problem.constraints.monotone), output, len(at.g), axis=1)
    return choose_split_params(
        problem.params, problem.n_rows, at.typical, at.guards, monotone, seed
    )


def gather_leaves(
    problem: Problem,
    at: Derivatives,
    rules: SplitParams,
    output: Array,
    leaf: Array,
    draw: Any,
    n_nodes: int,
) -> Leaves:
    g, h = (at.g, at.h) if draw is None else (at.g * draw, at.h * draw)
    totals = leaf_sums(problem.kernels, leaf, (g, h), n_nodes)
    most_pull = max_l2_slope(problem.params, at.typical, at.guards)
    return Leaves(problem.objective, at.scores, output, leaf, draw, g, *totals, rules, most_pull)


def solve_leaves(
    problem: Problem, at: Derivatives, leaves: Leaves, outline: Outline, rate: Float[Array, " w"]
) -> tuple[Float[Array, "nodes w"], Bool[Array, ""]]:
    """Leaf values, the learning rate included, and whether the Newton step was poor."""
    params, kernels, bounds = problem.params, problem.kernels, outline.bounds
    step = full_step(kernels, leaves, rate != 0) if problem.full_hessian else diagonal_step(leaves)
    value = clip(step, bounds[:, 0], bounds[:, 1])
    poor, changed = jnp.bool_(False), ~outline.ordered
    if params.step != "newton":
        # Refining costs passes over the rows, so a loss that needs none is only checked now and
        # then. Coupled leaves can overshoot together, however short their steps are, unless they
        # are coupled only through many separate groups.
        guards, always, objective = at.guards, params.step == "gradient", problem.objective
        entangled = objective.coupled and objective.sample is None
        far = (~guards.quadratic & (jnp.abs(step * rate) > guards.reach)).any()
        wanted = always | entangled | at.due | guards.poor | guards.kinked.any() | far
        multiple, poor = search_multiples(kernels, leaves, step, guards, rate, wanted, always)
        changed |= (multiple != 1).any()
        value = jnp.where(
            changed, clip(step * multiple[:, None], bounds[0, 0], bounds[0, 1]), value
        )

    jumps = ancestors(outline.left, params.max_depth)
    strength = path_smooth(params, problem.n_rows)
    if strength is not None:
        prior_rows = strength * _unexplained(problem, at, leaves)
        value = smooth_paths(
            jumps, value, leaves.total_h, _count_rows(problem, at, leaves), prior_rows
        )
        changed |= prior_rows > 0
    if len(leaves.rules.monotone):
        means = lax.stop_gradient(node_means(jumps, value, leaves.total_h))
        held = monotone_bounds(outline.left, outline.direction, means)
        value = jnp.where(changed, clip(value, held[:, 0], held[:, 1]), value)
    used = (outline.left == 0) & (jnp.arange(len(step)) < outline.size)
    return jnp.where(used[:, None], value * rate / params.num_parallel_tree, 0), poor


def _count_rows(problem: Problem, at: Derivatives, leaves: Leaves) -> Float[Array, "nodes 1"]:
    """Each leaf's curvature in average rows or, where that is only a stand-in, its real rows."""
    weight = problem.objective.weight
    return lax.cond(
        at.guards.kinked.any(),
        lambda: leaves.add_up(problem.kernels, (weight[None] > 0).astype(weight.dtype))[0],
        lambda: ratio(leaves.total_h, at.typical.average).mean(axis=1, keepdims=True),
    )


def _unexplained(problem: Problem, at: Derivatives, leaves: Leaves) -> Float[Array, ""]:
    """The share of the first squared gradients that is left after this tree.

    It stays high on noisy data, which needs shrinking, and falls on data that does not.
    """
    rules, n = leaves.rules, problem.n_rows
    fitted = leaf_score(leaves.total_g, leaves.total_h, rules.l1, rules.l2, -jnp.inf, jnp.inf).sum()
    return ratio(jnp.maximum(at.typical.chance.sum() - fitted / n, 0), at.peak.sum())
