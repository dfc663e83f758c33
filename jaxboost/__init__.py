"""Gradient-boosted trees for any loss written in JAX."""

from jaxboost import losses, metrics
from jaxboost.boosting.adaboost import AdaBoost, adaboost
from jaxboost.boosting.cross_validation import CrossValidation, cv
from jaxboost.boosting.fit import fit
from jaxboost.boosting.progress import Progress
from jaxboost.data.dataset import Data
from jaxboost.losses import Loss, likelihood
from jaxboost.metrics import Metric
from jaxboost.model.model import Model, load

__all__ = [
    "AdaBoost",
    "CrossValidation",
    "Data",
    "Loss",
    "Metric",
    "Model",
    "Progress",
    "adaboost",
    "cv",
    "fit",
    "likelihood",
    "load",
    "losses",
    "metrics",
]
