"""Leaf values: the Newton step, and a line search on the true loss where that step is poor."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxboost.config import Params
from jaxboost.objective.derivatives import FEW_OUTPUTS, separable_parts, summed_hessians
from jaxboost.objective.objective import Objective, finite_or_zero
from jaxboost.objective.safeguards import Derivatives
from jaxboost.runtime.arrays import clip, ratio
from jaxboost.tree.constraints import monotone_bounds
from jaxboost.tree.forest import Forest
from jaxboost.tree.gain import leaf_value
from jaxboost.tree.leaf_search import Leaves, Search, aim, line_search
from jaxboost.tree.protocol import Kernels, SplitParams, leaf_sums
from jaxboost.tree.regularisation import (
    RowScale,
    leaf_penalty,
    node_means,
    path_smooth,
    smooth_paths,
)
from jaxboost.tree.sampling import RowSample
from jaxboost.tree.structure import Tree, ancestors

_SMALLEST_EIGENVALUE = 1e-3  # of a Hessian scaled to a unit diagonal

_product = partial(jnp.matmul, precision="highest")


class Outcome(NamedTuple):
    """What a tree came to. Gains are those of a whole step, G²/(H+λ)."""

    promised: Float[Array, ""]  # by the splits
    gained: Float[Array, ""]  # by the leaves, after any line search
    needed_search: Bool[Array, ""]
    # Each leaf's sums, and its value with the learning rate. Other nodes have zeros.
    g: Float[Array, "nodes w"]
    h: Float[Array, "nodes w"]
    value: Float[Array, "nodes w"]


class Solved(NamedTuple):
    """A tree with its values, the learning rate included."""

    tree: Forest
    leaves: Bool[Array, " nodes"]  # those whose values are new
    outcome: Outcome


def fit_leaves(
    kernels: Kernels,
    tree: Tree,
    derivatives: Derivatives,
    scale: RowScale,
    sample: RowSample,
    split_params: SplitParams,
    params: Params,
    search: Search,
) -> Solved:
    nodes, bounds, rate = tree.forest.nodes, tree.bounds, derivatives.rate
    g, h = sample.weigh(derivatives.g), sample.weigh(derivatives.h)
    total_g, total_h = leaf_sums(kernels, tree.leaf, (g, h), len(nodes.left))
    if params.step == "auto" and not derivatives.objective.coupled:
        total_g = _pull_if_distant(kernels, tree, derivatives, sample, total_g)
    l1, objective = split_params.l1, derivatives.objective
    l2, max_l2_slope = leaf_penalty(params, derivatives, scale)
    rows = objective, derivatives.scores, derivatives.output, tree.leaf, sample.factor, g
    leaves = Leaves(*rows, total_g, total_h, l1, l2, max_l2_slope)

    # The Newton step: -G/(H+λ) for each output, or a solve with the leaf's whole Hessian.
    if _uses_full_hessian(objective, params, len(g)):
        step = _full_newton_step(kernels, leaves, rate != 0)
    else:
        step = leaf_value(total_g, total_h, l1, l2, -jnp.inf, jnp.inf)
    if len(g) > 1 and params.step == "auto" and not objective.coupled:
        step = aim(kernels, leaves, step, derivatives, search)
    value = clip(step, bounds[:, 0], bounds[:, 1])

    # Rescale it on the true loss, shrink it towards its ancestors', and keep it monotone.
    needed_search, changed = jnp.bool_(False), jnp.bool_(tree.refitted)
    if params.step != "newton":
        multiple, needed_search = line_search(kernels, leaves, step, derivatives, search, params)
        changed |= (multiple != 1).any()
        value = jnp.where(changed, clip(step * multiple[:, None], *bounds[0]), value)
    gained, jumps = -(total_g * value).sum(), ancestors(nodes.left, params.max_depth)
    if (strength := path_smooth(params, scale)) is not None:
        prior_rows = strength * _unexplained(leaves, scale)
        n_rows = _count_rows(kernels, leaves, derivatives, scale)
        variance = ratio(scale.null_gain, total_h + l2) * ~derivatives.stand_in
        error = jnp.sqrt(jnp.where(variance > 0, variance, 1)) * (variance > 0)
        value = smooth_paths(jumps, value, total_h, n_rows, prior_rows, error)
        changed |= prior_rows > 0
    if len(split_params.monotone):
        means = lax.stop_gradient(node_means(jumps, value, total_h))
        held = monotone_bounds(nodes.left, tree.direction, means)
        value = jnp.where(changed, clip(value, held[:, 0], held[:, 1]), value)

    solved = (nodes.left == 0) & (jnp.arange(len(value)) < tree.forest.size[0])
    value = jnp.where(solved[:, None], value * rate / params.num_parallel_tree, 0)
    if tree.refitted:  # a leaf that no row reaches keeps its value
        solved = jnp.zeros(len(value), bool).at[tree.leaf].max(sample.chosen)
        nodes = nodes._replace(value=jnp.where(solved[:, None], value, nodes.value))
    else:
        cover = jnp.where(nodes.left > 0, nodes.cover, lax.stop_gradient(total_h).sum(axis=1))
        nodes = nodes._replace(value=value, cover=cover)
    promised = gained if tree.refitted else nodes.gain.sum()
    outcome = Outcome(promised, gained, needed_search, total_g, total_h, value)
    return Solved(tree.forest._replace(nodes=nodes), solved, outcome)


def _pull_if_distant(
    kernels: Kernels, tree: Tree, derivatives: Derivatives, sample: RowSample, total_g: Array
) -> Float[Array, "nodes w"]:
    """A stranded row's own gradient does not point the way."""

    def pulled() -> Array:
        (sums,) = leaf_sums(kernels, tree.leaf, (sample.weigh(derivatives.split_g),), len(total_g))
        return jnp.where(derivatives.distant, sums, total_g)

    return lax.cond(derivatives.distant.any(), pulled, lambda: total_g)


