"""Finding losses that would give a wrong or broken model, and saying why."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.devices import stays_in_jax
from jaxboost.kernels.cpu.programs import kept
from jaxboost.pytrees import is_traced
from jaxboost.steps import targets
from jaxboost.steps.curvature import derivatives
from jaxboost.steps.inspection import describe_row, inspect, moved_by
from jaxboost.steps.objective import Objective

_ENDLESS_SCORE = 1e22
_ENDLESS_FALL = 1e15


def _by_row(
    objective: Objective, scores: Array, data: Data, in_order: Callable[..., Any] = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    terms, g = inspect(objective, scores)
    terms, g = jax.device_get((terms if objective.coupled else in_order(terms), in_order(g)))
    return np.broadcast_to(terms[: len(data)], len(data)), g[:, : len(data)]


def check_start(
    objective: Objective, scores: Float[Array, "k n"], data: Data, training: bool = True
) -> None:
    """An evaluation set needs no gradient, and a correlation has no value before the first tree."""
    if is_traced(inspect(objective, scores)):
        return

    def find_broken(objective: Objective) -> Bool[np.ndarray, " n"]:
        terms, g = _by_row(objective, scores, data)
        return ~np.isfinite(terms) | (training & ~np.isfinite(g).all(axis=0))

    terms, g = _by_row(objective, scores, data)
    finite, smooth = np.isfinite(terms), np.isfinite(g).all(axis=0)
    if not (finite & smooth).all():
        targets.blame_non_finite(objective, data, find_broken)
    if not finite.all() and (training or not objective.coupled):
        row = int(np.argmin(finite))
        where = "" if objective.coupled else f" in {describe_row(data, row)}"
        raise ValueError(
            f"The loss is {terms[row]}{where} at the starting score {np.asarray(scores)[:, row]}: "
            "it overflowed, divided by zero or left its domain. Fix the target, use a stable "
            "formula (such as jnp.logaddexp), or give base_score=."
        )
    if training and not smooth.all():
        raise ValueError(
            "The loss is finite but its gradient is NaN or infinite in "
            f"{describe_row(data, int(np.argmin(smooth)))}. jnp.where differentiates both "
            "branches, so make the unused one safe as well: "
            "jnp.where(ok, jnp.log(jnp.where(ok, x, 1)), 0). sqrt and norm fail likewise at 0."
        )
    targets.refuse_hidden_nan(objective, scores, data, g)
    targets.refuse_bad_indices(objective, scores, data, (terms != 0) | (g != 0).any(axis=0))


def check_bounded(objective: Objective, margin: Array, intercept: Float[Array, " k"]) -> None:
    if is_traced((objective, margin, intercept)):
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


def check_progress(
    objective: Objective, scores: Array, data: Data, n_rounds: int, in_order: Callable[..., Any]
) -> None:
    """Refuse to return a model that has left the loss's domain. See `Setup.in_order`."""
    terms = inspect(objective, scores)[0]
    if (jax.numpy if stays_in_jax(terms) else np).isfinite(terms).all():
        return
    terms, g = _by_row(objective, scores, data, in_order)
    raw = np.asarray(in_order(scores))[:, : len(data)]
    pulling = np.isfinite(g).all(axis=0) & (g != 0).any(axis=0)
    broken = np.isinf(terms) | (np.isnan(terms) & pulling) | objective.coupled
    broken |= ~np.isfinite(raw).all(axis=0)
    row = int(np.argmax(broken if broken.any() else np.isnan(terms)))
    where = "" if objective.coupled else f" in {describe_row(data, row)}, at score {raw[:, row]}"
    message = (
        f"After {n_rounds} rounds the loss is {terms[row]}{where}: it overflowed or left its "
        "domain. Use a stable formula, map pred into the domain (as with jnp.exp), or lower "
        "learning_rate."
    )
    if broken.any():
        raise FloatingPointError(message)
    warnings.warn(f"{message} Such rows no longer count in training.", RuntimeWarning, stacklevel=2)
