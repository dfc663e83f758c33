"""Leaf values: the Newton step, and a line search on the true loss where that step is poor."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.objective.derivatives import FEW_OUTPUTS, separable_parts, summed_hessians
from jaxboost.objective.implicit import as_root, smooth_slopes, solve_each, undifferentiated
from jaxboost.objective.line_search import Shortcuts, Stop, find_crossing, slopes_along
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.objective.safeguards import Derivatives
from jaxboost.runtime.arrays import AnyArray, clip, ratio
from jaxboost.tree.constraints import monotone_bounds
from jaxboost.tree.forest import Forest
from jaxboost.tree.gain import leaf_value
from jaxboost.tree.protocol import Kernels, SplitParams, leaf_sums
from jaxboost.tree.regularisation import max_l2_slope, node_means, path_smooth, smooth_paths
from jaxboost.tree.sampling import RowSample
from jaxboost.tree.structure import Tree, ancestors

_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal
_POOR = 0.5  # a Newton step is poor if it leaves this share of the slope, or overshoots by it
_ROUNDING = 1e-3  # a smaller relative rise of the loss may be rounding
_CLIFF, _HIGHEST_CLIFF = 1e4, 1e28  # times the total loss, and what float32 can still add up
_SLACK_AT_FULL_RATE, _MOST_SLACK = 0.025, 0.25  # shares of the slope that a search may leave
_KINKED_GUESS = 0.125  # a kinked loss's stand-in Hessian makes most steps far too long
_KINKED_FARTHEST = 16.0  # but a small, distant group needs many of them

_product = partial(jnp.matmul, precision="highest")


class _Leaves(NamedTuple):
    """The rows of one tree's leaves, and the loss around their scores."""

    objective: Objective
    scores: Float[Array, "k n"]
    output: Int[Array, ""] | int  # the first that the tree adds to
    leaf: Int[Array, " n"]
    factor: Float[Array, " n"] | None  # as in `RowSample`
    g: Float[Array, "w n"]  # times that factor
    total_g: Float[Array, "nodes w"]
    total_h: Float[Array, "nodes w"]
    l1: Float[AnyArray, ""]
    l2: Float[AnyArray, " w"]
    max_l2_slope: Float[Array, " w"]  # in a line search

    def add_up(self, kernels: Kernels, *values: Float[Array, "m n"]) -> tuple[Array, ...]:
        """Each array's `(nodes, m)` sums over the sampled rows."""
        if self.factor is not None:
            values = tuple(jnp.where(self.factor > 0, a * self.factor, 0) for a in values)
        return leaf_sums(kernels, self.leaf, values, len(self.total_g))

    def by_row(self, value: Float[Array, "nodes w"]) -> Float[Array, "k n"]:
        return gather_values(value, self.leaf, self.output, len(self.scores))


def fit_leaves(
    kernels: Kernels,
    tree: Tree,
    derivatives: Derivatives,
    sample: RowSample,
    split_params: SplitParams,
    params: Params,
) -> tuple[Forest, Bool[Array, ""]]:
    """The tree with its values, the learning rate included; and if they needed a line search."""
    nodes, bounds, rate = tree.forest.nodes, tree.bounds, derivatives.rate
    g, h = sample.weigh(derivatives.g), sample.weigh(derivatives.h)
    total_g, total_h = leaf_sums(kernels, tree.leaf, (g, h), len(nodes.left))
    l1, l2, objective = split_params.l1, split_params.l2, derivatives.objective
    rows = objective, derivatives.scores, derivatives.output, tree.leaf, sample.factor, g
    leaves = _Leaves(*rows, total_g, total_h, l1, l2, max_l2_slope(params, derivatives))

    # The Newton step: -G/(H+λ) for each output, or a solve with the leaf's whole Hessian.
    if _uses_full_hessian(objective, params, len(g)):
        step = _full_newton_step(kernels, leaves, rate != 0)
    else:
        step = leaf_value(total_g, total_h, l1, l2, -jnp.inf, jnp.inf)
    value = clip(step, bounds[:, 0], bounds[:, 1])

    # Rescale it on the true loss, shrink it towards its ancestors', and keep it monotone.
    line_searched, changed = jnp.bool_(False), jnp.bool_(tree.refitted)
    if params.step != "newton":
        multiple, line_searched = _line_search(kernels, leaves, step, derivatives, params.step)
        changed |= (multiple != 1).any()
        value = jnp.where(changed, clip(step * multiple[:, None], *bounds[0]), value)
    jumps = ancestors(nodes.left, params.max_depth)
    if (strength := path_smooth(params, derivatives.n_rows)) is not None:
        prior_rows = strength * _unexplained(leaves, derivatives)
        n_rows = _count_rows(kernels, leaves, derivatives)
        value = smooth_paths(jumps, value, total_h, n_rows, prior_rows)
        changed |= prior_rows > 0
    if len(split_params.monotone):
        means = lax.stop_gradient(node_means(jumps, value, total_h))
        held = monotone_bounds(nodes.left, tree.direction, means)
        value = jnp.where(changed, clip(value, held[:, 0], held[:, 1]), value)

    is_leaf = (nodes.left == 0) & (jnp.arange(len(value)) < tree.forest.size[0])
    value = jnp.where(is_leaf[:, None], value * rate / params.num_parallel_tree, 0)
    if tree.refitted:  # a leaf that no row reaches keeps its value
        reached = jnp.zeros(len(value), bool).at[tree.leaf].max(sample.chosen)
        nodes = nodes._replace(value=jnp.where(reached[:, None], value, nodes.value))
    else:
        cover = jnp.where(nodes.left > 0, nodes.cover, lax.stop_gradient(total_h).sum(axis=1))
        nodes = nodes._replace(value=value, cover=cover)
    return tree.forest._replace(nodes=nodes), line_searched


