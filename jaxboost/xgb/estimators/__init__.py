"""XGBoost's scikit-learn estimators, over `train`."""

from jaxboost.xgb.estimators.base import XGBModel
from jaxboost.xgb.estimators.classifier import XGBClassifier
from jaxboost.xgb.estimators.ranker import XGBRanker
from jaxboost.xgb.estimators.regressor import XGBRegressor

__all__ = ["XGBClassifier", "XGBModel", "XGBRanker", "XGBRegressor"]
