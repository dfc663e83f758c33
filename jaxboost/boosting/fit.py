"""Training a model: `init` once, then `step` in a compiled loop. The method is in `step.py`."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.boosting.callbacks import Reporter
from jaxboost.boosting.init import init
from jaxboost.boosting.inputs import read_arguments
from jaxboost.boosting.state import Problem, RoundResult, State
from jaxboost.boosting.step import step
from jaxboost.boosting.training import Training, make_model
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.distributed.multihost import together
from jaxboost.model.model import Model
from jaxboost.objective.checks import check_curvature, check_progress
from jaxboost.objective.implicit import SEARCHED
from jaxboost.objective.stalls import explain_stall
from jaxboost.runtime.arrays import AnyArray, is_traced, pad_rows
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.devices import gather
from jaxboost.tree.forest import compact, unstack
from jaxboost.tree.structure import FixedSplits, tree_sizes

# Progress is shown between chunks, and Ctrl-C loses the one that is running. But each allocates
# its buffers, which on a large table costs as much as a round, so a few rounds may take longer.
_CHUNK_SECONDS, _FEW_ROUNDS, _FEW_ROUNDS_SECONDS = 0.5, 64, 3.0
_CHUNK_ROUNDS, _CHUNK_BYTES, _CHUNK_GROWTH = 128, 1 << 24, 64
MAX_PADDED_BYTES = 1 << 31
_STORED = jax.checkpoint_policies.save_only_these_names(SEARCHED)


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
    loss, data, sets, options = read_arguments(loss, X, y, evals, missing=missing, **rows, **params)
    return train(init(loss, data, sets, options), data)


def train(training: Training, data: Data) -> Model:
    """Run every round of `training`, which `init` has made from `data`."""
    setup, chunks = training.setup, []
    if is_traced((training.problem, training.state, training.rates)):
        chunk = _run_transformed(training)
        model = make_model(training, [chunk], setup.first_round + len(training.rates))
        return setup.placement.hand_back(model)

    model_after, mesh = partial(make_model, training, chunks), setup.placement.mesh
    with Reporter(setup, model_after) as reporter:
        try:
            for state, chunk in run_in_chunks(training, data):  # noqa: B007 (the last is used)
                chunks.append(chunk)
                with together(mesh):
                    asked = reporter.report(chunk.values)
                # A callback in any process stops them all, at the earliest round.
                stops = set(gather(mesh, reporter.n_rounds if asked else None)) - {None}
                if stops:
                    reporter.n_rounds = min(stops)
                    break
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["model"] = model_after(reporter.n_rounds) if chunks else None
            raise
    _explain_any_stall(training, state, data)
    return model_after(reporter.n_rounds)


def _explain_any_stall(training: Training, state: State, data: Data) -> None:
    record, params = jax.device_get(state.record), training.setup.params
    searched = record.age > 0 and params.booster == "gbtree" and training.rates.any()
    if searched and record.fall <= record.survey.rounding:
        with training.setup.placement.active():
            objective = replace(training.problem.objective, params=state.learned.params)
            explain_stall(objective, state.scores, record.survey.reach, data)


def run_in_chunks(training: Training, data: Data) -> Iterator[tuple[State, RoundResult]]:
    """Yield the state and the rounds after each chunk, until the rounds end or stop early."""
    problem, state, rates = training.problem, training.state, training.rates
    placement, first = training.setup.placement, int(state.round)
    capacity = min(_CHUNK_ROUNDS, max(1, _CHUNK_BYTES // _round_bytes(training)))
    done, count = 0, 1
    while True:
        with placement.active():  # but not while the caller runs
            started, count = time.perf_counter(), min(count, capacity, len(rates) - done)
            chunk_rates = pad_rows(rates[done : done + count], capacity, 0)
            state, chunk = _run_chunk(problem, state, chunk_rates, np.int32(count))
            ran = int(state.round) - first - done
            chunk = jax.tree.map(itemgetter(slice(ran)), jax.device_get(chunk))
            seconds, done = time.perf_counter() - started, done + ran
            objective = replace(problem.objective, params=state.learned.params)
            start = training.state.scores
            check_progress(objective, state.scores, start, data, first + done, training.in_order)
        trees = compact(unstack(chunk.trees))
        check_curvature(trees.nodes.cover, first + done)
        yield state, chunk._replace(trees=trees)
        if done == len(rates) or jax.device_get(state.stopping).has_stopped(first + done):
            return
        with placement.active():
            count = _next_count(count, max(gather(placement.mesh, seconds)))  # chunks must match


def _next_count(count: int, seconds: float) -> int:
    speed = count / seconds
    wanted = max(_CHUNK_SECONDS * speed, min(_FEW_ROUNDS, _FEW_ROUNDS_SECONDS * speed))
    return max(1, min(_CHUNK_GROWTH * count, int(wanted)))


@cached_jit()
def _run_chunk(
    problem: Problem, first: State, rates: Float[Array, "capacity k"], count: Int[Array, ""]
) -> tuple[State, RoundResult]:
    def unfinished(loop: tuple[State, RoundResult]) -> AnyArray:
        state = loop[0]
        return (state.round - first.round < count) & ~state.stopping.has_stopped(state.round)

    def advance(loop: tuple[State, RoundResult]) -> tuple[State, RoundResult]:
        place = loop[0].round - first.round
        state, result = step(problem, loop[0], rates[place])
        write = partial(lax.dynamic_update_index_in_dim, index=place, axis=0)
        return state, jax.tree.map(write, loop[1], result)

    shapes = step.eval_shape(problem, first, rates[0])[1]
    results = jax.tree.map(lambda a: jnp.zeros((len(rates), *a.shape), a.dtype), shapes)
    return lax.while_loop(unfinished, advance, (first, results))


def _run_transformed(training: Training) -> RoundResult:
    """Inside `jit`, `vmap` or `grad`, all rounds run in one scan."""
    if training.setup.params.callbacks:
        raise TypeError(
            "callbacks cannot run inside a JAX transformation. Read model.history instead."
        )
    size = len(training.rates) * _round_bytes(training)
    if size > MAX_PADDED_BYTES:
        raise ValueError(
            f"Inside a JAX transformation trees keep their full size, here {size / 2**30:.1f} GiB, "
            f"over the limit of {MAX_PADDED_BYTES >> 30}. Lower max_depth or n_estimators, or set "
            "max_leaves."
        )
    return _scan(training.problem, training.state, training.rates)


@jax.jit
def _scan(problem: Problem, state: State, rates: Float[Array, "rounds k"]) -> RoundResult:
    """Rounds after an early stop add nothing, and record NaN."""

    @partial(jax.checkpoint, prevent_cse=False, policy=_STORED)
    def advance(state: State, rate: Array) -> tuple[State, RoundResult]:
        stopped = state.stopping.has_stopped(state.round)
        state, result = step(problem, state, jnp.where(stopped, 0, rate))
        return state, result._replace(values=jnp.where(stopped, jnp.nan, result.values))

    results = lax.scan(advance, state, rates)[1]
    return results._replace(trees=unstack(results.trees))


def _round_bytes(training: Training) -> int:
    X, params, k = training.problem.features, training.problem.params, len(training.intercept)
    size = sum(a.nbytes for a in jax.tree.leaves(training.first_parameters))
    width = params.leaf_width(k)
    if isinstance(X, Bins):
        nodes, words = tree_sizes(params, X, width).nodes, X.category_words
    elif isinstance(X, FixedSplits):
        nodes, words = X.max_nodes, X.forest.category_sets.shape[1]
    else:
        return size
    return size + params.trees_per_round(k) * nodes * 4 * (8 + width + words)
