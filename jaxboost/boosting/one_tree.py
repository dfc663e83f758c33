"""Fitting one tree to a round's derivatives: sample, grow, then solve the leaves."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.boosting import penalties
from jaxboost.boosting.derivatives import Derivatives, take_outputs
from jaxboost.boosting.problem import Problem
from jaxboost.kernels.forest import Forest
from jaxboost.kernels.gain import clip, leaf_score, ratio
from jaxboost.kernels.interface import Rules
from jaxboost.kernels.linear_maps import leaf_sums
from jaxboost.steps.implicit import search
from jaxboost.steps.leaves import Leaves, diagonal_step, full_step
from jaxboost.steps.refinement import refine
from jaxboost.tree.constraints import monotone_bounds
from jaxboost.tree.grow import Task
from jaxboost.tree.paths import ancestors
from jaxboost.tree.sampling import sample_rows
from jaxboost.tree.shape import Outline, to_forest
from jaxboost.tree.sharded import grow, propose_bins
from jaxboost.tree.smoothing import node_means, smooth_paths

Fitted = tuple[Forest, Int[Array, " n"], Bool[Array, ""]]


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
        bins = propose_bins(bins, mass, params.max_bin, kernels)
    if params.subsample is not None:
        draw = sample_rows(row_key, params, lax.stop_gradient(g), sampled, problem.group)
        draw = lax.stop_gradient(draw)
        g, h, sampled = g * draw, h * draw, sampled & (draw > 0)

    task = Task(
        bins, g, h, sampled, rules, jnp.asarray(problem.constraints.interactions), params, key
    )
    shape, leaf = search(partial(grow, kernels), task)
    leaves = gather_leaves(problem, at, rules, output, leaf, draw, len(shape.left))
    value, poor = solve_leaves(problem, at, leaves, shape.outline, rate)
    return (
        to_forest(shape, bins.layout, value, lax.stop_gradient(leaves.total_h), output),
        leaf,
        poor,
    )


def rules_for(problem: Problem, at: Derivatives, output: Int[Array, ""], seed: Any) -> Rules:
    monotone = take_outputs(jnp.asarray(problem.constraints.monotone), output, len(at.g), axis=1)
    return penalties.make_rules(
        problem.params, problem.n_rows, at.typical, at.guards, monotone, seed
    )


def gather_leaves(
    problem: Problem,
    at: Derivatives,
    rules: Rules,
    output: Array,
    leaf: Array,
    draw: Any,
    n_nodes: int,
) -> Leaves:
    g, h = (at.g, at.h) if draw is None else (at.g * draw, at.h * draw)
    totals = leaf_sums(problem.kernels, leaf, (g, h), n_nodes)
    most_pull = penalties.most_pull(problem.params, at.typical, at.guards)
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
        multiple, poor = refine(kernels, leaves, step, guards, rate, wanted, always)
        changed |= (multiple != 1).any()
        value = jnp.where(
            changed, clip(step * multiple[:, None], bounds[0, 0], bounds[0, 1]), value
        )

    jumps = ancestors(outline.left, params.max_depth)
    strength = penalties.path_smooth(params, problem.n_rows)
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
