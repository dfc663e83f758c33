"""What the parameters that default to "auto" come to in one round; and path smoothing.

They are measured in *typical rows*, which neither a few wild targets nor heavy weights can sway.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.objective.objective import Objective, noise
from jaxboost.objective.safeguards import Derivatives, of_outputs
from jaxboost.objective.survey import FAR, NEGLIGIBLE, Survey
from jaxboost.runtime.arrays import AnyArray, as_real, clip, is_traced, numpy_for, ratio
from jaxboost.tree.gain import JITTER_SIZE
from jaxboost.tree.protocol import SplitParams
from jaxboost.tree.structure import sum_above, sum_below

AUTO_LAMBDA, AUTO_CHILD_WEIGHT = 2.0, 0.01  # in typical rows' Hessians
STAND_IN_L2 = 5.0  # multiplies `AUTO_LAMBDA` in the leaves, and divides it in the splits
AUTO_L2_SLOPE = 0.7  # in typical rows' gradients, for a symmetric loss
AUTO_PATH_SMOOTH = 300.0  # in rows
AUTO_RANDOM_STRENGTH, CATEGORY_COST = 40.0, 0.5  # in the gain that a split shows by chance
FADING_ROWS = 50_000  # path smoothing and jitter fade beyond this size, where trees rarely overfit
_WEIGHTLESS = 1e-3  # times the weights' top decile


class Weights(NamedTuple):
    """A summary of the positive weights."""

    count: Float[AnyArray, ""]
    typical: Float[AnyArray, ""]  # their harmonic mean, so that light rows can be fitted too
    uneven: Bool[AnyArray, ""]


def summarise_weights(weight: Float[AnyArray, " n"] | None, n_rows: int) -> Weights:
    if weight is None:
        return Weights(as_real(n_rows), as_real(1), np.array(False))
    xp, counted = numpy_for(weight), weight > 0
    count, largest = as_real(counted.sum()), weight.max()
    share = xp.where(counted, weight / largest, 1)
    known = xp.where(counted, lax.stop_gradient(share) if is_traced(share) else share, np.nan)
    least = _WEIGHTLESS * xp.nanquantile(known, 0.9)
    typical = largest * (count / (counted / xp.maximum(share, least)).sum())
    return Weights(count, as_real(typical), xp.asarray((share < 1).any()))


class RowScale(NamedTuple):
    """A typical row in one round."""

    weights: Weights
    survey: Survey
    gradient: Float[Array, " k"]  # the geometric mean of its size, where it has one
    hessian: Float[Array, " k"]
    null_gain: Float[Array, " k"]  # mean g² over mean Hessian: the gain of a split that fits noise
    possible_gain: Float[Array, " k"]  # of a tree that fits every row
    tame_share: Float[Array, " k"]  # of g², which falls if a few wild rows have most of it
    left: Float[Array, " k"]  # `null_gain` as a share of its peak: at most this much is noise

    @property
    def n_rows(self) -> Float[AnyArray, ""]:
        return self.weights.count * self.survey.informative.mean()


def measure_rows(
    derivatives: Derivatives, weights: Weights, survey: Survey, peak_null_gain: Float[Array, " k"]
) -> RowScale:
    def over(rows: Objective, g: Array, h: Array, own: Array) -> RowScale:
        def mean(values: Array) -> Array:
            return values.sum(axis=1, dtype=g.dtype) / (rows.weight > 0).sum(dtype=g.dtype)

        relative = rows.weight / weights.typical
        g, h = ratio(jnp.abs(g), relative), ratio(jnp.abs(h), relative)
        size, average = mean(g), mean(h)
        unit = ratio(1.0, average)[:, None]  # g * g could overflow
        tame = jnp.minimum(g, (FAR * size / survey.informative)[:, None])
        null_gain, possible = mean(tame * unit * tame), mean(g * unit * g * relative)
        # A stand-in can span many orders. By its mean, the furthest rows would never be let move.
        counted = h * unit > 1e-12
        harmonic = ratio(mean(counted), mean(ratio(1.0, h * unit * counted)))
        hessian = average * jnp.where(derivatives.stand_in, harmonic, 1) / survey.informative
        left = ratio(null_gain, jnp.maximum(null_gain, peak_null_gain))
        tame_share = ratio(null_gain, mean(g * unit * g))
        own = jnp.where(derivatives.distant[:, None], g, ratio(jnp.abs(own), relative))
        logs = jnp.log(jnp.where(own > 0, ratio(own, size[:, None]), 1))  # with no units to round
        typical = size * jnp.exp(ratio(mean(logs), mean(own > 0))), hessian, null_gain
        return RowScale(weights, survey, *typical, possible * weights.count, tame_share, left)

    objective, arrays = derivatives.objective, (derivatives.split_g, derivatives.h, derivatives.g)
    estimate = over(*objective.sampled(*arrays))
    if objective.sample is None:
        return estimate
    usable = (estimate.null_gain > 0).all()
    return lax.cond(usable, lambda: estimate, lambda: over(objective, *arrays))


def _auto(given: Any, strength: Any, params: Params, scale: RowScale) -> Any:
    """`path_smooth` or `random_strength`, or None if it is off.

    Whoever chooses the step or exact splits gets the textbook tree that they asked for.
    """
    unaided = params.step == "auto" and params.tree_method != "exact"
    # Both would spread a wild target over its neighbours, where a sharp tree sets it apart.
    strength *= scale.tame_share.mean() / (1 + scale.n_rows / FADING_ROWS)
    return strength if given is None and unaided else given


def path_smooth(params: Params, scale: RowScale) -> Any:
    return _auto(params.path_smooth, jnp.minimum(AUTO_PATH_SMOOTH, scale.n_rows), params, scale)


def leaf_penalty(
    params: Params, derivatives: Derivatives, scale: RowScale
) -> tuple[Float[Array, " w"], Float[Array, " w"]]:
    """The leaves' L2 penalty, and the most that its slope may be.

    A line search under a stand-in overfits a small leaf, so the penalty is heavier. But such a loss
    is no steeper from afar, so without a limit the penalty would hold back a distant group.
    """
    automatic, lopsided = derivatives.stand_in & (params.reg_lambda is None), scale.survey.lopsided
    factor = jnp.where(automatic & (params.step == "auto"), STAND_IN_L2 * lopsided, 1)
    limit = AUTO_L2_SLOPE * lopsided**2 * scale.gradient
    return factor * _l2(params, scale), jnp.where(automatic, limit, jnp.inf)


def _l2(params: Params, scale: RowScale) -> Float[Array, " w"]:
    if params.reg_lambda is not None:
        return jnp.zeros_like(scale.hessian) + params.reg_lambda
    # What is nearly fitted was not noise, and a tiny table must not be outweighed by its prior.
    fading = jnp.clip(scale.left / NEGLIGIBLE, NEGLIGIBLE, 1) * jnp.minimum(1, scale.n_rows / FAR)
    return AUTO_LAMBDA * scale.hessian * (fading if params.step == "auto" else 1)


def choose_split_params(
    params: Params,
    derivatives: Derivatives,
    scale: RowScale,
    unfitted: Float[AnyArray, ""],
    monotone: Int[AnyArray, "features k"],
    key: Array,
) -> SplitParams:
    """`unfitted` is the share of g² that the last round's splits left unexplained."""
    hessian, null_gain = scale.hessian, scale.null_gain.mean()
    real, automatic = hessian.dtype, params.min_child_weight is None
    strength = _auto(params.random_strength, AUTO_RANDOM_STRENGTH, params, scale)
    jitter = jnp.zeros(0, real)
    if strength is not None:
        seed = jax.random.key_data(key)[0]
        uniform = (noise(None, seed, jnp.zeros((1, JITTER_SIZE), real))[0] + 1) / 2
        # Where trees fit most of the gradient it is not noise, and a sharp step should stay sharp.
        noisy = jnp.minimum(1, (3 * unfitted) ** 3)
        jitter = strength * noisy * null_gain * jnp.log(uniform)
    # A stand-in gives distant rows so little curvature that the usual penalty would hide them.
    lighter = derivatives.stand_in & (params.reg_lambda is None) & (params.step == "auto")
    min_cover = AUTO_CHILD_WEIGHT * ~derivatives.stand_in.any()
    min_rows = 0 if params.min_child_samples is None else params.min_child_samples
    return SplitParams(
        l1=params.reg_alpha,
        l2=_l2(params, scale) / jnp.where(lighter, STAND_IN_L2, 1),
        mean_hessian=hessian,
        cover_weight=ratio(1 / len(hessian), hessian) if automatic else jnp.ones_like(hessian),
        min_cover=jnp.asarray(min_cover if automatic else params.min_child_weight, real),
        min_rows=jnp.asarray(min_rows, real),
        category_cost=CATEGORY_COST * null_gain,
        jitter=jitter,
        monotone=of_outputs(jnp.asarray(monotone), derivatives.output, len(hessian), axis=1),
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
    error: Float[Array, "nodes k"],
) -> Float[Array, "nodes k"]:
    """Hierarchical shrinkage: a split of `n` rows keeps `n / (n + prior_rows)` of its effect.

    It may shorten a leaf's step, but lengthen or reverse it by no more than its standard `error`.
    So no leaf is dragged off by a wild neighbour.
    """
    parent, rows, mean = jumps[0], sum_below(jumps, leaf_rows), node_means(jumps, value, cover)
    lost = ratio(prior_rows, rows[parent] + prior_rows) * (mean - mean[parent])
    smoothed = value - sum_above(jumps, jnp.where(parent[:, None] < len(parent), lost, 0))
    return clip(smoothed, jnp.minimum(value, 0) - error, jnp.maximum(value, 0) + error)
