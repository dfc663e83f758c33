"""From features to raw scores, on the host's cores or in JAX; and from those through the link."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Matrix, count_rows, to_device
from jaxboost.kernels import choose_kernels
from jaxboost.kernels.cpu.predict import host_forest, walk_on_host
from jaxboost.kernels.cpu.sweep import Plan, plan_sweep, sweep
from jaxboost.losses.links import LINKS, link_name
from jaxboost.model.frozen_link import link_arguments, trace_link
from jaxboost.runtime.arrays import aligned_zeros, is_traced, pad_rows, padded_size
from jaxboost.runtime.cached_jit import cached_jit
from jaxboost.runtime.devices import Placement, mesh_of, row_axes, sharded_like
from jaxboost.runtime.forks import refuse_after_fork
from jaxboost.runtime.intrinsics import SWEEP_BLOCK
from jaxboost.runtime.jaxprs import Traced
from jaxboost.runtime.threads import in_threads, thread_count
from jaxboost.tree.forest import Forest
from jaxboost.tree.protocol import Kernels, sum_trees

_ROWS_WORTH_A_PLAN = 4096  # in one batch or in many
_ROWS_WORTH_A_SWEEP = SWEEP_BLOCK // 2
# Ranking a value costs about one step down a tree, so a walk wins if columns outnumber its steps.
_COLUMNS_PER_TREE = 5
_BATCH_VISITS = 1 << 22
_BATCH_CELLS = 1 << 18  # of a plain pass over scores
_NO_SCORES, _NO_LEAVES = np.empty((0, 0)), np.empty((0, 0), np.int32)

_BUILT_IN = {link: jax.jit(jax.vmap(link)) for link in LINKS.values()}


class HostTrees:
    """A forest, with what is worth deriving from it once for all predictions."""

    def __init__(self, forest: Forest) -> None:
        self.forest, self._rows_in_batches = host_forest(forest), 0

    def leaves(self, matrix: Matrix, n_trees: int, threads: int) -> Int[np.ndarray, "trees n"]:
        leaves = np.empty((min(n_trees, len(self.forest.root)), count_rows(matrix)), np.int32)
        walk_on_host(self.forest, matrix, len(leaves), _NO_SCORES, leaves, threads)
        return leaves

    def scores(
        self, matrix: Matrix, n_trees: int, k: int, threads: int
    ) -> Float[np.ndarray, "k n"]:
        n, n_trees = count_rows(matrix), min(n_trees, len(self.forest.root))
        scores = np.empty((k, n))
        if n < _ROWS_WORTH_A_SWEEP or not self._sweep_suits(matrix, n_trees):
            walk_on_host(self.forest, matrix, n_trees, scores, _NO_LEAVES, threads)
            return scores
        plan, column_of = self._plan, self._column_of

        def work(begin: int, end: int) -> None:
            lanes = aligned_zeros((plan.first_lane[-1], SWEEP_BLOCK), np.uint8)
            sweep(plan, column_of, self.forest, matrix, n_trees, begin, end, lanes, scores)

        blocks = min(_BATCH_VISITS // n_trees, n // (4 * threads)) // SWEEP_BLOCK
        in_threads(work, n, SWEEP_BLOCK * max(blocks, 4), threads)
        return scores

    def _sweep_suits(self, matrix: Matrix, n_trees: int) -> bool:
        self._rows_in_batches += count_rows(matrix)
        if not n_trees or self._rows_in_batches < _ROWS_WORTH_A_PLAN:
            return False
        if len(matrix.row_start):
            return not len(self._plan.answers)
        return len(self._plan.feature) <= _COLUMNS_PER_TREE * n_trees

    @cached_property
    def _plan(self) -> Plan:
        return plan_sweep(self.forest)

    @cached_property
    def _column_of(self) -> Int[np.ndarray, " features"]:
        features = self._plan.feature
        column_of = np.zeros(int(features.max(initial=0)) + 2, np.int32)
        column_of[features] = np.arange(1, len(features) + 1)
        return column_of


def add_up(
    scores: Float[np.ndarray, "k n"], terms: list[Float[np.ndarray, "k #n"]], threads: int
) -> Float[np.ndarray, "k n"]:
    """Add each term in turn, in place if the scores are float64."""
    scores = scores.astype(np.float64, copy=False)

    def add(begin: int, end: int) -> None:
        for term in terms:
            scores[:, begin:end] += term if term.shape[1] == 1 else term[:, begin:end]

    in_threads(add, scores.shape[1], _BATCH_CELLS // len(scores), threads)
    return scores


def copy_rows(source: np.ndarray, target: np.ndarray, threads: int) -> np.ndarray:
    """Copy the rows that both have, and return the target."""

    def copy(begin: int, end: int) -> None:
        with np.errstate(over="ignore"):
            target[begin:end] = source[begin:end]

    batch = max(1, _BATCH_CELLS // max(1, source[0].size))
    in_threads(copy, min(len(source), len(target)), batch, threads)
    return target


def beside(X: Any, result: Any, placement: Placement) -> Array:
    """A result for each row of a JAX `X`: on the device that was used, or sharded as X is."""
    if placement.mesh is None:
        return placement.put(result)
    return jax.device_put(result, NamedSharding(X.sharding.mesh, PartitionSpec(row_axes(X))))


def walk_in_jax(
    forest: Forest, matrix: Matrix, k: int | None, placement: Placement, n_jobs: int | None
) -> Float[Any, "k n"] | Int[Any, "trees n"]:
    """The scores of `k` outputs or, with None, each row's leaves."""
    forest = forest if is_traced(forest) else jax.device_get(forest)  # it may lie anywhere
    n, mesh = count_rows(matrix), mesh_of((matrix.values, forest))
    kernels = choose_kernels("auto" if mesh is None else "xla", n_jobs, placement.platform)
    if mesh is not None:
        axes = row_axes(matrix.values)
        matrix = matrix if isinstance(matrix.values, jax.Array) else to_device(matrix, n)
        return _walk_shards(kernels, k, mesh, axes, forest, matrix)
    # Rows from the host are padded, so that each new number of them does not compile again.
    from_host = not isinstance(matrix.values, jax.Array) and not is_traced(forest)
    with placement.active():
        arrays = placement.put((forest, to_device(matrix, padded_size(n) if from_host else n)))
        result = _walk(kernels, k, *arrays)
    return np.asarray(result)[:, :n] if from_host and not is_traced(result) else result[:, :n]


