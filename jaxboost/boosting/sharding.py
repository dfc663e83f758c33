"""A fit that was set up in input order, rearranged over a mesh.

The loop keeps its meaning on arrays of all the rows, and XLA shares that work out.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, UInt32

from jaxboost.boosting.evaluation import Scorer
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import Outcome, State
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.padding import pad_rows
from jaxboost.data.shards import Shards, in_input_order, put_own, shard_rows
from jaxboost.kernels.sharded import COLUMNS, ROWS, WHOLE, ShardedKernels, spec_of
from jaxboost.pytrees import is_traced
from jaxboost.steps.noise import by_position, row_identities
from jaxboost.steps.objective import Batch, Objective


def shard_fit(
    problem: Problem, state: State, data: Data, evals: list[Data], mesh: Mesh
) -> tuple[Problem, State]:
    """The bins and the evaluation sets' features are on the mesh already."""
    shards, sets = shard_rows(data, mesh), [shard_rows(rows, mesh) for rows in evals]
    drawn_by = np.arange(len(data), dtype=np.int32) if problem.group is None else problem.group
    problem = _with_rest_whole(
        problem,
        mesh,
        bins=problem.bins,
        eval_features=problem.eval_features,
        objective=_shard_objective(problem.objective, shards),
        group=None if problem.params.subsample is None else shards.arrange(drawn_by),
        scorers=tuple(map(_shard_scorer, problem.scorers, sets)),
    )
    scores, *others = (
        own.arrange(values, 1)
        for own, values in zip([shards, *sets], [state.scores, *state.eval_scores], strict=True)
    )
    return problem, _with_rest_whole(state, mesh, scores=scores, eval_scores=tuple(others))


def keep_layout(problem: Problem, state: State, outcome: Outcome) -> tuple[State, Outcome]:
    """Scores stay sharded and all else whole, so that a round can take what the last one gave."""
    kernels = problem.kernels
    if not isinstance(kernels, ShardedKernels):
        return state, outcome
    whole, by_row = (NamedSharding(kernels.mesh, spec) for spec in (WHOLE, COLUMNS))
    layout: Any = State._make([whole] * len(state))
    layout = layout._replace(scores=by_row, eval_scores=by_row)
    return lax.with_sharding_constraint((state, outcome), (layout, whole))


def identify_shards(
    kernels: ShardedKernels, bins: Bins, y: Float[Any, "n m"], shards: Shards
) -> UInt32[Any, " n"]:
    """`row_identities` in input order."""
    identity = in_input_order(
        _identify(kernels, bins, shards.arrange(y)), shards.place, shards.mesh
    )
    return identity if is_traced(identity) else np.asarray(identity)


@jax.jit(static_argnums=0)
def _identify(kernels: ShardedKernels, bins: Bins, y: Array) -> Array:
    return kernels.on_shards(row_identities, (spec_of(bins), ROWS), ROWS)(bins, y)


def _with_rest_whole(tree: Any, mesh: Mesh, **sharded: Any) -> Any:
    """A dataclass or named tuple with these fields replaced, and the others on every device."""
    change = type(tree)._replace if isinstance(tree, tuple) else replace
    return change(put_own(mesh, change(tree, **dict.fromkeys(sharded))), **sharded)


def _shard_objective(objective: Objective, shards: Shards) -> Objective:
    identity, sample = objective.identity, objective.sample
    if identity is None:
        identity = by_position(len(shards.place))
    if sample is not None:
        sample = (jax.numpy if is_traced(sample) else np).asarray(shards.place)[sample]
    shard_batch = {"row": _shard_rows, "group": _shard_groups, "all": _gather_all}[objective.scope]
    return _with_rest_whole(
        replace(objective, sample=sample),
        shards.mesh,
        batches=tuple(shard_batch(batch, shards) for batch in objective.batches),
        weight=shards.arrange(objective.weight, pad_with_zero=True),
        identity=shards.arrange(identity),
    )


def _shard_rows(batch: Batch, shards: Shards) -> Batch:
    return _with_rest_whole(batch, shards.mesh, inputs=jax.tree.map(shards.arrange, batch.inputs))


def _gather_all(batch: Batch, shards: Shards) -> Batch:
    return put_own(shards.mesh, batch._replace(rows=shards.place))


def _shard_groups(batch: Batch, shards: Shards) -> Batch:
    """Each shard makes the calls of its own groups, and spare ones to match the others' number."""
    home, rows = np.divmod(shards.place[batch.rows[batch.real]], shards.size)
    counts = np.bincount(home[:, 0], minlength=shards.mesh.size)
    real = np.arange(np.max(counts)) < counts[:, None]
    call = np.zeros(real.shape, np.int32)
    call[real] = np.argsort(home[:, 0], kind="stable")
    call, real = call[shards.own], real[shards.own]
    own = jax.tree.map(lambda a: a[call.ravel()], batch.inputs), rows[call], real.ravel()
    inputs, rows, real = put_own(shards.mesh, own, 0)
    return _with_rest_whole(batch, shards.mesh, inputs=inputs, rows=rows, real=real)


def _shard_scorer(scorer: Scorer, shards: Shards) -> Scorer:
    place = pad_rows(shards.place, len(scorer.objective.weight))
    metrics, place = put_own(shards.mesh, (scorer.metrics, place))
    return Scorer(_shard_objective(scorer.objective, shards), metrics, place)
