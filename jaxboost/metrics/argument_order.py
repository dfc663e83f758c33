"""Noticing a loss or a metric that takes its arguments in scikit-learn's order."""

import inspect
from collections.abc import Callable
from typing import Any

# Names are compared in lower case, without underscores or a plural's s.
_TARGETS = {
    "y",
    "ytrue",
    "yob",
    "ytarget",
    "label",
    "target",
    "true",
    "truth",
    "actual",
    "observed",
}
_PREDICTIONS = {
    *("pred", "prediction", "predicted", "ypred", "yhat", "yscore", "yprob", "yproba"),
    *("logit", "raw", "rawscore", "score", "margin", "output", "p", "f", "mu"),
}


def refuse_targets_first(fn: Callable[..., Any], role: str) -> None:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # some built-in callables have none
        return
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(names) > 1 and _plain(names[0]) in _TARGETS and _plain(names[1]) in _PREDICTIONS:
        raise TypeError(
            f"The {role} takes ({names[0]}, {names[1]}), but it is called with the prediction "
            f"first. Swap the two, to ({names[1]}, {names[0]}), or wrap it: "
            "lambda pred, y: fn(y, pred)."
        )


def _plain(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("s")
