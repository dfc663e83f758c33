"""XGBoost's training callbacks."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxboost.boosting.evaluation import Stopping
from jaxboost.pickles import PicklesByPublicName

# evals_log[set][metric] lists the rounds' values: in `cv`, pairs of mean and standard deviation.
EvalsLog = dict[str, dict[str, list[Any]]]


class TrainingCallback(PicklesByPublicName):
    """Subclass it. Training stops when an iteration's hook returns True."""

    EvalsLog = EvalsLog

    def before_training(self, model: Any) -> Any:
        """Return the model to train."""
        return model

    def after_training(self, model: Any) -> Any:
        """Return the model that `train` is to give."""
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """`epoch` counts this call's rounds from 0."""
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """`evals_log[set][metric]` lists the rounds' values, this one's last."""
        return False


class LearningRateScheduler(TrainingCallback):
    """As in XGBoost, the rate for an epoch takes effect after it. All are read before training."""

    def __init__(self, learning_rates: Callable[[int], float] | Sequence[float]) -> None:
        rates: Any = learning_rates
        self.learning_rates = rates if callable(rates) else list(rates).__getitem__


class EarlyStopping(TrainingCallback):
    """Stop after `rounds` without a gain of `min_delta`, by default in the last set and metric."""

    def __init__(
        self,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool = False,
        min_delta: float = 0.0,
    ) -> None:
        if min_delta < 0:
            raise ValueError(f"min_delta must be at least 0, not {min_delta}.")
        self.rounds, self.metric_name, self.data_name = rounds, metric_name, data_name
        self.maximize, self.save_best, self.min_delta = maximize, save_best, min_delta

    def before_training(self, model: Any) -> Any:
        self._first_round, self._stopping = model.num_boosted_rounds(), None
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if not evals_log:
            raise ValueError("Early stopping needs a set in evals, and a metric to watch on it.")
        metrics = evals_log[_choose("set", self.data_name, evals_log)]
        name = _choose("metric", self.metric_name, metrics)
        score = metrics[name][-1]
        score = score[0] if isinstance(score, tuple) else score
        if self._stopping is None:  # the first round is the best so far, even if it is NaN
            sign = -1 if (model.maximizes(name) if self.maximize is None else self.maximize) else 1
            self._stopping = Stopping(self.rounds, 0, sign, sign * score, epoch)
        self._stopping = self._stopping.after(epoch, [score], self.min_delta)
        if self._stopping.best_round == epoch:
            model.set_attr(best_score=score, best_iteration=self._first_round + epoch)
        return bool(self._stopping.has_stopped(epoch + 1))

    def after_training(self, model: Any) -> Any:
        stopping, self._stopping = self._stopping, None  # a pickle then holds only the settings
        if not self.save_best or stopping is None:
            return model
        best = model[: model.best_iteration + 1]
        best.set_attr(**model.attributes())
        return best


class EvaluationMonitor(TrainingCallback):
    """Print the scores of one round in every `period`, and of the last."""

    def __init__(self, rank: int = 0, period: int = 1, show_stdv: bool = False) -> None:
        if period < 1:
            raise ValueError(f"period must be at least 1, not {period}.")
        self.period, self.show_stdv, self._unprinted = period, show_stdv, ""

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if not evals_log:
            return False
        self._unprinted = f"[{epoch}]" + "".join(
            f"\t{name}-{metric}:{self._format(values[-1])}"
            for name, metrics in evals_log.items()
            for metric, values in metrics.items()
        )
        if epoch % self.period == 0:
            self.after_training(model)
        return False

    def after_training(self, model: Any) -> Any:
        if self._unprinted:
            print(self._unprinted, flush=True)
        self._unprinted = ""
        return model

    def _format(self, score: Any) -> str:
        parts = score[: 1 + self.show_stdv] if isinstance(score, tuple) else [score]
        return "+".join(f"{part:.5f}" for part in parts)


def _choose(kind: str, name: str | None, options: dict[str, Any]) -> str:
    if name is not None and name not in options:
        raise ValueError(f"Early stopping watches the {kind} {name!r}, not among {list(options)}.")
    return name or list(options)[-1]
