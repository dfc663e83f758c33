"""XGBoost's estimator for numeric targets."""

from typing import Any, ClassVar

from sklearn.base import RegressorMixin

from jaxboost.xgb.estimators.base import XGBModel


class XGBRegressor(RegressorMixin, XGBModel):
    """Regression, with one column of targets or several. See `XGBModel`."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults
