"""The scores that training starts from."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.dataset import Data
from jaxboost.data.padding import pad_rows
from jaxboost.losses import Likelihood, Loss
from jaxboost.model.model import Model
from jaxboost.model.spec import margin_rows
from jaxboost.native import in_threads, thread_count
from jaxboost.pytrees import as_real, is_traced, real_dtype
from jaxboost.steps import diagnostics
from jaxboost.steps.centring import Shift
from jaxboost.steps.inspection import inspect
from jaxboost.steps.intercept import find_intercept
from jaxboost.steps.objective import Objective

_JITTER = 1e-2
_LABELS = 256
_ALL_LABELS = np.arange(_LABELS)
_RUN = 1 << 17  # rows


def margins(data: Data, shift: Shift, init_model: Model | None, size: int) -> Float[Array, "k n"]:
    """The given part of the raw scores: the margin, and an earlier model. `data` is unshifted."""
    k = len(shift.scores)
    if init_model is not None:
        scores = data.map_rows(init_model.predict_raw)
        scores = (scores if is_traced(scores) else np.asarray(scores)).reshape(len(data), k)
        scores = scores - shift.scores
    elif data.base_margin is not None:
        scores = margin_rows(data.base_margin, k).T - shift.margin
    else:
        return as_real(np.zeros((k, size), real_dtype()))
    return pad_rows(as_real(scores), size).T


def choose_jitter(objective: Objective, margin: Float[Array, "k n"]) -> Float[Array, ""]:
    """Correlations and the like are 0/0 at a constant score, so their first round starts off it."""
    if not objective.coupled:
        return as_real(0)
    terms, g = inspect(objective, margin)
    return as_real(_JITTER * ~(jnp.isfinite(terms).all() & jnp.isfinite(g).all()))


def choose_intercept(
    loss: Loss,
    base_score: Any,
    objective: Objective,
    margin: Array,
    data: Data,
    shift: Shift,
    seed: Any,
) -> Float[Array, " k"]:
    """`data` is unshifted. A margin overrides the loss's `init`, which knows nothing of it."""
    k, name = len(margin), "base_score"
    if base_score is None and loss.init is not None and data.base_margin is None:
        base_score, name = _call_init(loss.init, data.y), "The loss's init"
    if base_score is not None:
        return as_real(_read_score(name, base_score, k) - shift.offset)
    guesses = _guesses(shift.apply(data).y)
    if data.base_margin is None and not shift.y.any():
        objective, margin = _by_label(objective, data, k) or (objective, margin)
    intercept = find_intercept(objective, margin, guesses, seed, isinstance(loss, Likelihood))
    singular = choose_jitter(objective, margin) > 0
    intercept = jnp.where(singular, 0, intercept) if objective.coupled else intercept
    diagnostics.check_bounded(objective, margin, intercept)
    return intercept


def _by_label(objective: Objective, data: Data, k: int) -> tuple[Objective, Array] | None:
    """The same loss of a constant score, and a zero margin, on one weighted row for each label."""
    batch = objective.batches[0]
    y: Any = data.y
    if objective.coupled or list(batch.inputs) != ["y"] or np.ndim(y) != 1:
        return None
    if (
        is_traced((objective, y))
        or len(y) <= _LABELS
        or not np.isin(y[:_LABELS], _ALL_LABELS).all()
    ):
        return None
    counts = in_threads(partial(_weigh_labels, y, data.weight), len(y), _RUN, thread_count(None))
    if any(count is None for count in counts):
        return None
    weight = np.sum(counts, axis=0)
    labels = np.where(weight > 0, _ALL_LABELS, np.argmax(weight)).astype(batch.inputs["y"].dtype)
    batches = (batch._replace(inputs={"y": labels}),)
    few = replace(objective, batches=batches, weight=as_real(weight), sample=None, identity=None)
    return jax.device_put((few, as_real(np.zeros((k, _LABELS)))))


def _weigh_labels(y: np.ndarray, weight: Any, begin: int, end: int) -> np.ndarray | None:
    """Each label's weight in a run of rows, or None if a target there is no label."""
    with np.errstate(invalid="ignore"):
        codes = y[begin:end].astype(np.uint8)
    if (codes != y[begin:end]).any():
        return None
    return np.bincount(codes, None if weight is None else weight[begin:end], _LABELS)


def _call_init(init: Any, y: Any) -> Any:
    try:
        return init(y) if callable(init) else init
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The loss's init calls NumPy or float() on y, which is traced. Use jax.numpy: "
            "jnp.median for np.median, and so on."
        ) from error


def _read_score(name: str, score: Any, k: int) -> Any:
    traced = is_traced(score)
    values = jnp.asarray(score) if traced else np.asarray(score)
    usable = traced or (values.dtype.kind in "iuf" and np.isfinite(values).all())
    if not usable or values.shape not in ((), (k,)):
        each = f", or one for each of the {k} outputs" if k > 1 else ""
        raise ValueError(f"{name} must be a finite raw score{each}, not {score!r}.")
    return values


def _guesses(y: Any) -> Float[Array, " guesses"]:
    """Zero; a typical target, for losses that flatten far from it; points in common domains."""
    if y is None:
        return as_real([0, 0, 1, 0.5])
    xp, sample = (
        jnp if isinstance(y, jax.Array) else np,
        as_real(y[:: max(1, len(y) // 4096)]).ravel(),
    )
    return as_real([0, xp.sort(xp.nan_to_num(sample))[len(sample) // 2], 1, 0.5])
