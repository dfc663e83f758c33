"""Built-in losses: plain JAX functions in a `Loss`. One with settings is a factory."""

import difflib
from collections.abc import Callable
from typing import Any

from jaxboost.losses import classification, likelihoods, ranking, regression, survival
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
    "squared": regression.squared,
    "absolute": regression.absolute,
    "huber": regression.huber,
    "pseudo_huber": regression.pseudo_huber,
    "log_cosh": regression.log_cosh,
    "quantile": regression.quantile,
    "multi_quantile": regression.multi_quantile,
    "expectile": regression.expectile,
    "logistic": classification.logistic,
    "exponential": classification.exponential,
    "focal": classification.focal,
    "softmax": classification.softmax,
    "multilabel": classification.multilabel,
    "ordinal": classification.ordinal,
    "poisson": regression.poisson,
    "gamma": regression.gamma,
    "tweedie": regression.tweedie,
    "negative_binomial": likelihoods.negative_binomial,
    "normal": likelihoods.normal,
    "student_t": likelihoods.student_t,
    "multivariate_normal": likelihoods.multivariate_normal,
    "cox": survival.cox,
    "aft": survival.aft,
    "pairwise": ranking.pairwise,
    "lambdarank": ranking.lambdarank,
    "listwise": ranking.listwise,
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
