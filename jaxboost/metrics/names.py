"""Built-in metrics by name."""

import difflib
from collections.abc import Callable
from functools import cache
from typing import Any

from jaxboost.metrics import ordering, pointwise, ranking
from jaxboost.metrics.metric import Metric

_MINIMIZED: dict[str, Callable[..., Any]] = {
    "rmse": pointwise.rmse,
    "mae": pointwise.mae,
    "logloss": pointwise.logloss,
    "error": pointwise.error,
    "mlogloss": pointwise.mlogloss,
    "merror": pointwise.merror,
}
_MAXIMIZED: dict[str, Callable[..., Any]] = {
    "auc": ordering.auc,
    "aucpr": ordering.aucpr,
    "concordance": ordering.concordance,
    "ndcg": ranking.ndcg,
    "map": ranking.mean_average_precision,
}


def as_metric(metric: Metric | Callable[..., Any] | str) -> Metric:
    """Make a `Metric` of a function to minimise, or of a name such as "auc" or "ndcg@10"."""
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str):
        return _named(metric)
    if not callable(metric):
        raise TypeError(f"A metric must be a name, a function or a jb.Metric, not {metric!r}.")
    return Metric(metric)


@cache
def _named(name: str) -> Metric:
    known = _MINIMIZED | _MAXIMIZED
    base, at, cutoff = name.partition("@")
    if base not in known:
        nearest = difflib.get_close_matches(base.lower(), known, n=1)
        hint = f" Did you mean {nearest[0] + at + cutoff!r}?" if nearest else ""
        raise ValueError(f"Unknown metric {name!r}.{hint} The built-ins: {', '.join(known)}.")
    fn = known[base]
    if at:
        if base not in ("ndcg", "map") or not cutoff.isdecimal() or int(cutoff) < 1:
            raise ValueError(
                f"Bad metric {name!r}. Only ndcg and map take a cutoff, which is a positive "
                "integer, as in 'ndcg@10'."
            )
        fn = _with_cutoff(fn, int(cutoff))
    check = ordering.check_labels if base in ("auc", "aucpr") else None
    return Metric(fn, base in _MAXIMIZED, name=name, ignores_zero_weight=True, check=check)


def _with_cutoff(fn: Callable[..., Any], k: int) -> Callable[..., Any]:
    # Not a partial, whose signature would offer k to be filled by an extra of that name.
    return lambda prediction, y, weight, group=None: fn(prediction, y, weight, group, k=k)
