"""Laying a set's rows out over the devices of a mesh.

Every shard has the same size, with its padding at its end. It holds whole groups, and rows of the
process that its device belongs to.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxboost.data.bins import Bins, Cells, Layout, Matrix, count_rows
from jaxboost.data.dataset import Data
from jaxboost.distributed.multihost import MultiHostData
from jaxboost.kernels import cell_type
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.objective.objective import Batch, Objective, by_position, row_identities
from jaxboost.runtime.arrays import is_traced, pad_rows, padded_size
from jaxboost.runtime.devices import AXIS, along, gather, move, spans_processes
from jaxboost.runtime.wide import Wide
from jaxboost.tree import approx
from jaxboost.tree.forest import Forest
from jaxboost.tree.grow import Task
from jaxboost.tree.grow import grow as grow_here
from jaxboost.tree.structure import TreeStructure

WHOLE, ROWS, COLUMNS = along(None), along(0), along(1)
CELLS = Cells(COLUMNS, ROWS, ROWS)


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
    counts = dict(enumerate(data.counts)) if isinstance(data, MultiHostData) else None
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


def spec_of(bins: Bins) -> Bins:
    return replace(bins, layout=WHOLE, cells=CELLS, index=ROWS)


@dataclass(frozen=True)
class ShardedKernels:
    """The passes that a round makes outside the grower. They take and give arrays of all rows.

    Attributes:
        local: The kernels of one shard, which add up their sums over the mesh.
    """

    local: Any
    mesh: Mesh

    def on_shards(self, fn: Callable[..., Any], takes: tuple, gives: Any) -> Callable[..., Any]:
        return jax.shard_map(fn, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        return self.on_shards(
            lambda *arrays: self.local.leaf_sums(*arrays, n_nodes), (ROWS, COLUMNS), WHOLE
        )(leaf, values)

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        takes = WHOLE, Matrix(ROWS, ROWS, ROWS, WHOLE)
        return self.on_shards(self.local.traverse, takes, COLUMNS)(forest, matrix)


def grow_sharded(kernels: Any, task: Task) -> tuple[TreeStructure, Int[Array, " n"]]:
    """Every shard grows the same tree, from histograms of all the rows."""
    if not isinstance(kernels, ShardedKernels):
        return grow_here(kernels, task)
    specs: Any = dict.fromkeys(Task._fields, WHOLE)
    takes = Task(
        **specs | {"bins": spec_of(task.bins), "g": COLUMNS, "h": COLUMNS, "sampled": ROWS}
    )
    return kernels.on_shards(partial(grow_here, kernels.local), (takes,), (WHOLE, ROWS))(task)


def propose_sharded_bins(fine: Bins, h: Float[Array, " n"], max_bin: int, kernels: Any) -> Bins:
    if not isinstance(kernels, ShardedKernels):
        return approx.propose_bins(fine, h, max_bin, kernels)
    return kernels.on_shards(
        lambda *own: approx.propose_bins(*own, max_bin, kernels.local),
        (spec_of(fine), ROWS),
        replace(spec_of(fine), widest=approx.coarse_width(fine, max_bin)),
    )(fine, h)


def assign_shards(
    matrix: Matrix,
    layout: Layout,
    widest: int,
    kernels: ShardedKernels,
    shards: Shards,
    threads: int,
) -> tuple[Layout, Cells, Any]:
    """The arrays of `Bins` on the mesh. Rows are binned where they are, and then sent."""
    mesh, dtype, none = shards.mesh, cell_type(widest), np.zeros(0, np.int32)
    if isinstance(matrix.values, jax.Array):
        X = matrix._replace(values=spread_evenly(matrix.values, mesh))
        own = replace(kernels, mesh=own_mesh(mesh))
        cells = Cells(_assign_evenly(own, X, layout, dtype), none, none)
    else:
        cells = CpuKernels(threads).assign_bins(matrix, layout, count_rows(matrix), dtype)
    if len(cells.row_start):
        ragged = shards.arrange_entries(cells.row_start, cells.entries)
        cells = Cells(
            put_own(mesh, cells.by_feature), *(put_own(mesh, a.ravel(), 0) for a in ragged)
        )
    else:
        cells = Cells(shards.arrange_columns(cells.by_feature), *put_own(mesh, (none, none)))
    layout = put_own(mesh, layout)
    return layout, cells, _index(kernels, layout, cells)


@jax.jit(static_argnums=(0, 3))
def _assign_evenly(kernels: ShardedKernels, X: Matrix, layout: Layout, dtype: Any) -> Array:
    def assign(X: Matrix, layout: Layout) -> Array:
        return kernels.local.assign_bins(X, layout, len(X.values), dtype).by_feature

    return kernels.on_shards(assign, (Matrix(ROWS, WHOLE, WHOLE, WHOLE), WHOLE), COLUMNS)(X, layout)


@jax.jit(static_argnums=0)
def _index(kernels: ShardedKernels, layout: Layout, cells: Cells) -> Any:
    index = partial(kernels.local.index, n_real=0)  # the portable kernels have no use for it
    return kernels.on_shards(index, (WHOLE, CELLS), ROWS)(layout, cells)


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


def with_rest_whole(tree: Any, mesh: Mesh, **sharded: Any) -> Any:
    """A dataclass or named tuple with these fields replaced, and the others on every device."""
    change = type(tree)._replace if isinstance(tree, tuple) else replace
    return change(put_own(mesh, change(tree, **dict.fromkeys(sharded))), **sharded)


def shard_objective(objective: Objective, shards: Shards) -> Objective:
    identity, sample = objective.identity, objective.sample
    if identity is None:
        identity = by_position(len(shards.place))
    if sample is not None:
        sample = (jax.numpy if is_traced(sample) else np).asarray(shards.place)[sample]
    shard_batch = {"row": _shard_row_batch, "group": _shard_groups, "all": _gather_all}[
        objective.scope
    ]
    return with_rest_whole(
        replace(objective, sample=sample),
        shards.mesh,
        batches=tuple(shard_batch(batch, shards) for batch in objective.batches),
        weight=shards.arrange(objective.weight, pad_with_zero=True),
        identity=shards.arrange(identity),
    )


def _shard_row_batch(batch: Batch, shards: Shards) -> Batch:
    return with_rest_whole(batch, shards.mesh, inputs=jax.tree.map(shards.arrange, batch.inputs))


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
    return with_rest_whole(batch, shards.mesh, inputs=inputs, rows=rows, real=real)
