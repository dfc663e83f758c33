"""Scores for evaluation sets."""

import difflib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from jaxboost.metrics import ordering, pointwise
from jaxboost.metrics.argument_order import refuse_targets_first
from jaxboost.pickles import PicklesByPublicName

__all__ = ["Metric", "as_metric"]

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
    "ndcg": ordering.ndcg,
    "map": ordering.mean_average_precision,
}


@dataclass(frozen=True)
class Metric(PicklesByPublicName):
    """A JAX function of a whole evaluation set, for `eval_metric=`.

    Attributes:
        fn: `fn(prediction, y)` returns one number. `prediction` has been through the link. It
            also gets the extras that it names, `weight` (ones if there are none) and `group`
            (int32 ids from 0 to below the number of rows, in any order) if it names them.
        maximize: Whether a larger value is better.
        name: The key in `Model.history`. Defaults to the function's name.
        ignores_zero_weight: A promise that rows of weight zero never change the value. The set may
            then be padded, so that one of a slightly different size does not recompile.
        check: `check(y, n_outputs)` raises an error for targets that the metric cannot score. It
            gets each set's as a NumPy array before training, unless they are traced.
    """

    fn: Callable[..., Any]
    maximize: bool = False
    _: KW_ONLY
    name: str | None = None
    ignores_zero_weight: bool = False
    check: Callable[[Any, int | None], None] | None = None

    def __post_init__(self) -> None:
        refuse_targets_first(self.fn, "metric")

    @property
    def label(self) -> str:
        return self.name or getattr(self.fn, "__name__", "metric")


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
