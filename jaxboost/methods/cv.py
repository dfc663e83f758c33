"""Cross-validation, with the folds trained side by side so that they can stop together."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxboost.boosting.callbacks import Reporter
from jaxboost.boosting.evaluation import has_stopped
from jaxboost.boosting.fit import record_rounds
from jaxboost.boosting.init import count_outputs, set_up
from jaxboost.boosting.state import RoundResult
from jaxboost.boosting.training import Record
from jaxboost.boosting.validation import check_extras_are_used
from jaxboost.config import Params, read_params
from jaxboost.data.dataset import Data, as_data
from jaxboost.data.tables import as_table
from jaxboost.losses import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.arrays import is_traced
from jaxboost.runtime.devices import take_rows
from jaxboost.tree.forest import no_trees

Rows = Int[np.ndarray, " rows"]


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(PicklesByPublicName):
    """What `cv` returns.

    Attributes:
        models: One for each fold. All have the same `best_iteration`.
        splits: Each fold's training rows and held-out rows.
        predictions: Through the link, from the models that held each row out: their mean if there
            are several, and NaN if there is none.
        history: `history["valid"][name]` is the mean over the folds after each round.
        best_iteration: With early stopping, the round of the best mean. Otherwise the last.
    """

    models: list[Model]
    splits: list[tuple[Rows, Rows]]
    predictions: Any
    history: dict[str, dict[str, Float[np.ndarray, " rounds"]]]
    best_iteration: int

    @property
    def fold_history(self) -> dict[str, dict[str, Float[np.ndarray, "folds rounds"]]]:
        """Like `history`, with a row for each fold."""
        return {
            name: {key: np.stack([m.history[name][key] for m in self.models]) for key in values}
            for name, values in self.history.items()
        }

    def __repr__(self) -> str:
        losses, best = self.history["valid"]["loss"], self.best_iteration
        loss = f", valid loss {losses[best]:.5g}" if len(losses) else ""
        return f"CrossValidation({len(self.models)} folds, best_iteration={best}{loss})"


class _MeanRecord(Record):
    """Holds the mean of the folds' values, and none of their trees."""

    def model(self, n_rounds: int, best: Any = None) -> Model:
        raise ValueError("cv has a model for each fold, so a callback cannot use progress.model.")


def cv(
    loss: Any,
    X: Any,
    y: Any = None,
    *,
    cv: Any = 5,
    weight: Any = None,
    base_margin: Any = None,
    extras: Mapping[str, Any] | None = None,
    group: Any = None,
    missing: float | None = None,
    score_train: bool = False,
    **params: Any,
) -> CrossValidation:
    """Fit a model on each fold, and score it on the rows that the fold holds out.

    The arguments are those of `fit`. Early stopping, callbacks and printing see the mean over the
    folds, so no fold is tuned on its own held-out rows alone.

    Args:
        cv: A number of folds, shuffled by `random_state` and keeping groups whole; a scikit-learn
            splitter; or pairs of training and held-out row positions.
        score_train: Also record each fold's training rows, as `history["train"]`.
    """
    if "evals" in params:
        raise TypeError("cv makes its own evaluation sets from the folds. Drop evals.")
    loss, options = as_loss(loss), read_params(params)
    data = as_data(
        X, y, weight=weight, base_margin=base_margin, extras=extras, group=group, missing=missing
    )
    if extras:
        check_extras_are_used(loss, data, options)
    if is_traced((vars(data), vars(options))):
        raise TypeError("cv cannot run inside a JAX transformation. Call fit on each fold instead.")
    loss = replace(loss, n_outputs=count_outputs(loss, data))  # a fold may lack a class
    splits = _read_splits(cv, data, options.random_state)
    training, held_out = (_take_all(data, rows) for rows in zip(*splits, strict=True))
    folds = [
        _start_fold(i, loss, rows, {"train": rows} if score_train else {}, valid, options)
        for i, (rows, valid) in enumerate(zip(training, held_out, strict=True))
    ]

    mean, n_rounds = _train_together(folds, training, options)
    best = mean.best_round(n_rounds)
    models = [fold.model(n_rounds, best) for fold in folds]
    predictions = jax.tree.map(
        lambda *parts: _average(len(data), [rows for _, rows in splits], parts),
        *(m.predict(rows, device=options.device) for m, rows in zip(models, held_out, strict=True)),
    )
    return CrossValidation(models, splits, predictions, mean.history(n_rounds), best)


