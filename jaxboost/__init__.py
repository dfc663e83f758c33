"""Gradient-boosted trees for any loss written in JAX."""

from typing import TYPE_CHECKING, Any

from jaxboost import losses, metrics
from jaxboost.boosting.adaboost import AdaBoost, adaboost
from jaxboost.boosting.cross_validation import CrossValidation, cv
from jaxboost.boosting.fit import fit
from jaxboost.boosting.influence import influence
from jaxboost.boosting.progress import Progress
from jaxboost.boosting.refit import refit
from jaxboost.boosting.stepping import Training, init, step
from jaxboost.data.dataset import Data
from jaxboost.losses import Loss, likelihood
from jaxboost.metrics import Metric
from jaxboost.model.model import Model, load

if TYPE_CHECKING:
    from jaxboost.estimators import Classifier, Ranker, Regressor

__all__ = [
    "AdaBoost",
    "Classifier",
    "CrossValidation",
    "Data",
    "Loss",
    "Metric",
    "Model",
    "Progress",
    "Ranker",
    "Regressor",
    "Training",
    "adaboost",
    "cv",
    "fit",
    "influence",
    "init",
    "likelihood",
    "load",
    "losses",
    "metrics",
    "refit",
    "step",
]


def __getattr__(name: str) -> Any:
    """The estimators load on first use, as scikit-learn is slow to import."""
    if name not in ("Classifier", "Ranker", "Regressor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxboost import estimators

    return getattr(estimators, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