def _count_rows(
    kernels: Kernels, leaves: Leaves, derivatives: Derivatives, scale: RowScale
) -> Float[Array, "nodes 1"]:
    """Each leaf's Hessian in typical rows, whatever their weights. Under a stand-in, its rows."""
    weight, stand_in = leaves.objective.weight, derivatives.stand_in.any()

    def by_row() -> Array:
        own = ratio(derivatives.h, scale.hessian[:, None] * (weight / scale.weights.typical))
        return leaves.add_up(kernels, jnp.where(stand_in, weight > 0, own.mean(axis=0))[None])[0]

    by_leaf = ratio(leaves.total_h, scale.hessian).mean(axis=1, keepdims=True)
    return lax.cond(stand_in | scale.weights.uneven, by_row, lambda: by_leaf)


def _unexplained(leaves: Leaves, scale: RowScale) -> Float[Array, ""]:
    """The share of the first squared gradients that is left after this tree.

    It stays high on noisy data, which needs shrinking, and falls on data that does not.
    """
    g, h, l1, l2 = leaves.total_g, leaves.total_h, leaves.l1, leaves.l2
    step = leaf_value(g, h, l1, l2, -jnp.inf, jnp.inf)
    explained = (-(2 * (g * step + l1 * abs(step)) + (h + l2) * step * step)).sum()
    return scale.left.mean() * jnp.maximum(1 - ratio(explained, scale.possible_gain.sum()), 0)


def _uses_full_hessian(objective: Objective, params: Params, width: int) -> bool:
    if width == 1 or not objective.has_hessian or objective.coupled or params.step == "gradient":
        return False
    parts = separable_parts(objective, width)
    if parts and not parts.hubs:  # the diagonal is all there is
        return False
    # On many rows, a line search on a diagonal step costs less than a pass for each output.
    costly = parts is not None and objective.sample is not None and params.step != "newton"
    by_default = params.hessian == "auto" and width <= FEW_OUTPUTS and not costly
    return by_default or params.hessian == "full"


def _full_newton_step(
    kernels: Kernels, leaves: Leaves, learning: Bool[Array, " k"]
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
