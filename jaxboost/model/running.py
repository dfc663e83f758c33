"""Walking a forest in JAX: inside a transformation, on an accelerator, or on each shard of X."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxboost.data.matrix import Matrix, count_rows, to_device
from jaxboost.data.padding import padded_size
from jaxboost.kernels import choose_kernels, linear_maps
from jaxboost.kernels.forest import Forest
from jaxboost.kernels.interface import Kernels
from jaxboost.placement import Placement, mesh_of, row_axes, sharded_like
from jaxboost.pytrees import is_traced


def scores_in_jax(
    forest: Forest, matrix: Matrix, n_outputs: int, placement: Placement, n_jobs: int | None
) -> Float[Any, "k n"]:
    return _run(linear_maps.predict, (n_outputs,), forest, matrix, placement, n_jobs)


def leaves_in_jax(
    forest: Forest, matrix: Matrix, placement: Placement, n_jobs: int | None
) -> Int[Any, "trees n"]:
    return _run(_traverse, (), forest, matrix, placement, n_jobs)


def beside(X: Any, result: Any, placement: Placement) -> Array:
    """A result for each row of a JAX `X`: on the device that was used, or sharded as X is."""
    if placement.mesh is None:
        return placement.put(result)
    return jax.device_put(result, NamedSharding(X.sharding.mesh, PartitionSpec(row_axes(X))))


def _traverse(kernels: Kernels, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
    return kernels.traverse(*lax.stop_gradient((forest, matrix)))


def _run(
    walk: Callable[..., Array],
    options: tuple,
    forest: Forest,
    matrix: Matrix,
    placement: Placement,
    n_jobs: int | None,
) -> Any:
    forest = forest if is_traced(forest) else jax.device_get(forest)  # it may lie anywhere
    n, mesh = count_rows(matrix), mesh_of((matrix.values, forest))
    kernels = choose_kernels("auto" if mesh is None else "xla", n_jobs, placement.platform)
    if mesh is not None:
        axes = row_axes(matrix.values)
        matrix = matrix if isinstance(matrix.values, jax.Array) else to_device(matrix, n)
        return _walk_shards(walk, options, kernels, mesh, axes, forest, matrix)
    # Rows from the host are padded, so that each new number of them does not compile again.
    from_host = not isinstance(matrix.values, jax.Array) and not is_traced(forest)
    with placement.active():
        arrays = placement.put((forest, to_device(matrix, padded_size(n) if from_host else n)))
        result = _walk(walk, options, kernels, *arrays)
    return np.asarray(result)[:, :n] if from_host and not is_traced(result) else result[:, :n]


@jax.jit(static_argnums=(0, 1, 2))
def _walk(walk: Any, options: tuple, kernels: Kernels, forest: Forest, matrix: Matrix) -> Array:
    return walk(kernels, forest, matrix, *options)


@jax.jit(static_argnums=(0, 1, 2, 3, 4))
def _walk_shards(
    walk: Any, options: tuple, kernels: Kernels, mesh: Any, axes: Any, forest: Forest, X: Matrix
) -> Array:
    whole, by_row = PartitionSpec(), PartitionSpec(axes)
    return jax.shard_map(
        lambda forest, X, values: walk(kernels, forest, X._replace(values=values), *options),
        mesh=mesh,
        in_specs=(whole, whole, by_row),
        out_specs=PartitionSpec(None, axes),
        check_vma=False,
    )(forest, X._replace(values=None), sharded_like(X.values, X.values))
