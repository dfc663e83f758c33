"""scikit-learn estimators over `fit`. They translate names, and hold no boosting logic."""

from jaxboost.estimators.classifier import Classifier
from jaxboost.estimators.ranker import Ranker
from jaxboost.estimators.regressor import Regressor

__all__ = ["Classifier", "Ranker", "Regressor"]
