"""Finding losses and targets that would give a wrong or broken model, and saying why."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array, Bool, Float

from jaxboost.data.dataset import Data
from jaxboost.pytrees import is_traced
from jaxboost.step.curvature import diagonal
from jaxboost.step.objective import Objective
from jaxboost.step.tracing import uses_primitive

_ENDLESS = 1e15


@jax.jit
def inspect(objective: Objective, scores: Float[Array, "k n"]) -> tuple[Array, Array, Array]:
    """For each row: its loss, whether its gradient is finite, and whether that is not zero."""
    terms, g = objective.evaluate(scores)
    absent = objective.weight == 0
    terms = jnp.where(absent, 0, terms)
    return terms, jnp.isfinite(g).all(axis=0) | absent, (g != 0).any(axis=0) & ~absent


def _describe_row(data: Data, row: int) -> str:
    parts = {"y": data.y, **data.extras}
    values = [
        f"{name} = {a[row]}" for name, a in parts.items() if a is not None and not is_traced(a)
    ]
    return f"row {row} ({', '.join(values)})" if values else f"row {row}"


def _refuse_unusable_inputs(data: Data, bad: Bool[np.ndarray, " n"]) -> None:
    for name, values in {
        "y": data.y,
        **{f"extras[{k!r}]": v for k, v in data.extras.items()},
    }.items():
        if values is not None and not is_traced(values):
            unusable = bad & ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
            if unusable.any():
                row = unusable.argmax()
                raise ValueError(
                    f"{name} is {values[row]} in row {row}, and the loss does not cope with it. Drop "
                    "the row, give it weight 0, or replace the value inside the loss before using it."
                )


def check_start(
    objective: Objective, scores: Float[Array, "k n"], data: Data, training: bool = True
) -> None:
    results = inspect(objective, scores)
    if is_traced(results):
        return
    terms, smooth, pulling = (np.asarray(a)[: len(data)] for a in results)
    finite = np.isfinite(terms)
    # A comparison with NaN is false, so a loss that branches can hide one and still pull the score.
    if training:
        _refuse_unusable_inputs(data, ~finite | ~smooth)
    else:
        _refuse_unusable_inputs(data, ~finite)
    if not finite.all() and (training or not objective.coupled):
        row = int(finite.argmin())
        where = "" if objective.coupled else f" in {_describe_row(data, row)}"
        raise ValueError(
            f"The loss is {terms[row]}{where} at the starting score {np.asarray(scores)[:, row]}: it "
            "overflowed, divided by zero or left its domain. Fix the target, use a stable formula "
            "(such as jnp.logaddexp), or give base_score=."
        )
    if training and not smooth.all():
        raise ValueError(
            f"The loss is finite but its gradient is NaN or infinite in {_describe_row(data, int(smooth.argmin()))}. "
            "jnp.where differentiates both branches, so make the unused one safe as well: "
            "jnp.where(ok, jnp.log(jnp.where(ok, x, 1)), 0). sqrt and norm fail likewise at 0."
        )
    _check_indices(objective, scores, data, pulling)


def _check_indices(objective: Objective, scores: Array, data: Data, pulling: np.ndarray) -> None:
    """JAX clamps or wraps an index that is out of range, which would train on the wrong label."""
    batch = objective.batches[0]
    if objective.coupled or data.y is None or len(scores) == 1:
        return
    if not uses_primitive(batch.fn.program.jaxpr, {"gather", "dynamic_slice"}):
        return
    y = np.asarray(data.y)
    labels, first = np.unique(y, axis=0, return_index=True)
    if len(labels) > 10 * len(scores) + 1000 or not (labels == np.round(labels)).all():
        return
    inputs = jax.tree.map(lambda a: np.asarray(a)[first], batch.inputs)
    errors = _index_errors(batch.fn, np.asarray(scores)[:, first], inputs, objective.params)
    outside = np.zeros(len(first), bool)
    for failed in jax.tree.leaves(errors._pred):
        outside |= np.asarray(failed)
    if batch.inputs["y"].dtype.kind == "i":
        outside |= (labels < 0).reshape(len(first), -1).any(axis=1)
    ignored = (
        ~pulling[first]
        & (np.asarray(objective.weight)[first] > 0)
        & (labels < 0).reshape(len(first), -1).any(axis=1)
    )
    outside &= ~ignored
    if outside.any():
        row = first[outside].min()
        raise ValueError(
            f"y is {y[row]} in row {row}, and the loss uses it as an index out of range. With "
            f"{len(scores)} outputs, labels must run from 0 to {len(scores) - 1}."
        )


@jax.jit
def _index_errors(fn: Any, scores: Array, inputs: Any, params: Any) -> Any:
    checked = checkify.checkify(fn, errors=checkify.index_checks)
    return jax.vmap(checked, (1, 0, None))(scores, inputs, params)[0]


def check_bounded(objective: Objective, margin: Array, intercept: Float[Array, " k"]) -> None:
    if is_traced((objective, margin, intercept)):
        return
    far = np.abs(intercept).max() > _ENDLESS**1.5
    lowest = np.asarray(inspect(objective, margin + intercept[:, None])[0], np.float64).sum()
    scale = (
        np.nansum(np.abs(np.asarray(inspect(objective, margin)[0], np.float64)))
        if lowest < 0
        else 0
    )
    if lowest < 0 and (far or lowest < -_ENDLESS * max(scale, float(objective.weight.sum()))):
        raise ValueError(
            f"The loss is unbounded below: it was still falling at the constant score {intercept}. "
            "Training minimises it, so check its sign, or add a term that grows with pred."
        )


def check_newton(objective: Objective, scores: Array) -> None:
    if not objective.has_hessian:
        raise ValueError(
            "JAX has no Hessian for this loss, which step='newton' needs. Use step='auto'."
        )
    curved, pulling = _has_curvature(objective, scores), inspect(objective, scores)[2]
    if not is_traced(curved) and not curved and np.any(pulling):
        raise ValueError(
            "The loss has no positive curvature in any row, so step='newton' cannot move. Use step='auto'."
        )


@jax.jit
def _has_curvature(objective: Objective, scores: Array) -> Array:
    return (diagonal(objective, scores, False, np.uint32(0)) > 0).any()


def check_progress(objective: Objective, scores: Array, data: Data, n_rounds: int) -> None:
    """Refuse to return a model that has left the loss's domain."""
    terms, smooth, pulling = (np.asarray(a)[: len(data)] for a in inspect(objective, scores))
    if np.isfinite(terms).all():
        return
    broken = np.isinf(terms) | (np.isnan(terms) & smooth & pulling) | objective.coupled
    broken |= ~np.isfinite(np.asarray(scores)[:, : len(data)]).all(axis=0)
    row = int(broken.argmax() if broken.any() else np.isnan(terms).argmax())
    where = (
        ""
        if objective.coupled
        else f" in {_describe_row(data, row)}, at the score {np.asarray(scores)[:, row]}"
    )
    message = (
        f"After {n_rounds} rounds the loss is {terms[row]}{where}: it overflowed or left its domain. "
        "Use a stable formula, map pred into the domain (as with jnp.exp), or lower learning_rate."
    )
    if broken.any():
        raise FloatingPointError(message)
    warnings.warn(f"{message} Such rows no longer count in training.", RuntimeWarning, stacklevel=2)
