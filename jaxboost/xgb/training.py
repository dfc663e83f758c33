"""`train` and `cv`: rounds from the core, reported to XGBoost's callbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxboost.losses import Loss
from jaxboost.xgb import params as parameters
from jaxboost.xgb.booster import Booster
from jaxboost.xgb.callback import EarlyStopping, EvalsLog, EvaluationMonitor, LearningRateScheduler
from jaxboost.xgb.dmatrix import DMatrix, require_dmatrix
from jaxboost.xgb.metrics import Scores


def train(
    params: Any,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    evals: Sequence[tuple[DMatrix, str]] | None = None,
    obj: Any = None,
    feval: Any = None,
    *,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: dict[str, Any] | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Any = None,
    callbacks: Sequence[Any] | None = None,
    custom_metric: Any = None,
    learning_rates: Any = None,
) -> Booster:
    """Train a `Booster`, as `xgboost.train` does.

    Args:
        params: `params["objective"]` may be a JAX function `loss(pred, y)` of one row, or a `Loss`.
        obj: `obj(raw_scores, dtrain)` gives the gradient and the Hessian.
        feval: The old name of `custom_metric(predictions, dmatrix)`, which gives (name, value).
        learning_rates: One for each round, or a function of the round and the number of rounds.
    """
    params, obj = _read_objective(params, obj)
    booster, sets = Booster(params, model_file=xgb_model), _name_sets(evals)
    booster.start(dtrain, estimate=obj is None)
    callbacks = _add_callbacks(callbacks, verbose_eval, False, early_stopping_rounds, maximize)
    schedule = _read_schedule(learning_rates, callbacks, num_boost_round)
    scores = _each_round(booster, dtrain, sets, schedule, obj, custom_metric or feval)
    booster, history = _report(booster, scores, num_boost_round, callbacks)
    if evals_result is not None:
        evals_result.update(history)
    return booster.reset()


def cv(
    params: Any,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: Any = (),
    obj: Any = None,
    feval: Any = None,
    *,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Callable[..., tuple[DMatrix, DMatrix, Any]] | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[Any] | None = None,
    shuffle: bool = True,
    custom_metric: Any = None,
) -> Any:
    """Each round's mean and standard deviation over the folds that `xgboost.cv` would make."""
    require_dmatrix("dtrain", dtrain)
    params, obj = _read_objective(params, obj)
    if metrics:
        params["eval_metric"] = [metrics] if isinstance(metrics, str) else list(metrics)
    callbacks = _add_callbacks(callbacks, verbose_eval, show_stdv, early_stopping_rounds, maximize)
    schedule, template = _read_schedule(None, callbacks, num_boost_round), Booster(params)
    boosters, runs = [], []
    for pair in split_rows(dtrain, nfold, stratified, folds, seed, shuffle):
        rows, held_out = (dtrain.slice(part, allow_groups=True) for part in pair)
        own = dict(params)
        if fpreproc is not None:
            rows, held_out, own = fpreproc(rows, held_out, own)
        boosters.append(Booster(own, model_file=template))
        boosters[-1].start(rows, estimate=obj is None)
        sets = {"train": rows, "test": held_out}
        runs.append(_each_round(boosters[-1], rows, sets, schedule, obj, custom_metric or feval))

    together = Folds(boosters)
    _, history = _report(together, map(_summarise, *runs), num_boost_round, callbacks)
    end = together.best_iteration + 1 if together.stopped_early else None
    results = {
        f"{name}-{metric}-{statistic}": [pair[i] for pair in values[:end]]
        for name, by_metric in history.items()
        for metric, values in by_metric.items()
        for i, statistic in enumerate(("mean", "std"))
    }
    if as_pandas:
        with suppress(ImportError):
            import pandas

            return pandas.DataFrame(results)
    return results


