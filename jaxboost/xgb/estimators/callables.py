"""The functions that an estimator takes as its objective or metrics, as `train` takes them."""

import inspect
from typing import Any

import jax
import numpy as np

from jaxboost.losses import Loss
from jaxboost.metrics import Metric
from jaxboost.xgb.dmatrix import DMatrix


def gives_derivatives(objective: Any) -> bool:
    """A JAX loss can be traced on one row, and then gives one value."""
    if not callable(objective) or isinstance(objective, Loss):
        return False
    for pred, y in (0.0, 0.0), (np.zeros(2, np.float32), 0):
        try:
            return isinstance(jax.eval_shape(lambda *a: objective(*a), pred, y), tuple | list)
        except Exception:  # whatever NumPy code raises when it is given a tracer
            continue
    return True


def as_callback(objective: Any, weight: Any) -> Any:
    named = {} if weight is None else {"sample_weight": np.asarray(weight)}
    if named and "sample_weight" not in inspect.signature(objective).parameters:
        raise ValueError("sample_weight was given, so the objective must take it by that name.")
    return lambda raw, matrix: objective(matrix.label, raw, **named)


def split_metrics(given: Any) -> tuple[list[Any], Any]:
    """Those that the core computes, and a `custom_metric` for functions of `(y_true, y_pred)`."""
    metrics = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    functions = [metric for metric in metrics if not isinstance(metric, str | Metric)]

    def custom(prediction: np.ndarray, matrix: DMatrix) -> list[tuple[str, float]]:
        named = {} if matrix.weight is None else {"sample_weight": matrix.row_weight()}
        return [(Metric(fn).label, fn(matrix.label, prediction, **named)) for fn in functions]

    return [m for m in metrics if m not in functions], custom if functions else None
