"""What the parameters that default to "auto" come to in one round; and path smoothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.config import Params
from jaxboost.objective.objective import noise
from jaxboost.objective.safeguards import Derivatives, take_outputs
from jaxboost.runtime.arrays import AnyArray, ratio
from jaxboost.tree.gain import JITTER_SIZE
from jaxboost.tree.protocol import SplitParams
from jaxboost.tree.structure import sum_above, sum_below

AUTO_LAMBDA, AUTO_KINKED_LAMBDA, AUTO_CHILD_WEIGHT = 2.0, 15.0, 0.01  # in typical rows' Hessians
AUTO_L2_SLOPE = 40.0  # in typical rows' gradients
AUTO_PATH_SMOOTH = 300.0  # in rows
AUTO_RANDOM_STRENGTH, CATEGORY_COST = 40.0, 0.5  # in the gain that a split shows by chance
FADING_ROWS = 50_000  # path smoothing and jitter fade beyond this size, where trees rarely overfit


def _auto(given: Any, strength: float, params: Params, n_rows: Any) -> Any:
    """`path_smooth` or `random_strength`, or None if it is off.

    Whoever chooses the step or the penalty gets the textbook tree that they asked for.
    """
    unaided = params.step == "auto" and params.reg_lambda is None and params.tree_method != "exact"
    return strength / (1 + n_rows / FADING_ROWS) if given is None and unaided else given


def path_smooth(params: Params, n_rows: Any) -> Any:
    return _auto(params.path_smooth, AUTO_PATH_SMOOTH, params, n_rows)


def max_l2_slope(params: Params, derivatives: Derivatives) -> Float[Array, " w"]:
    """A kinked loss is no steeper from afar, so an L2 penalty would hold back a distant group."""
    scale, capped = derivatives.scale, derivatives.guards.kinked & (params.reg_lambda is None)
    one_row = jnp.sqrt(lax.stop_gradient(scale.null_gain * scale.mean_hessian))
    return jnp.where(capped, AUTO_L2_SLOPE * one_row, jnp.inf)


def choose_split_params(
    params: Params, derivatives: Derivatives, monotone: Int[AnyArray, "features k"], key: Array
) -> SplitParams:
    (mean, harmonic, null_gain), guards = derivatives.scale, derivatives.guards
    real, automatic = mean.dtype, params.min_child_weight is None
    strength = _auto(params.random_strength, AUTO_RANDOM_STRENGTH, params, derivatives.n_rows)
    jitter = jnp.zeros(0, real)
    if strength is not None:
        seed = jax.random.key_data(key)[0]
        uniform = (noise(None, seed, jnp.zeros((1, JITTER_SIZE), real))[0] + 1) / 2
        # Where trees fit most of the gradient it is not noise, and a sharp step should stay sharp.
        noisy = jnp.minimum(1, (3 * guards.unfitted) ** 3)
        jitter = strength * noisy * null_gain.mean() * jnp.log(uniform)
    # A kinked loss's Hessian is a stand-in that can span many orders. Measured against its mean,
    # the rows with furthest to go would never be let move.
    auto_l2 = jnp.where(guards.kinked, AUTO_KINKED_LAMBDA * harmonic, AUTO_LAMBDA * mean)
    min_cover = AUTO_CHILD_WEIGHT * ~guards.kinked.any() if automatic else params.min_child_weight
    min_rows = 0 if params.min_child_samples is None else params.min_child_samples
    return SplitParams(
        l1=params.reg_alpha,
        l2=auto_l2 if params.reg_lambda is None else params.reg_lambda + 0 * mean,
        mean_hessian=mean,
        cover_weight=ratio(1 / len(mean), mean) if automatic else jnp.ones_like(mean),
        min_cover=jnp.asarray(min_cover, real),
        min_rows=jnp.asarray(min_rows, real),
        category_cost=CATEGORY_COST * null_gain.mean(),
        jitter=jitter,
        monotone=take_outputs(jnp.asarray(monotone), derivatives.output, len(mean), axis=1),
    )


def node_means(
    jumps: list[Array], value: Float[Array, "nodes k"], cover: Float[Array, "nodes k"]
) -> Float[Array, "nodes k"]:
    """The weighted mean of the leaves under each node."""
    total, cover = sum_below(jumps, jnp.stack([value * cover, cover], axis=1)).transpose(1, 0, 2)
    return ratio(total, cover)


def smooth_paths(
    jumps: list[Array],
    value: Float[Array, "nodes k"],
    cover: Float[Array, "nodes k"],
    leaf_rows: Float[Array, "nodes 1"],
    prior_rows: Any,
) -> Float[Array, "nodes k"]:
    """Hierarchical shrinkage: a split of `n` rows keeps `n / (n + prior_rows)` of its effect."""
    parent, rows, mean = jumps[0], sum_below(jumps, leaf_rows), node_means(jumps, value, cover)
    lost = ratio(prior_rows, rows[parent] + prior_rows) * (mean - mean[parent])
    return value - sum_above(jumps, jnp.where(parent[:, None] < len(parent), lost, 0))
