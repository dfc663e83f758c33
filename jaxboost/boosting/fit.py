"""Training a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxtyping import Float

from jaxboost.boosting.callbacks import Reporter
from jaxboost.boosting.evaluation import read_evals
from jaxboost.boosting.init import Setup, set_up
from jaxboost.boosting.inputs import join_hosts
from jaxboost.boosting.loop import run_in_chunks, run_whole
from jaxboost.boosting.training import Record
from jaxboost.boosting.validation import check_extras_are_used
from jaxboost.config import Params, read_params
from jaxboost.data.dataset import Data, as_data
from jaxboost.distributed.multihost import together
from jaxboost.losses import as_loss
from jaxboost.model.model import Model
from jaxboost.objective.checks import check_progress
from jaxboost.runtime.arrays import is_traced
from jaxboost.runtime.devices import gather, spans_processes

DATA_ARGUMENTS = ("weight", "base_margin", "extras", "group", "missing")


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
    """Fit boosted trees, or with `booster="gblinear"` a linear model, to minimise a loss.

    Args:
        loss: A JAX function `loss(pred, y, **extras)` of one row, a `Loss`, or a built-in's name.
        X: The features, or a `Data`, which describes the arguments from `y` to `missing`.
        evals: Sets to score after each round, by name: `(X, y)` or `Data`. The last one drives
            early stopping.
        **params: See the table of parameters.

    On Ctrl-C, the `KeyboardInterrupt` has the rounds so far as its `model`.
    """
    rows = {"weight": weight, "base_margin": base_margin, "extras": extras, "group": group}
    setup, data, options = prepare(loss, X, y, evals=evals, missing=missing, **rows, **params)
    problem, state, rates, record = setup.problem, setup.state, setup.rates, Record(setup, options)

    if is_traced((problem, state, rates)):
        if options.callbacks:
            raise TypeError(
                "callbacks cannot run inside a JAX transformation. Read model.history instead."
            )
        record.outcomes.append(run_whole(problem, state, rates)[1])
        return setup.placement.hand_back(record.model(record.first_round + len(rates)))

    with Reporter(record) as reporter:
        try:
            for values in record_rounds(record, data):
                if _report(reporter, values, setup.placement.mesh):
                    break
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["model"] = record.model(reporter.n_rounds) if record.outcomes else None
            raise
    return record.model(reporter.n_rounds)


def prepare(
    loss: Any, X: Any, y: Any, *, evals: Any, **arguments: Any
) -> tuple[Setup, Data, Params]:
    """Read the arguments of `fit`, and do all that comes before the first round."""
    parts = {name: arguments.pop(name, None) for name in DATA_ARGUMENTS}
    loss, params = as_loss(loss), read_params(arguments)
    with together(params.mesh):
        data = as_data(X, y, **parts)
        if parts["extras"]:
            check_extras_are_used(loss, data, params)
        sets = read_evals(evals)
    if spans_processes(params.mesh):
        data, sets = join_hosts(data, sets, params)
    return set_up(loss, data, sets, params), data, params


def record_rounds(record: Record, data: Data) -> Iterator[Float[Any, "rounds sets m"]]:
    """Train a chunk at a time, and yield the evaluation sets' values in its rounds."""
    setup = record.setup
    chunks = run_in_chunks(setup.problem, setup.state, setup.rates)
    while True:
        with setup.placement.active():  # but not while the caller runs
            if (chunk := next(chunks, None)) is None:
                return
            state, outcome = chunk
            objective = setup.problem.with_loss_params(state.learned.params).objective
            start = setup.state.scores
            check_progress(objective, state.scores, start, data, int(state.round), setup.in_order)
        record.outcomes.append(outcome)
        yield outcome.values


def _report(reporter: Reporter, values: Float[Any, "rounds sets m"], mesh: Any) -> bool:
    """Whether a callback has asked to stop, in any process. The earliest round counts."""
    with together(mesh):
        asked = reporter.report(values)
    stops = [n for n in gather(mesh, reporter.n_rounds if asked else None) if n is not None]
    reporter.n_rounds = min(stops, default=reporter.n_rounds)
    return bool(stops)