def _read_splits(cv: Any, data: Data, seed: Any) -> list[tuple[Rows, Rows]]:
    if isinstance(cv, numbers.Integral):
        pairs = _shuffled_folds(int(cv), data, seed)
    elif isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise TypeError(
            "cv must be a number of folds, a scikit-learn splitter or pairs of training and "
            f"held-out rows, not {cv!r}."
        )
    else:
        pairs = list(cv.split(data.X, data.y, data.group) if hasattr(cv, "split") else cv)
    if not pairs:
        raise ValueError("cv gave no folds. A generator can be used only once, so pass a list.")
    if not all(hasattr(pair, "__len__") and len(pair) == 2 for pair in pairs):
        raise ValueError("Each fold of cv must be a pair: its training rows and its held-out rows.")
    return [(_read_rows(a, len(data)), _read_rows(b, len(data))) for a, b in pairs]


def _shuffled_folds(count: int, data: Data, seed: Any) -> list[tuple[Any, Any]]:
    unit, name = (np.arange(len(data)), "rows") if data.group is None else (data.group, "groups")
    n_units = len(np.unique(unit))
    if not 2 <= count <= n_units:
        raise ValueError(f"cv must be from 2 to the number of {name}, {n_units:,}, not {count}.")
    fold = (np.random.default_rng(int(seed)).permutation(n_units) % count)[unit]
    return [(fold != i, fold == i) for i in range(count)]


def _read_rows(given: Any, n_rows: int) -> Rows:
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (n_rows,):
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise ValueError("Each fold of cv needs at least one training row and one held-out row.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= n_rows)).any():
        raise ValueError(
            f"cv must give row positions from 0 to {n_rows - 1:,}, or a mask of {n_rows:,} "
            f"booleans, not {rows!r}."
        )
    return rows


def _take_all(data: Data, selections: Iterable[Rows]) -> list[Data]:
    """The subsets, padded to one size so that they share a compiled program."""
    subsets = [_take(data, rows) for rows in selections]
    size = max(subset.padded_rows for subset in subsets)
    for subset in subsets:
        subset.padded_rows = size
    return subsets


def _take(data: Data, rows: Rows) -> Data:
    table = as_table(data.X)  # it stays a table, for its names and levels
    X = take_rows(data.features[0], rows) if table is None else table[rows].to_native()
    names = "y", "weight", "base_margin", "extras", "group"
    parts = jax.tree.map(lambda values: values[rows], {name: getattr(data, name) for name in names})
    return Data(X, **parts, missing=data.missing)


def _start_fold(
    index: int, loss: Loss, rows: Data, evals: dict[str, Data], valid: Data, params: Params
) -> Record:
    params = replace(params, early_stopping_rounds=None)
    try:
        return Record(set_up(loss, rows, evals | {"valid": valid}, params), params)
    except ValueError as error:
        raise ValueError(f"In fold {index}, counting its own rows: {error}") from error


def _train_together(
    folds: list[Record], training: list[Data], params: Params
) -> tuple[Record, int]:
    """The record of the mean, and the number of rounds that count."""
    # Centring the targets can cost a fold its default metric, and a mean needs all the folds.
    setup = min((fold.setup for fold in folds), key=lambda setup: len(setup.labels[-1][1]))
    width, mean = len(setup.labels[-1][1]), _MeanRecord(setup, params)
    stopping, best = jax.device_get((setup.problem.stopping, setup.state.best))
    stopping = stopping._replace(patience=params.early_stopping_rounds or np.inf)
    values: Any = np.zeros((0, len(setup.labels), width), np.float32)
    empty = no_trees(1, np.float32)
    mean.outcomes.append(RoundResult(empty, values))
    with Reporter(mean) as reporter:
        for rounds in zip(*map(_each_round, folds, training), strict=True):
            values = sum(own[:, :width] for own in rounds) / len(rounds)
            mean.outcomes.append(RoundResult(empty, values[None]))
            best = best.updated(stopping, values, reporter.n_rounds)
            if reporter.report(values[None]) or has_stopped(stopping, reporter.n_rounds, best):
                break
    return mean, reporter.n_rounds


def _each_round(fold: Record, rows: Data) -> Iterator[Float[np.ndarray, "sets m"]]:
    for chunk in record_rounds(fold, rows):
        yield from chunk


def _average(n_rows: int, held_out: list[Rows], parts: Iterable[Any]) -> np.ndarray:
    rows, values = np.concatenate(held_out), np.concatenate([np.asarray(a) for a in parts])
    sums, counts = np.zeros((n_rows, *values.shape[1:])), np.bincount(rows, minlength=n_rows)
    np.add.at(sums, rows, values)
    return (sums.T / np.where(counts > 0, counts, np.nan)).T
