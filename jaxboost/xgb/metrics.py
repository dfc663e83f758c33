"""XGBoost's metrics, by its names and to its definitions."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost import losses
from jaxboost.boosting.evaluation import Scorer, make_scorer
from jaxboost.losses.numerics import stirling_error
from jaxboost.metrics import Metric, as_metric, ordering, pointwise
from jaxboost.metrics.ordering import mean_average_precision, ndcg, run_first, run_last, run_starts
from jaxboost.model.model import Model
from jaxboost.runtime.arrays import Column, Scalar, as_real, pad_rows
from jaxboost.runtime.forks import refuse_after_fork
from jaxboost.runtime.sorting import argsort
from jaxboost.xgb.dmatrix import Rows
from jaxboost.xgb.objectives import DEFAULT_TOP, XGBObjective, risk_sets

Values = Float[Array, "n *k"]

Scores = dict[str, dict[str, float]]

_MAXIMIZED = ("auc", "pre", "map", "ndcg")
_values = jax.jit(Scorer.values)


def read_metrics(params: dict[str, Any], objective: XGBObjective) -> list[Metric]:
    """Empty for a JAX objective that names none, whose own value is then reported."""
    names = params.get("eval_metric") or [objective.metric]
    if params.get("disable_default_eval_metric") and not params.get("eval_metric"):
        return []
    slope, exp_gain = params.get("huber_slope", 1), bool(params.get("ndcg_exp_gain", True))
    settings = slope, tuple(np.ravel(params.get("quantile_alpha", ())).tolist()), exp_gain
    return [_named(m, *settings) if isinstance(m, str) else as_metric(m) for m in names if m]


@cache
def _named(name: str, slope: float, levels: tuple[float, ...], exp_gain: bool) -> Metric:
    base, _, text = name.removesuffix("-").partition("@")
    whole_set = {
        "rmse": pointwise.rmse,
        "mae": pointwise.mae,
        "logloss": pointwise.logloss,
        "mlogloss": pointwise.mlogloss,
        "merror": pointwise.merror,
        "error": _error(0.5),
        "rmsle": lambda p, y, weight: pointwise.rmse(jnp.log1p(p), jnp.log1p(y), weight),
        "mape": _mean_of(lambda p, y: jnp.abs((y - p) / y)),
        "mphe": _mean_of(lambda p, y: jax.vmap(losses.pseudo_huber(slope))(p.ravel(), y.ravel())),
        "poisson-nloglik": _mean_of(_poisson_nloglik),
        "gamma-nloglik": _mean_of(lambda p, y: y / p + jnp.log(p)),
        "gamma-deviance": _mean_of(lambda p, y: _gamma_deviance(p + 1e-6, y + 1e-6)),
        "quantile": _pinball(levels),
        "cox-nloglik": _cox,
        "auc": _auc,
        "aucpr": _aucpr,
    }
    if name in whole_set:
        fn = whole_set[name]
    elif base in ("ndcg", "map") and (not text or (text.isdecimal() and int(text) > 0)):
        fn = _by_group(base, int(text or DEFAULT_TOP), exp_gain, name.endswith("-"))
    elif base in ("error", "tweedie-nloglik") and text.replace(".", "", 1).isdecimal():
        fn = (_error if base == "error" else _tweedie)(float(text))
    else:
        raise ValueError(
            f"jaxboost.xgb has no metric {name!r}. It has {', '.join(whole_set)}, error@t, "
            "tweedie-nloglik@p, ndcg@k and map@k, and takes a jb.Metric."
        )
    return Metric(fn, name=name, ignores_zero_weight=name != "cox-nloglik")


def _mean_of(term: Callable[[Values, Values], Values]) -> Callable[..., Scalar]:
    def fn(prediction: Values, y: Values, weight: Column) -> Scalar:
        terms = term(prediction, y).reshape(len(weight), -1).mean(axis=1)
        return jnp.sum(weight * terms, where=weight > 0) / weight.sum()

    return fn


def _error(threshold: float) -> Callable[..., Scalar]:
    return lambda prediction, y, weight: pointwise.error(1.0 * (prediction > threshold), y, weight)


def _poisson_nloglik(p: Values, y: Values) -> Values:
    """The deviance and Stirling's formula, as log y! and y log p cancel at large counts."""
    count = jnp.where(y > 0, y, 1)
    at_best = jnp.where(y > 0, jnp.log(2 * jnp.pi * count) / 2 + stirling_error(count), 0)
    return losses.poisson(jnp.log(p + 1e-16), y) + at_best


def _gamma_deviance(p: Values, y: Values) -> Values:
    return 2 * (jnp.log(p / y) + y / p - 1)


def _tweedie(power: float) -> Callable[..., Scalar]:
    a, b = 1 - power, 2 - power
    return _mean_of(lambda p, y: p**b / b - y * p**a / a)


