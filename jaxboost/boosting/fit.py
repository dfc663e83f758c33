"""Training a model."""

from collections.abc import Mapping
from typing import Any

from jaxboost.boosting.compatibility import check_extras_are_used
from jaxboost.boosting.evaluation import read_evals
from jaxboost.boosting.loop import run_in_chunks, run_whole
from jaxboost.boosting.progress import Reporter
from jaxboost.boosting.rates import read_rates
from jaxboost.boosting.record import Record
from jaxboost.boosting.setup import set_up
from jaxboost.config import read_params
from jaxboost.data.dataset import as_data
from jaxboost.losses import as_loss
from jaxboost.model.model import Model
from jaxboost.pytrees import is_traced
from jaxboost.step.diagnostics import check_progress


def fit(
    loss: Any,
    X: Any,
    y: Any = None,
    *,
    weight: Any = None,
    base_margin: Any = None,
    extras: Mapping[str, Any] | None = None,
    group: Any = None,
    missing: float | None = None,
    evals: Mapping[str, Any] | None = None,
    **params: Any,
) -> Model:
    """Fit boosted trees that minimise a loss.

    Args:
        loss: A JAX function `loss(pred, y, **extras)` of one row, a `Loss`, or a built-in's name.
        X: The features, or a `Data`, which describes the arguments from `y` to `missing`.
        evals: Sets to score after each round, by name: `(X, y)` or `Data`. The last one drives
            early stopping.
        **params: See the table of parameters.

    On Ctrl-C, the `KeyboardInterrupt` has the rounds so far as its `model`.
    """
    loss, options = as_loss(loss), read_params(params)
    data = as_data(
        X, y, weight=weight, base_margin=base_margin, extras=extras, group=group, missing=missing
    )
    if extras:
        check_extras_are_used(loss, data, options)
    setup = set_up(loss, data, read_evals(evals), options)
    problem, record = setup.problem, Record(setup, options)
    rates = read_rates(
        options.learning_rate, record.first_round, options.n_estimators, problem.n_outputs
    )

    if is_traced((problem, setup.state, rates)):
        if options.callbacks:
            raise TypeError(
                "callbacks cannot run inside a JAX transformation. Read model.history instead."
            )
        record.outcomes.append(run_whole(problem, setup.state, rates)[1])
        return record.model(record.first_round + len(rates))

    with Reporter(record) as reporter:
        try:
            for state, outcome in run_in_chunks(problem, setup.state, rates):
                check_progress(problem.objective, state.scores, data, int(state.round))
                record.outcomes.append(outcome)
                if reporter.report(outcome.values):
                    break
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["model"] = record.model(reporter.n_rounds) if record.outcomes else None
            raise
    return record.model(reporter.n_rounds)