def gather_values(
    value: Float[AnyArray, "nodes w"], leaf: Int[Array, " n"], output: Any, k: int
) -> Float[Array, "k n"]:
    """What a tree adds to each row's scores."""
    value = lax.optimization_barrier(jnp.asarray(value))  # or XLA works it out for every row
    update = value.T.at[:, leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return update if len(update) == k else jnp.where(jnp.arange(k)[:, None] == output, update, 0)


def _count_rows(
    kernels: Kernels, leaves: _Leaves, derivatives: Derivatives
) -> Float[Array, "nodes 1"]:
    """Each leaf's Hessian in typical rows or, where that is only a stand-in, its real rows."""
    weight = leaves.objective.weight
    return lax.cond(
        derivatives.guards.kinked.any(),
        lambda: leaves.add_up(kernels, jnp.asarray(weight[None] > 0, weight.dtype))[0],
        lambda: ratio(leaves.total_h, derivatives.scale.mean_hessian).mean(axis=1, keepdims=True),
    )


def _unexplained(leaves: _Leaves, derivatives: Derivatives) -> Float[Array, ""]:
    """The share of the first squared gradients that is left after this tree.

    It stays high on noisy data, which needs shrinking, and falls on data that does not.
    """
    g, h, l1, l2 = leaves.total_g, leaves.total_h, leaves.l1, leaves.l2
    step = leaf_value(g, h, l1, l2, -jnp.inf, jnp.inf)
    explained = (-(2 * (g * step + l1 * abs(step)) + (h + l2) * step * step)).sum()
    left = jnp.maximum(derivatives.scale.null_gain.sum() - explained / derivatives.n_rows, 0)
    return ratio(left, derivatives.guards.peak_null_gain.sum())


def _uses_full_hessian(objective: Objective, params: Params, width: int) -> bool:
    if width == 1 or not objective.has_hessian or objective.coupled or params.step == "gradient":
        return False
    parts = separable_parts(objective, width)
    if parts and not parts.hubs:  # the diagonal is all there is
        return False
    # On many rows, a line search on a diagonal step costs less than a pass for each output.
    costly = parts is not None and objective.is_large and params.step != "newton"
    by_default = params.hessian == "auto" and width <= FEW_OUTPUTS and not costly
    return by_default or params.hessian == "full"


def _full_newton_step(
    kernels: Kernels, leaves: _Leaves, learning: Bool[Array, " k"]
) -> Float[Array, "nodes k"]:
    """Solve with each leaf's summed Hessian, repaired where it is singular or indefinite."""
    objective, eye = leaves.objective, jnp.eye(len(learning), dtype=bool)
    hessian = summed_hessians(objective, leaves.scores, lambda h: leaves.add_up(kernels, h)[0])
    # With a unit diagonal, the repair does not depend on the outputs' units.
    size = leaves.total_h + leaves.l2
    scale = jnp.where((size > 0) & learning, lax.rsqrt(jnp.where(size > 0, size, 1)), 0)
    matrix = jnp.where(eye, 1, hessian * scale[:, :, None] * scale[:, None, :])
    downhill = clip(leaves.total_g, -leaves.l1, leaves.l1) - leaves.total_g
    inverse = _repaired_inverse(finite_or_zero(matrix))
    return scale * (inverse * (scale * downhill)[:, None]).sum(axis=-1)


def _inverted(eigenvalues: Array) -> Array:
    return 1 / jnp.maximum(jnp.abs(eigenvalues), _SMALLEST_EIGENVALUE)


@jax.custom_jvp
def _repaired_inverse(matrix: Float[Array, "nodes k k"]) -> Float[Array, "nodes k k"]:
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    return _product(vectors * _inverted(eigenvalues)[:, None], vectors.mT)


@_repaired_inverse.defjvp
def _repaired_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By divided differences, as `eigh` has no derivative where eigenvalues repeat."""
    eigenvalues, vectors = jnp.linalg.eigh(primals[0])
    values, slopes = jax.jvp(_inverted, (eigenvalues,), (jnp.ones_like(eigenvalues),))
    gap = eigenvalues[:, :, None] - eigenvalues[:, None]
    close = jnp.abs(gap) < 1e-2 * _SMALLEST_EIGENVALUE
    divided = (values[:, :, None] - values[:, None]) / jnp.where(close, 1, gap)
    change = _product(_product(vectors.mT, tangents[0]), vectors)
    change *= jnp.where(close, slopes[:, None], divided)
    return _repaired_inverse(*primals), _product(_product(vectors, change), vectors.mT)


def _line_search(
    kernels: Kernels,
    leaves: _Leaves,
    step: Float[Array, "nodes w"],
    derivatives: Derivatives,
    method: str,
) -> tuple[Float[Array, " nodes"], Bool[Array, ""]]:
    """The multiple of each leaf's step that minimises its penalised loss, and if it was needed.

    Where rows are coupled, so are the leaves, and they share one multiple. Under `step="auto"`, a
    Newton step that is good enough stays as it is.
    """
    objective, guards, rate = leaves.objective, derivatives.guards, derivatives.rate
    # A search costs passes over the rows, so a loss that needs none is only checked now and then.
    # Coupled leaves can overshoot together, however short their steps are, unless they are coupled
    # only through many separate groups.
    always, entangled = method == "gradient", objective.coupled and not objective.is_large
    far = (~guards.quadratic & (jnp.abs(step * rate) > guards.reach)).any()
    wanted = always | entangled | derivatives.trial_due | guards.needs_line_search | far
    n_lines, real = 1 if objective.coupled else len(step), step.dtype

    def find(wanted: Array, *arguments: Any) -> tuple[Array, Array]:
        # It must close over no array, not even a constant, or `vmap` leaks a tracer.
        search = partial(_find_multiples, kernels, always, *arguments)
        return lax.cond(wanted, search, lambda: (jnp.ones(n_lines, real), jnp.bool_(False)))

    wanted |= guards.kinked.any()
    multiple, needed = undifferentiated(find, wanted, leaves, step, rate, guards.kinked)
    solved = (multiple != 1) & (multiple > 0)
    equation = partial(_smooth_slope, kernels), solve_each, multiple, (leaves, step, guards)
    moving = lax.cond(solved.any(), lambda: as_root(*equation), lambda: multiple)
    return jnp.broadcast_to(jnp.where(solved, moving, multiple), (len(step),)), needed


def _find_multiples(
    kernels: Kernels,
    always: bool,
    leaves: _Leaves,
    step: Float[Array, "nodes w"],
    rate: Float[Array, " w"],
    kinked: Bool[Array, " w"],
) -> tuple[Float[Array, " #nodes"], Bool[Array, ""]]:
    initial = (leaves.total_g * step).sum(axis=1) + _penalty_slope(leaves, step, 0)
    initial = _by_line(leaves, initial)
    rtol, max_trials = (1e-4, 24) if always else (1e-2, 10)
    slack, starts_short = 0.0, jnp.bool_(False)
    if step.dtype == np.float64:  # asked for by those who check derivatives, among others
        rtol, max_trials = 1e-9, 40
    elif leaves.objective.is_large and not always:
        # Each trial is a pass over many rows, and later rounds mend what a small step misses.
        slack = jnp.minimum(_MOST_SLACK, ratio(_SLACK_AT_FULL_RATE, jnp.abs(rate).max()))
        starts_short = kinked.all()

    def is_poor(slopes: Array) -> Array:
        return ~(jnp.where(initial < 0, jnp.abs(slopes), 0).sum() <= _POOR * jnp.abs(initial).sum())

    def accept_guess(slopes: Array) -> Array:
        change = 1 - slopes / initial  # over what the Newton step expected
        enough = (slack > _MOST_SLACK / 2) & ~kinked.any() & (change > 0.6) & (change < jnp.inf)
        good = ~starts_short & ~is_poor(slopes) & (slopes <= -initial)
        return jnp.where(good, 1, jnp.where(enough, _exponential_crossing(change), jnp.nan))

    slope = _true_slopes(kernels, leaves, step)
    # A leaf of one class has no minimum, and any long stride would pass for one. Aim just short.
    aim = rtol * initial if always else 0
    guess = jnp.where(starts_short, _KINKED_GUESS, jnp.ones_like(initial))
    stop = Stop((rtol + slack) * jnp.abs(initial) + aim / 2, rtol, max_trials)
    quick = Shortcuts(None if always else accept_guess, slack / 2, _KINKED_FARTHEST * starts_short)
    crossing = find_crossing(lambda t: slope(t) - aim, initial - aim, guess, stop, quick)
    needed = is_poor(crossing.slope_at_guess) | always | starts_short
    return jnp.where(needed | (initial < 0), crossing.distance, 1), needed


def _true_slopes(kernels: Kernels, leaves: _Leaves, step: Float[Array, "nodes w"]) -> Callable:
    """Each leaf's slope at a multiple of its step. It is infinite where that has gone too far."""
    objective, direction = leaves.objective, leaves.by_row(step)
    was_finite = (leaves.g != 0).any(axis=0)
    before = jnp.zeros(1, step.dtype) if objective.coupled else objective.terms(leaves.scores)
    ceiling = before + _ROUNDING * jnp.abs(before)
    cliff = _CLIFF * (finite_or_zero(jnp.abs(before)).sum() + jnp.abs(leaves.total_g * step).sum())

    def slope(multiple: Array) -> Array:
        each = gather_values(jnp.broadcast_to(multiple[:, None], (len(step), 1)), leaves.leaf, 0, 1)
        terms, gradient = objective.evaluate(leaves.scores + direction * each)
        rows = slopes_along(terms, gradient, direction, was_finite).sum(axis=0)
        # Past a hill the slope can be flat or downhill again, and only the value shows the climb.
        # A row that has left the loss's domain counts as a climb that nothing makes up for.
        rise = jnp.zeros_like(rows) if objective.coupled else finite_or_zero(terms - ceiling)
        rise = jnp.where(jnp.isfinite(rows), rise, jnp.minimum(cliff, _HIGHEST_CLIFF))
        slopes, rise = leaves.add_up(kernels, finite_or_zero(rows)[None], rise[None])
        slopes, rise = slopes[:, 0] + _penalty_slope(leaves, step, multiple), rise[:, 0]
        climbed = (rise > 0) & (slopes * multiple < rise)  # never, if it is convex
        return _by_line(leaves, jnp.where(climbed, jnp.inf, slopes))

    return slope


def _smooth_slope(kernels: Kernels, multiple: Array, arguments: tuple) -> Array:
    """What the search brings to zero, in a form that has derivatives."""
    leaves, step, guards = arguments
    objective, direction = leaves.objective, leaves.by_row(step)
    moved = leaves.scores + leaves.by_row(step * multiple[:, None])
    width = ratio(0.5, jnp.abs(step / guards.reach).max(axis=1))[leaves.leaf]
    slopes = finite_or_zero(smooth_slopes(objective, moved, direction, width, guards.kinked.any()))
    if objective.coupled:
        return slopes + _penalty_slope(leaves, step, multiple).sum()
    return leaves.add_up(kernels, slopes[None])[0][:, 0] + _penalty_slope(leaves, step, multiple)


def _penalty_slope(leaves: _Leaves, step: Float[Array, "nodes w"], multiple: Array | int) -> Array:
    size, limit = jnp.abs(step), leaves.max_l2_slope
    l2_slope = leaves.l2 * size * jnp.reshape(multiple, (-1, 1))
    return ((jnp.where(l2_slope > limit, limit, l2_slope) + leaves.l1) * size).sum(1)


def _by_line(leaves: _Leaves, slopes: Float[Array, " nodes"]) -> Float[Array, " #nodes"]:
    return slopes.sum(keepdims=True) if leaves.objective.coupled else slopes


def _exponential_crossing(change: Array) -> Array:
    """Where `(exp(c t) - 1) / c` reaches 1, if at `t = 1` it is `change`. At most about 2."""
    c = jnp.log(change)
    c = jnp.maximum(c + jnp.log1p(c), -0.8)
    return jnp.where(jnp.abs(c) < 1e-3, 1, jnp.log1p(c) / c)
