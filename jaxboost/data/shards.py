"""Laying a set's rows out over the devices of a mesh.

Every shard has the same size, with its padding at its end. It holds whole groups, and rows of the
process that its device belongs to.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int, Shaped

from jaxboost.data.dataset import Data
from jaxboost.data.matrix import Matrix
from jaxboost.data.padding import pad_rows, padded_size
from jaxboost.data.pooling import Pooled
from jaxboost.data.wide import Wide
from jaxboost.placement import AXIS, move
from jaxboost.processes import gather, spans_processes
from jaxboost.pytrees import is_traced


def along(axis: int | None) -> PartitionSpec:
    """The spec of an array whose rows lie along that axis, or that every device holds whole."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def own_mesh(mesh: Mesh) -> Mesh:
    return Mesh(np.array(mesh.local_devices), (AXIS,)) if spans_processes(mesh) else mesh


def put_own(mesh: Mesh, tree: Any, axis: int | None = None) -> Any:
    """Arrays on the mesh, from this process's shards of each, joined along `axis`; or whole."""

    def join(own: Array) -> Array:
        parts, shape = [shard.data for shard in own.addressable_shards], list(own.shape)
        if axis is not None:
            shape[axis] = shape[axis] // len(parts) * mesh.size
        sharding = NamedSharding(mesh, along(axis))
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, parts)

    tree = jax.tree.map(partial(move, target=NamedSharding(own_mesh(mesh), along(axis))), tree)
    return jax.tree.map(join, tree) if spans_processes(mesh) else tree


def spread_evenly(X: Shaped[Array, "n f"], mesh: Mesh) -> Shaped[Array, "m f"]:
    """A JAX array over this process's devices, in its own order."""
    mesh = own_mesh(mesh)
    X = pad_rows(X, len(X) + -len(X) % mesh.size, 0) if len(X) % mesh.size else X
    return jax.device_put(X, NamedSharding(mesh, along(0)))


@jax.jit(static_argnums=2)
def in_input_order(
    values: Shaped[Array, "... m"], place: Int[Any, " n"], mesh: Mesh
) -> Shaped[Array, "... n"]:
    """Sharded values, whole on every device."""
    return lax.with_sharding_constraint(values[..., place], NamedSharding(mesh, along(None)))


@dataclass(frozen=True, eq=False)
class Shards:
    """Where the rows of one set lie.

    Attributes:
        size: The rows of each shard, padding included.
        place: Each input row's position in the shards, taken end to end.
        own_rows: This process's input rows.
    """

    mesh: Mesh
    size: int
    place: Int[np.ndarray, " n"]
    own_rows: range

    @cached_property
    def own(self) -> Bool[np.ndarray, " shards"]:
        return np.array([d.process_index == jax.process_index() for d in self.mesh.devices])

    @cached_property
    def _source(self) -> Int[np.ndarray, " m"]:
        """The input row at each position of this process's shards, or -1."""
        source = np.full((self.mesh.size, self.size), -1, np.int32)
        source.ravel()[self.place] = np.arange(len(self.place))
        return source[self.own].ravel()

    @property
    def _own_source(self) -> Int[np.ndarray, " m"]:
        """The same, counted from this process's first row, which also stands for padding."""
        return np.maximum(self._source - self.own_rows.start, 0)

    def arrange(self, values: Any, axis: int = 0, pad_with_zero: bool = False) -> Array:
        """Shard the values of all input rows. Padding copies the last row, unless it is zero."""
        xp, real = jnp if is_traced(values) else np, self._source >= 0
        rows = np.where(real, self._source, len(self.place) - 1)
        values = xp.take(xp.asarray(values), rows, axis)
        return put_own(self.mesh, xp.where(real, values, 0) if pad_with_zero else values, axis)

    def arrange_columns(self, columns: Shaped[Any, "f own"]) -> Shaped[Array, "f m"]:
        """Shard columns that hold this process's rows, from the host or from its devices."""
        if isinstance(columns, np.ndarray):
            return put_own(self.mesh, columns.take(self._own_source, axis=1), 1)
        mesh = own_mesh(self.mesh)
        source = jax.device_put(self._own_source, NamedSharding(mesh, along(0)))
        return put_own(self.mesh, _take_by_column(columns, source, mesh), 1)

    def arrange_entries(self, row_start: Any, *entries: Any) -> tuple[np.ndarray, ...]:
        """This process's shards of its compressed rows, each counting its entries from zero."""
        source = self._own_source.reshape(-1, self.size)
        lengths = np.diff(row_start)[source] * (self._source >= 0).reshape(source.shape)
        starts = np.pad(lengths.cumsum(axis=1, dtype=np.int32), [(0, 0), (1, 0)])
        room = padded_size(max(gather(self.mesh, int(starts.max()))))
        shards = [np.zeros((len(source), room), values.dtype) for values in entries]
        for i, count in enumerate(starts[:, -1]):
            at = np.repeat(row_start[source[i]] - starts[i, :-1], lengths[i]) + np.arange(count)
            for shard, values in zip(shards, entries, strict=True):
                shard[i, :count] = values[at]
        return starts, *shards

    def arrange_matrix(self, matrix: Matrix) -> Matrix:
        """As `to_device`, for this process's rows. Each array holds its shards end to end."""
        values, row_start, columns, absent = matrix
        if len(row_start):
            row_start, values, columns = self.arrange_entries(row_start, values[0], columns)
        elif isinstance(values, np.ndarray):
            values = values[self._own_source]
        else:
            values = self.arrange_columns(spread_evenly(values, self.mesh).T).T
        if isinstance(values, np.ndarray):
            values = put_own(self.mesh, Wide.of(values) if values.itemsize > 4 else values, 0)
        indices = put_own(self.mesh, (row_start.ravel(), columns.ravel()), 0)
        return Matrix(values, *indices, put_own(self.mesh, absent))


@jax.jit(static_argnums=2)
def _take_by_column(columns: Array, source: Array, mesh: Mesh) -> Array:
    """One column at a time, as every device gets all of whatever is indexed."""

    def sharded(values: Array) -> Array:
        return lax.with_sharding_constraint(values, NamedSharding(mesh, along(values.ndim - 1)))

    return sharded(lax.map(lambda column: sharded(column[source]), sharded(columns)))


def shard_rows(data: Data, mesh: Mesh) -> Shards:
    if mesh not in data.shards:
        data.shards[mesh] = _share_out(data, mesh)
    return data.shards[mesh]


def _share_out(data: Data, mesh: Mesh) -> Shards:
    """Each process's groups, or rows, go to its devices in runs of nearly equal size."""
    counts = dict(enumerate(data.counts)) if isinstance(data, Pooled) else None
    owner = np.array([device.process_index for device in mesh.devices])
    shard, first, spans = np.empty(len(data), np.int32), 0, {}
    for process, count in (counts or {jax.process_index(): len(data)}).items():
        rows, devices = slice(first, first + count), np.flatnonzero(owner == process)
        unit = np.arange(count) if data.group is None else data.group[rows]
        sizes = np.bincount(unit)
        shard[rows] = devices[(2 * sizes.cumsum() - sizes)[unit] * len(devices) // (2 * count)]
        spans[process], first = range(first, first + count), first + count
    filled = np.bincount(shard, minlength=mesh.size)
    size, place = padded_size(int(np.max(filled))), np.empty(len(data), np.int32)
    place[np.argsort(shard, kind="stable")] = np.flatnonzero(np.arange(size) < filled[:, None])
    return Shards(mesh, size, place, spans[jax.process_index()])
