"""The estimator for numeric targets."""

from typing import Any, ClassVar

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from jaxboost.estimators.base import Estimator


class Regressor(RegressorMixin, Estimator):
    """Boosted trees for targets of shape `(n,)` or `(n, m)`.

    Args:
        objective: A built-in loss's name, a JAX function `loss(pred, y)` of one row, or a `Loss`.
        missing: A number that marks missing cells of X, besides NaN.
        importance_type: The kind of `Model.importances` behind `feature_importances_`.
        **params: Those of `jb.fit`.
    """

    _defaults: ClassVar[dict[str, Any]] = Estimator._defaults | {"objective": "squared"}

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        extras: Any = None,
        **named_extras: Any,
    ) -> float:
        """R² of the predictions."""
        predictions = self.predict(X, base_margin=base_margin, extras=extras, **named_extras)
        return r2_score(y, predictions, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
