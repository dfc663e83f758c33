"""XGBoost's estimator that orders the rows of each group."""

from typing import Any, ClassVar

from jaxboost.data.tables import as_table
from jaxboost.xgb.dmatrix import DMatrix
from jaxboost.xgb.estimators.base import XGBModel


class XGBRanker(XGBModel):
    """Ranking within the groups of `group`, `qid`, or a column of `X` named "qid"."""

    _defaults: ClassVar[dict[str, Any]] = XGBModel._defaults | {"objective": "rank:ndcg"}

    def _matrix(self, X: Any, y: Any = None, **parts: Any) -> DMatrix:
        if (table := as_table(X)) is not None and "qid" in table.columns:
            X, parts["qid"] = table.drop("qid").to_native(), table["qid"].to_numpy()
        if y is not None and parts.get("group") is None and parts.get("qid") is None:
            raise ValueError(
                "Ranking needs group or qid, and eval_group or eval_qid for each set of eval_set."
            )
        return super()._matrix(X, y, **parts)

    def score(self, X: Any, y: Any) -> float:
        """The last metric, on a table that has a column named "qid"."""
        booster = self.get_booster()
        booster = booster[: getattr(booster, "best_iteration", booster.num_boosted_rounds()) + 1]
        return list(booster.scores({"": self._matrix(X, y)})[""].values())[-1]
