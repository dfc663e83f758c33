"""XGBoost's folds for `cv`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.xgb.booster import Booster
from jaxboost.xgb.dmatrix import DMatrix


@dataclass
class Folds:
    """The model that a callback gets in `cv`. It sets every fold, and reads the first."""

    boosters: list[Booster]
    stopped_early: bool = False

    def set_param(self, params: Any, value: Any = None) -> None:
        for booster in self.boosters:
            booster.set_param(params, value)

    def set_attr(self, **values: Any) -> None:
        for booster in self.boosters:
            booster.set_attr(**values)

    def __getattr__(self, name: str) -> Any:
        if name not in ("attr", "best_iteration", "best_score", "num_boosted_rounds", "maximizes"):
            raise AttributeError(f"cv has a model for each fold: use model.boosters[i].{name}.")
        return getattr(self.boosters[0], name)

    def __getitem__(self, index: Any) -> Any:
        raise ValueError("cv returns no model, so save_best cannot apply. Drop it.")


def split_rows(
    matrix: DMatrix, nfold: int, stratified: bool, folds: Any, seed: int, shuffle: bool
) -> list[tuple[Any, Any]]:
    """Each fold's training rows and held-out rows."""
    if folds is None and stratified:
        from sklearn.model_selection import StratifiedKFold  # slow to import

        folds = StratifiedKFold(nfold, shuffle=True, random_state=seed)
    if folds is not None:
        pairs = list(folds.split(matrix.label, matrix.label) if hasattr(folds, "split") else folds)
        if not pairs:
            raise ValueError("folds is empty. A generator can be used only once, so pass a list.")
        return pairs
    sizes = np.ones(matrix.num_row(), int) if matrix.sizes is None else matrix.sizes
    if not 2 <= nfold <= len(sizes):
        raise ValueError(f"nfold must be from 2 to the {len(sizes):,} rows or groups, not {nfold}.")
    order = np.random.RandomState(seed).permutation(len(sizes)) if shuffle else range(len(sizes))
    starts, parts = np.cumsum(sizes) - sizes, []
    for units in np.array_split(order, nfold):
        own = sizes[units]
        parts.append(np.repeat(starts[units] - (np.cumsum(own) - own), own) + np.arange(own.sum()))
    return [(np.concatenate(parts[:i] + parts[i + 1 :]), parts[i]) for i in range(nfold)]
