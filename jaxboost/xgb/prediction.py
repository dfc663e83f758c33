"""Predicting by XGBoost's rules: from any range of rounds, and with a margin as the intercept."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float

from jaxboost.model.model import Model
from jaxboost.model.predict import apply_link_on_host
from jaxboost.model.spec import margin_rows
from jaxboost.tree.forest import Forest, compact
from jaxboost.xgb.dmatrix import DMatrix, Rows
from jaxboost.xgb.objectives import XGBObjective

Raw = Float[np.ndarray, "n ..."]


class RawScores:
    """Remembers each matrix's scores, so that scoring after each round walks only the new trees."""

    def __init__(self) -> None:
        self._seen: Any = WeakKeyDictionary()  # the number of rounds, and the scores after them

    def of(self, model: Model, matrix: DMatrix, used: range | None = None) -> Raw:
        """The result may be the remembered array, so it must not be changed."""
        rows, total = matrix.rows(model.spec.schema), model.n_rounds
        if used not in (None, range(total)):
            raw = _walk(model, rows, used)
        else:
            done, raw = self._seen.get(matrix, (0, None))
            if raw is None:
                raw = _walk(model, rows, range(total))
            elif done < total:
                raw = raw + (_walk(model, rows, range(done, total)) - model.intercept)
            self._seen[matrix] = total, raw
        return raw if matrix.base_margin is None else raw + _lift(model, matrix).reshape(raw.shape)


def _walk(model: Model, rows: Rows, used: range) -> Raw:
    if not used:
        return np.full((len(rows), *np.shape(model.base_score)), model.base_score)
    if used.start == 0:
        return model.predict_raw(rows, n_rounds=used.stop)
    return take_rounds(model, used).predict_raw(rows)


def _lift(model: Model, matrix: DMatrix) -> Float[np.ndarray, "n k"]:
    """What turns the intercept into each row's margin."""
    intercept = np.asarray(model.intercept, np.float64)
    return np.asarray(margin_rows(matrix.base_margin, len(intercept))).T - intercept


def transform(model: Model, objective: XGBObjective, raw: Raw) -> np.ndarray:
    if objective.name == "multi:softmax":
        return raw.argmax(axis=1)
    return apply_link_on_host(model.spec.link, raw, {}, None, model.spec.n_jobs)


def leaves(model: Model, rows: Rows, used: range, strict_shape: bool) -> np.ndarray:
    found = take_rounds(model, used).apply(rows).astype(np.float32)
    groups = len(model.intercept) // model.forest.nodes.value.shape[1]
    return found.reshape(len(rows), len(used), groups, -1) if strict_shape else found


def contributions(model: Model, matrix: DMatrix, used: range, strict_shape: bool) -> np.ndarray:
    """SHAP values, with the bias last."""
    rows, k = matrix.rows(model.spec.schema), len(model.intercept)
    shares = take_rounds(model, used).shap_values(rows).reshape(len(rows), k, -1)
    if matrix.base_margin is not None:
        shares[..., -1] += _lift(model, matrix)
    return (shares if strict_shape or k > 1 else shares[:, 0]).astype(np.float32)


def read_range(iteration_range: tuple[int, int], model: Model) -> range:
    (first, end), total = iteration_range, model.n_rounds
    used = range(first, end or total)
    if not 0 <= used.start <= used.stop <= total:
        raise ValueError(f"iteration_range={iteration_range} must lie within (0, {total}).")
    return used


def with_forest(model: Model, forest: Forest) -> Model:
    n_rounds = len(forest.root) // model.spec.trees_per_round
    return replace(model, forest=forest, best_iteration=n_rounds - 1, max_nodes=0)


def take_rounds(model: Model, rounds: range) -> Model:
    if rounds == range(model.n_rounds):
        return model
    forest, each = model.forest, model.spec.trees_per_round
    trees = (np.array(rounds, int)[:, None] * each + np.arange(each)).ravel()
    parts = {name: getattr(forest, name)[trees] for name in ("root", "size", "output")}
    return with_forest(model, compact(forest._replace(**parts)))
