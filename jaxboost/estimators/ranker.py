"""The estimator that orders the rows of each group."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxboost.data.dataset import Data
from jaxboost.data.padding import pad_rows
from jaxboost.estimators.base import Estimator
from jaxboost.losses import Loss, as_loss
from jaxboost.metrics.ranking import ndcg
from jaxboost.pytrees import as_real

_ndcg = jax.jit(ndcg, static_argnames="k")


class Ranker(Estimator):
    """Boosted trees whose scores order the rows of each group: `fit(X, y, group=ids)`.

    Args:
        objective: A built-in loss's name, a JAX function `loss(pred, y, mask)` of one group, or a
            `Loss`.
        **params: As for `Regressor`.
    """

    _defaults: ClassVar[dict[str, Any]] = Estimator._defaults | {"objective": "lambdarank"}
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"group": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"group": True}

    def _declared_loss(self) -> Loss:
        loss = as_loss(self.objective)
        return Loss(loss.fn, scope="group") if loss.fn is self.objective else loss

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        group: Any = None,
        base_margin: Any = None,
        extras: Any = None,
        **named_extras: Any,
    ) -> float:
        """The mean NDCG of the top 10 rows of each group."""
        scores = self.predict(X, base_margin=base_margin, extras=extras, **named_extras)
        if group is None:
            raise ValueError(
                "score needs group=, one id for each row. A search or a cross-validation passes "
                "it on after sklearn.set_config(enable_metadata_routing=True)."
            )
        rows = Data(X, y, weight=sample_weight, group=group)
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        columns = *map(as_real, (scores, rows.y, weight)), rows.group
        return float(_ndcg(*(pad_rows(a, rows.padded_rows, 0) for a in columns), k=10))
