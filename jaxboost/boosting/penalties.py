"""What the parameters that default to "auto" come to in one round. None of them has units."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxboost.config import Params
from jaxboost.kernels.gain import JITTER_SIZE, ratio
from jaxboost.kernels.interface import Rules
from jaxboost.steps.noise import noise

# In average rows' curvature.
AUTO_LAMBDA = 2.0
AUTO_CHILD_WEIGHT = 0.01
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


def average_row(
    g: Float[Array, "k n"], h: Float[Array, "k n"], n: Any
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """Its curvature, and its g² over that: the gain of a split that fits only noise."""
    curvature = jnp.abs(h).sum(axis=1) / n
    return curvature, (g * ratio(1.0, curvature)[:, None] * g).sum(axis=1) / n


def make_rules(
    params: Params,
    n_rows: Any,
    average: Float[Array, " k"],
    chance: Float[Array, " k"],
    kinked: Bool[Array, " k"],
    monotone: Int[Array, "features k"],
    seed: Any,
) -> Rules:
    real, automatic = average.dtype, params.min_child_weight is None
    strength, jitter = params.random_strength, jnp.zeros(0, real)
    if strength is None and _is_unaided(params):
        strength = AUTO_RANDOM_STRENGTH / (1 + n_rows / FADING_ROWS)
    if strength is not None:
        uniform = (noise(None, seed, jnp.zeros((1, JITTER_SIZE), real))[0] + 1) / 2
        jitter = strength * chance.mean() * jnp.log(uniform)
    # A kinked loss's curvature is a stand-in that can span many orders. Measured against its
    # average, the rows with furthest to go would never be let move.
    auto_l2, auto_cover = AUTO_LAMBDA * average * ~kinked, AUTO_CHILD_WEIGHT * ~kinked.any()
    return Rules(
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
