"""Fitting one tree to a round's derivatives: sample, grow, then solve the leaves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.boosting.problem import Problem
from jaxboost.kernels.forest import Forest
from jaxboost.kernels.gain import clip, ratio
from jaxboost.kernels.interface import Rules
from jaxboost.kernels.linear_maps import leaf_sums
from jaxboost.step.leaves import Leaves, diagonal_step, full_step, refine
from jaxboost.step.safeguards import Safeguards
from jaxboost.tree.approx import propose_bins
from jaxboost.tree.constraints import monotone_bounds
from jaxboost.tree.grow import Task, grow
from jaxboost.tree.sampling import sample_rows
from jaxboost.tree.shape import Shape, to_forest

# What "auto" means, in average rows' curvature.
AUTO_LAMBDA = 5.0
AUTO_CHILD_WEIGHT = 0.5
LEVEL_COST = 0.5


class Derivatives(NamedTuple):
    """The loss around `scores`. `due` says whether to try the Newton step on the true loss."""

    scores: Float[Array, "k n"]
    g: Float[Array, "k n"]
    h: Float[Array, "k n"]
    guards: Safeguards
    due: Bool[Array, ""]


def fit_tree(
    problem: Problem, at: Derivatives, rate: Float[Array, " k"], index: Int[Array, ""], key: Array
) -> tuple[Forest, Int[Array, " n"], Bool[Array, ""]]:
    """A round's `index`th tree, each row's leaf in it, and whether its Newton step was poor."""
    params, kernels, bins, width = problem.params, problem.kernels, problem.bins, problem.leaf_width
    output = index // params.num_parallel_tree * width

    def own(values: Array, axis: int = 0) -> Array:
        return (
            values
            if width == problem.n_outputs
            else lax.dynamic_slice_in_dim(values, output, width, axis)
        )

    g, h, rate, sampled, draw = own(at.g), own(at.h), own(rate), problem.objective.weight > 0, None
    rules = _rules(problem, g, h, sampled, own(problem.constraints.monotone, axis=1))
    if params.tree_method == "approx":
        mass = lax.stop_gradient(ratio(jnp.abs(h), rules.average[:, None]).sum(axis=0))
        bins = propose_bins(bins, mass, params.max_bin, kernels)
    row_key, key = jax.random.split(key)
    if params.subsample is not None:
        draw = lax.stop_gradient(sample_rows(row_key, params, g, sampled, problem.group))
        g, h, sampled = g * draw, h * draw, sampled & (draw > 0)

    shape, leaf = grow(
        kernels, Task(bins, g, h, sampled, rules, problem.constraints.interactions, params, key)
    )
    totals = leaf_sums(kernels, leaf, (g, h), len(shape.left))
    leaves = Leaves(problem.objective, at.scores, output, leaf, draw, g, *totals, rules)
    value, poor = solve_leaves(
        problem, at, leaves, shape, rate, own(at.guards.reach), own(at.guards.quadratic)
    )
    value = value * rate / params.num_parallel_tree
    return (
        to_forest(shape, bins.layout, value, lax.stop_gradient(leaves.total_h), output),
        leaf,
        poor,
    )


def _rules(problem: Problem, g: Array, h: Array, present: Array, monotone: Array) -> Rules:
    params = problem.params
    average = jnp.abs(h).sum(axis=1) / present.sum()
    automatic = params.min_child_weight is None
    level_cost = jnp.zeros((), g.dtype)
    if problem.bins.level_words:  # the gain that one level shows by chance is about g² / h
        level_cost = LEVEL_COST * (ratio(g, average[:, None]) * g).sum(axis=1).max() / present.sum()
    return Rules(
        l1=params.reg_alpha,
        l2=AUTO_LAMBDA * average if params.reg_lambda is None else params.reg_lambda + 0 * average,
        average=average,
        cover_weight=ratio(1 / len(h), average) if automatic else jnp.ones_like(average),
        min_cover=jnp.asarray(AUTO_CHILD_WEIGHT if automatic else params.min_child_weight, g.dtype),
        min_rows=jnp.asarray(
            0 if params.min_child_samples is None else params.min_child_samples, g.dtype
        ),
        level_cost=level_cost,
        monotone=monotone,
    )


def solve_leaves(
    problem: Problem,
    at: Derivatives,
    leaves: Leaves,
    shape: Shape,
    rate: Array,
    reach: Array,
    quadratic: Array,
) -> tuple[Float[Array, "nodes w"], Bool[Array, ""]]:
    params, kernels, monotone = problem.params, problem.kernels, leaves.rules.monotone
    step = full_step(kernels, leaves, rate != 0) if problem.full_hessian else diagonal_step(leaves)
    used = (shape.left == 0) & (jnp.arange(len(step)) < shape.size)
    newton = jnp.where(used[:, None], clip(step, shape.bounds[:, 0], shape.bounds[:, 1]), 0)
    if params.step == "newton":
        return newton, jnp.bool_(False)

    # Refining costs passes over the rows, so a loss that needs none is only checked now and then.
    # Coupled leaves can overshoot together in any round, however short each one's step is.
    far = (~quadratic & (jnp.abs(newton * rate) > reach)).any()
    always = params.step == "gradient"
    multiple, poor = lax.cond(
        always | problem.objective.coupled | at.due | at.guards.poor | far,
        lambda: refine(kernels, leaves, step, always),
        lambda: (jnp.ones(len(step), step.dtype), jnp.bool_(False)),
    )
    value = clip(step * multiple[:, None], shape.bounds[0, 0], shape.bounds[0, 1])
    if len(monotone):
        inputs = shape.left, shape.depth, shape.direction, value, leaves.total_h
        bounds = monotone_bounds(*lax.stop_gradient(inputs))
        value = jnp.where((multiple == 1).all(), newton, clip(value, bounds[:, 0], bounds[:, 1]))
    return jnp.where(used[:, None], value, 0), poor