def _pinball(levels: tuple[float, ...]) -> Callable[..., Scalar]:
    def term(prediction: Values, y: Column) -> Values:
        if not levels:
            raise ValueError("The metric 'quantile' needs quantile_alpha.")
        residual = y[:, None] - prediction.reshape(len(y), -1)
        return residual * (jnp.array(levels) - (residual < 0))

    return _mean_of(term)


def _cox(prediction: Column, y: Column) -> Scalar:
    score = jnp.log(prediction)
    order, log_risk = risk_sets(score, y)
    return jnp.mean(log_risk - score[order], where=y[order] > 0)


def _over_classes(binary: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """NaN without both labels. Classes count by their weight, and label columns evenly."""

    def fn(prediction: Values, y: Values, weight: Column, group: Any = None) -> Scalar:
        if group is not None:
            raise ValueError("jaxboost.xgb has no auc or aucpr within groups. Use ndcg or map.")
        by_class = prediction.ndim > y.ndim
        y = 1.0 * (y[:, None] == jnp.arange(prediction.shape[1])) if by_class else y
        scores, labels = (a.reshape(len(weight), -1).T for a in (prediction, y))
        values, positive = jax.vmap(binary, (0, 0, None))(scores, labels, weight), labels @ weight
        values = jnp.where((positive > 0) & ((1 - labels) @ weight > 0), values, jnp.nan)
        return 1 - jnp.average(1 - values, weights=positive if by_class else None)  # ones give 1

    return fn


def _interpolated_precision(score: Column, y: Column, weight: Column) -> Scalar:
    """The area under precision and recall, with false hits linear in hits across each tie."""
    order = argsort(-score)
    hit, seen = (jnp.pad(jnp.cumsum(w[order]), (1, 0)) for w in (weight * y, weight))
    tie_start = run_starts(score[order])
    before, after = run_first(tie_start), run_last(tie_start) + 1
    hits, rows = hit[after] - hit[before], seen[after] - seen[before]
    precision = hits / rows
    bend = (hit[before] - precision * seen[before]) * jnp.log1p(rows / seen[before])
    area = precision * (hits + jnp.where(seen[before] > 0, bend, 0))
    total = jnp.sum(area, where=tie_start & (hits > 0) & (rows > 0)) / hit[-1]
    worst_hit = jnp.min(score, where=weight * y > 0, initial=jnp.inf)
    is_perfect = jnp.all((score < worst_hit) | (weight * (1 - y) == 0))
    return jnp.where(is_perfect, 1, jnp.minimum(total, 1))  # as the sums round


_auc = _over_classes(ordering.auc)

_aucpr = _over_classes(_interpolated_precision)


def _by_group(base: str, k: int, exp_gain: bool, minus: bool) -> Callable[..., Scalar]:
    score = ndcg if base == "ndcg" else mean_average_precision

    def fn(prediction: Column, y: Column, weight: Column, group: Any = None) -> Scalar:
        place = argsort(argsort(-prediction))  # ties keep the order of the input
        y = y if exp_gain else jnp.log2(1 + y)
        value = score(-place.astype(weight.dtype), y, weight, group, k=k)
        if minus:  # a group with no relevant row scores 0, not 1
            ids = jnp.zeros(len(y), int) if group is None else group
            size, relevant = (jnp.bincount(ids, 1.0 * (w > 0), length=len(y)) for w in (weight, y))
            share = weight / jnp.maximum(size[ids], 1)
            value -= jnp.sum(share, where=relevant[ids] == 0) / share.sum()
        return value

    return fn


def name_columns(
    params: dict[str, Any], objective: XGBObjective, metrics: list[Metric]
) -> dict[str, int]:
    """Where each reported name is in `Scorer.values`. A JAX loss stands in for absent metrics."""
    if not metrics and objective.name is None and not params.get("disable_default_eval_metric"):
        return {"loss": 0}
    return {metric.label: i for i, metric in enumerate(metrics, 1)}


def score_rows(
    model: Model, params: dict[str, Any], objective: XGBObjective, get_rows: Callable[[], Rows]
) -> dict[str, float]:
    """The built-in metrics of rows whose margin is their raw score. With none, no row is read."""
    metrics = read_metrics(params, objective)
    if not (columns := name_columns(params, objective, metrics)):
        return {}
    refuse_after_fork()
    rows = get_rows()
    raw = pad_rows(as_real(rows.base_margin).reshape(len(rows), -1), rows.padded_rows)
    scorer = make_scorer(objective.loss, metrics, rows, model.spec.n_outputs, None)
    values = _values(scorer, raw.T, None).tolist()
    return {name: values[i] for name, i in columns.items()}


def read_custom(result: Any) -> dict[str, float]:
    pairs = result if isinstance(result, list) else [result]
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"custom_metric must return (name, value), not {result!r}.")
    return {name: float(value) for name, value in pairs}


def is_maximized(name: str, params: dict[str, Any]) -> bool:
    own = {m.label: m.maximize for m in params.get("eval_metric", ()) if isinstance(m, Metric)}
    return own.get(name, name != "mape" and name.startswith(_MAXIMIZED))
