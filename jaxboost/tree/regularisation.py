"""What the parameters that default to "auto" come to in one round. None of them has units."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.config import Params
from jaxboost.objective.objective import noise
from jaxboost.objective.safeguards import RowScale, Safeguards
from jaxboost.runtime.arrays import ratio
from jaxboost.tree.gain import JITTER_SIZE
from jaxboost.tree.protocol import SplitParams
from jaxboost.tree.structure import sum_above, sum_below

# In average rows' curvature.
AUTO_LAMBDA = 2.0
AUTO_KINKED_LAMBDA = 15.0
AUTO_CHILD_WEIGHT = 0.01
# In typical rows' gradients.
AUTO_PULL = 40.0
# In rows.
AUTO_PATH_SMOOTH = 300.0
# Path smoothing and jitter fade on tables beyond this size, where trees rarely overfit.
FADING_ROWS = 50_000
# In the gain that a split shows by chance.
AUTO_RANDOM_STRENGTH = 40.0
LEVEL_COST = 0.5


def _is_unaided(params: Params) -> bool:
    """Whoever chooses the step or the penalty gets the textbook tree that they asked for."""
    return params.step == "auto" and params.reg_lambda is None and params.tree_method != "exact"


def path_smooth(params: Params, n_rows: Any) -> Any:
    """The strength, or None if it is off."""
    if params.path_smooth is None and _is_unaided(params):
        return AUTO_PATH_SMOOTH / (1 + n_rows / FADING_ROWS)
    return params.path_smooth


def max_l2_slope(params: Params, typical: RowScale, guards: Safeguards) -> Float[Array, " k"]:
    """A kinked loss pulls no harder from afar, so an L2 penalty would hold back a distant group."""
    one_row = jnp.sqrt(lax.stop_gradient(typical.chance * typical.average))
    return jnp.where(guards.kinked & (params.reg_lambda is None), AUTO_PULL * one_row, jnp.inf)


def choose_split_params(
    params: Params,
    n_rows: Any,
    typical: RowScale,
    guards: Safeguards,
    monotone: Int[Array, "features k"],
    seed: Any,
) -> SplitParams:
    (average, low, chance), kinked = typical, guards.kinked
    real, automatic = average.dtype, params.min_child_weight is None
    strength, jitter = params.random_strength, jnp.zeros(0, real)
    if strength is None and _is_unaided(params):
        strength = AUTO_RANDOM_STRENGTH / (1 + n_rows / FADING_ROWS)
    if strength is not None:
        uniform = (noise(None, seed, jnp.zeros((1, JITTER_SIZE), real))[0] + 1) / 2
        # Where trees fit most of the gradient it is not noise, and a sharp step should stay sharp.
        noisy = jnp.minimum(1, (3 * guards.unfitted) ** 3)
        jitter = strength * noisy * chance.mean() * jnp.log(uniform)
    # A kinked loss's curvature is a stand-in that can span many orders. Measured against its
    # average, the rows with furthest to go would never be let move.
    auto_l2 = jnp.where(kinked, AUTO_KINKED_LAMBDA * low, AUTO_LAMBDA * average)
    auto_cover = AUTO_CHILD_WEIGHT * ~kinked.any()
    return SplitParams(
        l1=params.reg_alpha,
        l2=auto_l2 if params.reg_lambda is None else params.reg_lambda + 0 * average,
        average=average,
        cover_weight=ratio(1 / len(average), average) if automatic else jnp.ones_like(average),
        min_cover=jnp.asarray(auto_cover if automatic else params.min_child_weight, real),
        min_rows=jnp.asarray(
            0 if params.min_child_samples is None else params.min_child_samples, real
        ),
        level_cost=LEVEL_COST * chance.mean(),
        jitter=jitter,
        monotone=monotone,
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
    """A split of `n` rows keeps `n / (n + prior_rows)` of its effect."""
    parent, rows, mean = jumps[0], sum_below(jumps, leaf_rows), node_means(jumps, value, cover)
    lost = ratio(prior_rows, rows[parent] + prior_rows) * (mean - mean[parent])
    return value - sum_above(jumps, jnp.where(parent[:, None] < len(parent), lost, 0))
