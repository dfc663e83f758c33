"""Built-in losses: plain JAX functions in a `Loss`. One with settings is a factory."""

import difflib
from collections.abc import Callable
from typing import Any

from jaxboost.losses.classification import (
    exponential,
    focal,
    logistic,
    multilabel,
    ordinal,
    softmax,
)
from jaxboost.losses.likelihoods import (
    Likelihood,
    likelihood,
    multivariate_normal,
    negative_binomial,
    normal,
    student_t,
)
from jaxboost.losses.loss import Loss
from jaxboost.losses.ranking import lambdarank, listwise, pairwise
from jaxboost.losses.regression import (
    absolute,
    expectile,
    gamma,
    huber,
    log_cosh,
    multi_quantile,
    poisson,
    pseudo_huber,
    quantile,
    squared,
    tweedie,
)
from jaxboost.losses.survival import aft, cox, survival_curves

__all__ = [
    "Likelihood",
    "Loss",
    "absolute",
    "aft",
    "as_loss",
    "cox",
    "expectile",
    "exponential",
    "focal",
    "gamma",
    "huber",
    "lambdarank",
    "likelihood",
    "listwise",
    "log_cosh",
    "logistic",
    "multi_quantile",
    "multilabel",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "ordinal",
    "pairwise",
    "poisson",
    "pseudo_huber",
    "quantile",
    "softmax",
    "squared",
    "student_t",
    "survival_curves",
    "tweedie",
]

BUILT_IN: dict[str, Loss | Callable[[], Loss]] = {
    name: globals()[name]
    for name in __all__
    if name not in ("Likelihood", "Loss", "as_loss", "likelihood", "survival_curves")
}


def as_loss(loss: Loss | Callable[..., Any] | str) -> Loss:
    """Make a `Loss` of a function or a built-in's name. A factory's name means its defaults."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str):
        if loss not in BUILT_IN:
            nearest = difflib.get_close_matches(loss.lower(), BUILT_IN, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"Unknown loss {loss!r}.{hint} The built-ins: {', '.join(BUILT_IN)}.")
        found = BUILT_IN[loss]
        return found if isinstance(found, Loss) else found()
    for name, factory in BUILT_IN.items():
        if loss is factory:
            raise TypeError(
                f"jb.losses.{name} makes a loss from its settings. Call it: jb.losses.{name}(...)."
            )
    return Loss(loss)
