"""The compiled loops over rounds: in chunks for a plain call, and whole inside a transformation."""

import time
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from jaxboost.boosting.evaluation import has_stopped
from jaxboost.boosting.state import Problem, RoundResult, State
from jaxboost.boosting.step import boost_round
from jaxboost.distributed.mesh import COLUMNS, WHOLE, ShardedKernels
from jaxboost.objective.implicit import SEARCHED
from jaxboost.runtime.arrays import pad_rows
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.devices import gather
from jaxboost.tree.forest import compact, unstack
from jaxboost.tree.structure import tree_sizes

# Progress is shown between chunks, and Ctrl-C loses the one that is running. But each maps its
# memory anew, which on a large table costs as much as a round, so a few rounds may take longer.
_CHUNK_SECONDS, _FEW_ROUNDS, _FEW_ROUNDS_SECONDS = 0.5, 64, 3.0
_CHUNK_ROUNDS = 128
_CHUNK_BYTES = 1 << 24
MAX_PADDED_BYTES = 1 << 31

_STORED = jax.checkpoint_policies.save_only_these_names(SEARCHED)


@jax.jit  # so that finding its shapes and compiling it share one trace
def one_round(
    problem: Problem, state: State, rate: Float[Array, " k"]
) -> tuple[State, RoundResult]:
    return keep_layout(problem, *boost_round(problem, state, rate))


def _round_bytes(problem: Problem) -> int:
    own = sum(a.nbytes for a in jax.tree.leaves(problem.objective.params))
    if problem.columns is not None:
        return own + 4 * problem.n_outputs * (len(problem.columns.scale) + 1)
    nodes = tree_sizes(problem.params, problem.bins, problem.leaf_width).nodes
    return own + problem.trees_per_round * nodes * 4 * (
        8 + problem.leaf_width + problem.bins.level_words
    )


@cached_jit()
def _run_chunk(
    problem: Problem, state: State, rates: Float[Array, "room k"], count: Any
) -> tuple[State, RoundResult]:
    first = state.round

    def advance(loop: tuple[State, RoundResult]) -> tuple[State, RoundResult]:
        place = loop[0].round - first
        state, outcome = one_round(problem, loop[0], rates[place])
        return state, jax.tree.map(
            lambda a, b: lax.dynamic_update_index_in_dim(a, b, place, 0), loop[1], outcome
        )

    shapes = one_round.eval_shape(problem, state, rates[0])[1]
    room = jax.tree.map(lambda a: jnp.zeros((len(rates), *a.shape), a.dtype), shapes)
    return lax.while_loop(
        lambda loop: (
            (loop[0].round - first < count)
            & ~has_stopped(problem.stopping, loop[0].round, loop[0].best)
        ),
        advance,
        (state, room),
    )


def run_in_chunks(
    problem: Problem, state: State, rates: Float[np.ndarray, "rounds k"]
) -> Iterator[tuple[State, RoundResult]]:
    """Yield each chunk's state and compacted outcome, until the rounds end or stop early."""
    room = min(_CHUNK_ROUNDS, max(1, _CHUNK_BYTES // _round_bytes(problem)))
    done, count = 0, 1
    while True:
        started, count = time.perf_counter(), min(count, room, len(rates) - done)
        chunk_rates = pad_rows(rates[done : done + count], room, 0)
        before = int(state.round)
        state, outcome = _run_chunk(problem, state, chunk_rates, np.int32(count))
        ran = int(state.round) - before
        outcome = jax.tree.map(itemgetter(slice(ran)), jax.device_get(outcome))
        seconds = time.perf_counter() - started
        yield state, outcome._replace(trees=compact(unstack(outcome.trees)))
        done += ran
        if done == len(rates) or has_stopped(
            *jax.device_get((problem.stopping, state.round, state.best))
        ):
            return
        seconds = max(gather(getattr(problem.kernels, "mesh", None), seconds))  # chunks must match
        count = _next_count(count, seconds)


def _next_count(count: int, seconds: float) -> int:
    speed = count / seconds
    wanted = max(_CHUNK_SECONDS * speed, min(_FEW_ROUNDS, _FEW_ROUNDS_SECONDS * speed))
    return max(1, min(_FEW_ROUNDS * count, int(wanted)))


def run_whole(
    problem: Problem, state: State, rates: Float[Array, "rounds k"]
) -> tuple[State, RoundResult]:
    """Every round runs. Those after an early stop add nothing, and record NaN."""
    size = len(rates) * _round_bytes(problem)
    if size > MAX_PADDED_BYTES:
        raise ValueError(
            f"Inside a JAX transformation trees keep their full size, here {size / 2**30:.1f} GiB, "
            f"over the limit of {MAX_PADDED_BYTES >> 30}. Lower max_depth or n_estimators, or set "
            "max_leaves."
        )
    return _run_whole(problem, state, rates)


@jax.jit
def _run_whole(
    problem: Problem, state: State, rates: Float[Array, "rounds k"]
) -> tuple[State, RoundResult]:
    @partial(jax.checkpoint, prevent_cse=False, policy=_STORED)
    def advance(state: State, rate: Array) -> tuple[State, RoundResult]:
        stopped = has_stopped(problem.stopping, state.round, state.best)
        after, outcome = boost_round(problem, state, jnp.where(stopped, 0, rate))
        best = jax.tree.map(lambda old, new: jnp.where(stopped, old, new), state.best, after.best)
        return after._replace(best=best), outcome._replace(
            values=jnp.where(stopped, jnp.nan, outcome.values)
        )

    state, outcome = lax.scan(advance, state, rates)
    return state, outcome._replace(trees=unstack(outcome.trees))


def keep_layout(problem: Problem, state: State, outcome: RoundResult) -> tuple[State, RoundResult]:
    """Scores stay sharded and all else whole, so that a round can take what the last one gave."""
    kernels = problem.kernels
    if not isinstance(kernels, ShardedKernels):
        return state, outcome
    whole, by_row = (NamedSharding(kernels.mesh, spec) for spec in (WHOLE, COLUMNS))
    layout: Any = State._make([whole] * len(state))
    layout = layout._replace(scores=by_row, eval_scores=by_row)
    return lax.with_sharding_constraint((state, outcome), (layout, whole))
