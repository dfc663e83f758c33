"""Built-in losses: plain JAX functions in a `Loss`. One with settings is a factory."""

from jaxboost.losses.classification import (
    exponential,
    focal,
    logistic,
    multilabel,
    ordinal,
    softmax,
)
from jaxboost.losses.density import Likelihood, likelihood
from jaxboost.losses.distributions import multivariate_normal, negative_binomial, normal, student_t
from jaxboost.losses.loss import Loss
from jaxboost.losses.names import as_loss
from jaxboost.losses.positive import gamma, poisson, tweedie
from jaxboost.losses.ranking import lambdarank, listwise, pairwise
from jaxboost.losses.regression import (
    absolute,
    expectile,
    huber,
    log_cosh,
    multi_quantile,
    pseudo_huber,
    quantile,
    squared,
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
