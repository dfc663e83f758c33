"""Cross-validation, with the folds trained side by side so that they can stop together."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from jaxboost.boosting.callbacks import Reporter
from jaxboost.boosting.fit import run_in_chunks
from jaxboost.boosting.init import init
from jaxboost.boosting.inputs import read_arguments
from jaxboost.boosting.state import RoundResult
from jaxboost.boosting.training import Training, make_model
from jaxboost.boosting.validation import count_outputs
from jaxboost.config import Params
from jaxboost.data.dataset import Data
from jaxboost.data.tables import as_table
from jaxboost.distributed.multihost import require_one_process
from jaxboost.model.model import Model
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.arrays import AnyArray, as_real, is_traced, require
from jaxboost.runtime.devices import take_rows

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
    predictions: PyTree[np.ndarray]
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
    rows = {"weight": weight, "base_margin": base_margin, "extras": extras, "group": group}
    loss, data, _, options = read_arguments(loss, X, y, None, missing=missing, **rows, **params)
    require_one_process(options.mesh)
    if is_traced((vars(data), vars(options))):
        raise TypeError("cv cannot run inside a JAX transformation. Call fit on each fold instead.")
    loss = replace(loss, n_outputs=count_outputs(loss, data))  # a fold may lack a class
    splits = _read_splits(cv, data, options.random_state)
    training, held_out = (_take_all(data, rows) for rows in zip(*splits, strict=True))
    folds = []
    for i, (own, valid) in enumerate(zip(training, held_out, strict=True)):
        evals = {"train": own, "valid": valid} if score_train else {"valid": valid}
        try:
            folds.append(init(loss, own, evals, replace(options, early_stopping_rounds=None)))
        except ValueError as error:
            raise ValueError(f"In fold {i}, counting its own rows: {error}") from error
    models, history, best = _train_together(folds, training, options)
    predictions = jax.tree.map(
        lambda *parts: _average(len(data), [rows for _, rows in splits], parts),
        *(m.predict(rows, device=options.device) for m, rows in zip(models, held_out, strict=True)),
    )
    return CrossValidation(models, splits, predictions, history, best)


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
    require(len(pairs), "cv gave no folds. A generator can be used only once, so pass a list.")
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
    require(rows.size, "Each fold of cv needs at least one training row and one held-out row.")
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
    table = as_table(data.X)  # it stays a table, for its names and categories
    X = take_rows(data.features[0], rows) if table is None else table[rows].to_native()
    names = "y", "weight", "base_margin", "extras", "group"
    parts = jax.tree.map(lambda values: values[rows], {name: getattr(data, name) for name in names})
    return Data(X, **parts, missing=data.missing).replace(is_fold=True)


def _train_together(
    folds: list[Training], rows: list[Data], params: Params
) -> tuple[list[Model], dict[str, dict[str, Any]], int]:
    """The folds' models, the history of their mean, and its best round."""
    # Centring the targets can cost a fold its default metric, and a mean needs all the folds.
    barest = min(folds, key=lambda fold: len(fold.setup.labels))
    setup, stopping = replace(barest.setup, params=params), jax.device_get(barest.state.stopping)
    stopping = stopping._replace(patience=params.early_stopping_rounds or stopping.patience)
    chunks, means, width = [[] for _ in folds], [], len(setup.labels)

    def each_round(fold: Training, data: Data, own: list[RoundResult]) -> Iterator[AnyArray]:
        for _, chunk in run_in_chunks(fold, data):
            own.append(chunk)
            yield from chunk.values[..., :width]

    with Reporter(setup, _no_model) as reporter:
        for values in zip(*map(each_round, folds, rows, chunks), strict=True):
            means.append(sum(values) / len(values))
            stopping = stopping.after(reporter.n_rounds, means[-1][-1])
            if reporter.report(means[-1][None]) or stopping.has_stopped(reporter.n_rounds):
                break
    best = setup.best_iteration(reporter.n_rounds, stopping.best_round, stopping.column)
    models = [make_model(*own, reporter.n_rounds, best) for own in zip(folds, chunks, strict=True)]
    return models, setup.history(as_real(means).reshape(-1, len(setup.sets), width)), best


def _no_model(n_rounds: int) -> Model:
    raise ValueError("cv has a model for each fold, so a callback cannot use progress.model.")


def _average(n_rows: int, held_out: list[Rows], parts: Iterable[Any]) -> np.ndarray:
    rows, values = np.concatenate(held_out), np.concatenate([np.asarray(a) for a in parts])
    sums, counts = np.zeros((n_rows, *values.shape[1:])), np.bincount(rows, minlength=n_rows)
    np.add.at(sums, rows, values)
    return (sums.T / np.where(counts > 0, counts, np.nan)).T
