"""Built-in losses: plain JAX functions in a `Loss`. One with settings is a factory."""

from jaxboost.losses.classification import (
    exponential,
    focal,
    logistic,
    multilabel,
    ordinal,
    softmax,
)
from jaxboost.losses.loss import Loss
from jaxboost.losses.names import as_loss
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

__all__ = [
    "Loss",
    "absolute",
    "as_loss",
    "expectile",
    "exponential",
    "focal",
    "huber",
    "log_cosh",
    "logistic",
    "multi_quantile",
    "multilabel",
    "ordinal",
    "pseudo_huber",
    "quantile",
    "softmax",
    "squared",
]
