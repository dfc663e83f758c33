"""The scores of evaluation sets, under the names that XGBoost reports."""

from collections.abc import Callable
from typing import Any

import jax

from jaxboost.boosting.evaluation import Scorer, make_scorer
from jaxboost.data.padding import pad_rows
from jaxboost.metrics import Metric
from jaxboost.model.model import Model
from jaxboost.pytrees import as_real
from jaxboost.xgb.metrics import read_metrics
from jaxboost.xgb.objectives import Objective
from jaxboost.xgb.rows import Rows

Scores = dict[str, dict[str, float]]

_MAXIMIZED = ("auc", "pre", "map", "ndcg")
_values = jax.jit(Scorer.values)


def name_columns(
    params: dict[str, Any], objective: Objective, metrics: list[Metric]
) -> dict[str, int]:
    """Where each reported name is in `Scorer.values`. A JAX loss stands in for absent metrics."""
    if not metrics and objective.name is None and not params.get("disable_default_eval_metric"):
        return {"loss": 0}
    return {metric.label: i for i, metric in enumerate(metrics, 1)}


def score(
    model: Model, params: dict[str, Any], objective: Objective, get_rows: Callable[[], Rows]
) -> dict[str, float]:
    """The built-in metrics of rows whose margin is their raw score. With none, no row is read."""
    metrics = read_metrics(params, objective)
    if not (columns := name_columns(params, objective, metrics)):
        return {}
    rows = get_rows()
    raw = pad_rows(as_real(rows.base_margin).reshape(len(rows), -1), rows.padded_rows)
    scorer = make_scorer(objective.loss, metrics, rows, model.spec.n_outputs, None)
    values = _values(scorer, raw.T).tolist()
    return {name: values[i] for name, i in columns.items()}


def read_custom(result: Any) -> dict[str, float]:
    pairs = result if isinstance(result, list) else [result]
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"custom_metric must return (name, value), not {result!r}.")
    return {name: float(value) for name, value in pairs}


def is_maximized(name: str, params: dict[str, Any]) -> bool:
    own = {m.label: m.maximize for m in params.get("eval_metric", ()) if isinstance(m, Metric)}
    return own.get(name, name != "mape" and name.startswith(_MAXIMIZED))