def _read_objective(params: Any, obj: Any) -> tuple[dict[str, Any], Any]:
    params = parameters.read(params)
    return (params | {"objective": obj}, None) if isinstance(obj, Loss) else (params, obj)


def _name_sets(evals: Any) -> dict[str, DMatrix]:
    sets = {}
    for pair in evals or ():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("evals must list pairs, such as [(dvalid, 'valid')].")
        require_dmatrix("Each set of evals", pair[0])
        if pair[1] in sets:
            raise ValueError(f"evals has the name {pair[1]!r} twice. Give each set its own.")
        sets[pair[1]] = pair[0]
    return sets


def _add_callbacks(
    given: Any, period: Any, show_stdv: bool, patience: int | None, maximize: bool | None
) -> list[Any]:
    callbacks: list[Any] = [*(given or ())]
    if not all(hasattr(callback, "after_iteration") for callback in callbacks):
        raise TypeError("Each callback must be an xgb.callback.TrainingCallback.")
    if period:
        callbacks.append(EvaluationMonitor(period=int(period), show_stdv=show_stdv))
    if patience:
        callbacks.append(EarlyStopping(patience, maximize=maximize))
    return callbacks


def _read_schedule(rates: Any, callbacks: list[Any], n_rounds: int) -> list[float | None]:
    """Each round's rate, or None for that of the parameters."""
    if not isinstance(n_rounds, int | np.integer) or n_rounds < 0:
        raise ValueError(f"The number of rounds must be an integer, at least 0, not {n_rounds!r}.")
    if callable(rates):
        return [rates(i, n_rounds) for i in range(n_rounds)]
    if rates is not None:
        if np.shape(rates) != (n_rounds,):
            raise ValueError(f"learning_rates must list one rate for each of {n_rounds} rounds.")
        return list(rates)
    for callback in callbacks:
        if isinstance(callback, LearningRateScheduler):
            return [callback.learning_rates(i - 1) if i else None for i in range(n_rounds)]
    return [None] * n_rounds


def _each_round(
    booster: Booster,
    dtrain: DMatrix,
    evals: dict[str, DMatrix],
    schedule: list[float | None],
    obj: Any,
    custom_metric: Any,
) -> Iterator[Scores]:
    """The compiled loop runs ahead, so it starts again whenever a callback sets a parameter."""
    params, run = None, iter(())
    for i, rate in enumerate(schedule):
        if obj is not None:
            booster.set_param("learning_rate", rate)
            booster.update(dtrain, i, obj)
            scores = booster.scores(evals)
        else:
            if booster.params is not params:
                rates = [booster.learning_rate if r is None else r for r in schedule[i:]]
                params, run = booster.params, booster.run(dtrain, evals, rates)
            scores = next(run)
        for name, matrix in evals.items() if custom_metric else ():
            scores[name] |= booster.custom_scores(matrix, custom_metric, obj is not None)
        yield scores


def _summarise(*folds: Scores) -> dict[str, dict[str, tuple[float, float]]]:
    def spread(name: str, metric: str) -> tuple[float, float]:
        values = np.array([fold[name][metric] for fold in folds])
        return float(values.mean()), float(values.std())

    return {name: {key: spread(name, key) for key in row} for name, row in folds[0].items()}


def _report(
    model: Any, scores: Iterator[Any], n_rounds: int, callbacks: list[Any]
) -> tuple[Any, EvalsLog]:
    history: EvalsLog = {}
    for callback in callbacks:
        model = callback.before_training(model)
    for i in range(n_rounds):
        if any(callback.before_iteration(model, i, history) for callback in callbacks):
            break
        for name, values in next(scores).items():
            for metric, value in values.items():
                history.setdefault(name, {}).setdefault(metric, []).append(value)
        if any(callback.after_iteration(model, i, history) for callback in callbacks):
            if isinstance(model, Folds):
                model.stopped_early = model.attr("best_iteration") is not None
            break
    for callback in callbacks:
        model = callback.after_training(model)
    return model, history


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
