"""Finding losses that would give a wrong or broken model, and saying why."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.kernels.cpu.programs import kept
from jaxboost.pytrees import is_traced, is_transforming
from jaxboost.steps import targets
from jaxboost.steps.curvature import derivatives
from jaxboost.steps.inspection import by_row, describe_row, inspect, moved_by
from jaxboost.steps.objective import Objective

_ENDLESS_SCORE = 1e22
_ENDLESS_FALL = 1e15


def check_start(
    objective: Objective, scores: Float[Array, "k n"], data: Data, training: bool = True
) -> None:
    """An evaluation set needs no gradient, and a correlation has no value before the first tree."""
    if is_transforming() and is_traced(inspect(objective, scores)):
        return

    def find_broken(objective: Objective) -> Bool[np.ndarray, " n"]:
        terms, g = by_row(objective, scores, data)
        return ~np.isfinite(terms) | (training & ~np.isfinite(g).all(axis=0))

    terms, g = by_row(objective, scores, data)
    finite, smooth = np.isfinite(terms), np.isfinite(g).all(axis=0)
    if not (finite & smooth).all():
        targets.blame_non_finite(objective, data, find_broken)
    if not finite.all() and (training or not objective.coupled):
        row = int(np.argmin(finite))
        where = "" if objective.coupled else f" in {describe_row(data, row)}"
        raise ValueError(
            f"The loss is {terms[row]}{where} at the starting score {np.asarray(scores)[:, row]}: "
            "it overflowed, divided by zero or left its domain. Fix or rescale the target, use a "
            "stable formula (such as jnp.logaddexp), or give base_score=."
        )
    if training and not smooth.all():
        raise ValueError(
            "The loss is finite but its gradient is NaN or infinite in "
            f"{describe_row(data, int(np.argmin(smooth)))}. jnp.where differentiates both "
            "branches, so make the unused one safe as well: "
            "jnp.where(ok, jnp.log(jnp.where(ok, x, 1)), 0). sqrt and norm fail likewise at 0."
        )
    if training:
        targets.refuse_extreme_size(data, terms, scores, objective.coupled)
    targets.refuse_hidden_nan(objective, scores, data, g)
    targets.refuse_bad_indices(objective, scores, data, (terms != 0) | (g != 0).any(axis=0))


def nan_if_broken(objective: Objective, scores: Array, intercept: Array) -> Float[Array, " k"]:
    """A transformation can raise no error over a value, so there a broken start predicts NaN."""
    if not is_traced((objective, scores)):
        return intercept
    terms, g = inspect(*jax.lax.stop_gradient((objective, scores)))
    return intercept + jnp.where(jnp.isfinite(terms).all() & jnp.isfinite(g).all(), 0, jnp.nan)


def check_bounded(objective: Objective, margin: Array, intercept: Float[Array, " k"]) -> None:
    if is_traced((objective, margin, intercept)) or not np.asarray(intercept).any():
        return
    lowest = np.asarray(inspect(objective, moved_by(margin, intercept))[0], np.float64).sum()
    if not lowest < 0:
        return
    at_zero = np.nansum(np.abs(np.asarray(inspect(objective, margin)[0], np.float64)))
    scale = max(at_zero, np.asarray(objective.weight).sum())
    if np.abs(intercept).max() > _ENDLESS_SCORE or lowest < -_ENDLESS_FALL * scale:
        raise ValueError(
            f"The loss is unbounded below: it was still falling at the constant score {intercept}. "
            "Training minimises it, so check its sign, or add a term that grows with pred."
        )


def check_newton(objective: Objective, scores: Array) -> None:
    if not objective.has_hessian:
        raise ValueError(
            "JAX has no Hessian for this loss, which step='newton' needs. Use step='auto'."
        )
    curved = _has_curvature(objective, scores)
    if not is_traced(curved) and not curved and np.asarray(inspect(objective, scores)[1]).any():
        raise ValueError(
            "The loss has no positive curvature in any row, so step='newton' cannot move. "
            "Use step='auto'."
        )


@kept()
def _has_curvature(objective: Objective, scores: Array) -> Array:
    return (derivatives(objective, scores)[1] > 0).any()