@jax.jit(static_argnums=(0, 1))
def _walk(kernels: Kernels, k: int | None, forest: Forest, X: Matrix) -> Array:
    if k is None:
        return kernels.traverse(*lax.stop_gradient((forest, X)))
    return sum_trees(kernels, forest, X, k)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _walk_shards(
    kernels: Kernels, k: int | None, mesh: Any, axes: Any, forest: Forest, X: Matrix
) -> Array:
    whole, by_row = PartitionSpec(), PartitionSpec(axes)
    return jax.shard_map(
        lambda forest, rest, values: _walk(kernels, k, forest, Matrix(values, *rest)),
        mesh=mesh,
        in_specs=(whole, whole, by_row),
        out_specs=PartitionSpec(None, axes),
        check_vma=False,
    )(forest, X[1:], sharded_like(X.values, X.values))


def apply_link(link: Any, raw: Float[Any, "n ..."], extras: dict[str, Any], params: Any) -> Any:
    if link is None:
        return raw
    refuse_after_fork()
    if link in _BUILT_IN:
        # The disk's look-up would double the time for one row.
        return _BUILT_IN[link](raw) if len(raw) == 1 else _map_built_in(link_name(link), raw)
    inputs, fn = trace_link(link, raw, extras, params)
    takes_params = params is not None and "params" in link_arguments(link, extras, params)
    return _map_rows(fn, raw, inputs, params if takes_params else None)


@cached_jit(static_argnums=(0,))
def _map_built_in(name: str, raw: Array) -> Array:
    return jax.vmap(LINKS[name])(raw)


@cached_jit()
def _map_rows(fn: Traced, raw: Array, inputs: dict[str, Any], params: Any) -> Any:
    return jax.vmap(fn, (0, 0, None))(raw, sharded_like(raw, inputs), params)


def apply_link_on_host(
    link: Any, raw: np.ndarray, extras: dict[str, Any], params: Any, n_jobs: int | None = None
) -> Any:
    """Padded, so that each new number of rows does not compile the link again."""
    if link is None:
        return raw
    n, threads = len(raw), thread_count(n_jobs)
    if n <= 1:
        return jax.tree.map(np.array, apply_link(link, raw, extras, params))
    dtype = jax.dtypes.canonicalize_dtype(raw.dtype)
    padded = copy_rows(raw, aligned_zeros((padded_size(n), *raw.shape[1:]), dtype), threads)
    padded[n:] = padded[n - 1]
    extras = jax.tree.map(lambda a: pad_rows(a, len(padded)), extras)
    return jax.tree.map(
        lambda a: copy_rows(np.asarray(a), np.empty((n, *a.shape[1:]), a.dtype), threads),
        apply_link(link, padded, extras, params),
    )
