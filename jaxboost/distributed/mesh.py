"""Training on a mesh: where each row lies, and the kernels' passes on each shard.

Every shard has the same size, with its padding at its end. It holds whole groups, and rows of the
process that its device belongs to. The loop keeps its meaning on arrays of all the rows, and XLA
shares that work out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxboost.data.bins import Bins, Cells, Layout, Matrix, as_matrix, count_rows
from jaxboost.data.dataset import Data
from jaxboost.data.schema import Schema
from jaxboost.distributed.multihost import MultiHostData, find_multihost_layout
from jaxboost.kernels import cell_type, choose_kernels, count_category_words, fit_layout, sketch
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.objective.objective import Batch, Objective, by_position, row_identities
from jaxboost.runtime import devices
from jaxboost.runtime.arrays import AnyArray, is_traced, numpy_for, pad_rows, padded_size
from jaxboost.runtime.devices import AXIS, COLUMNS, ROWS, WHOLE, spans_processes
from jaxboost.runtime.wide import Wide
from jaxboost.tree.forest import Forest
from jaxboost.tree.protocol import Kernels


def along(axis: int | None) -> PartitionSpec:
    return WHOLE if axis is None else (ROWS, COLUMNS)[axis]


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

    target = NamedSharding(own_mesh(mesh), along(axis))
    tree = jax.tree.map(partial(devices.move, target=target), tree)
    return jax.tree.map(join, tree) if spans_processes(mesh) else tree


def spread_evenly(X: Shaped[Array, "n f"], mesh: Mesh) -> Shaped[Array, "m f"]:
    """A JAX array over this process's devices, in its own order."""
    mesh = own_mesh(mesh)
    X = pad_rows(X, len(X) + -len(X) % mesh.size, 0) if len(X) % mesh.size else X
    return jax.device_put(X, NamedSharding(mesh, ROWS))


@jax.jit(static_argnums=2)
def in_input_order(
    values: Shaped[Array, "... m"], place: Int[Any, " n"], mesh: Mesh
) -> Shaped[Array, "... n"]:
    """Sharded values, whole on every device."""
    return lax.with_sharding_constraint(values[..., place], NamedSharding(mesh, WHOLE))


@dataclass(frozen=True, eq=False)
class Shards:
    """Where the rows of one set lie."""

    mesh: Mesh
    size: int  # the rows of each shard, padding included
    place: Int[np.ndarray, " n"]  # each input row's position in the shards, taken end to end
    own_rows: range  # this process's input rows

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
        xp, real = numpy_for(values), self._source >= 0
        rows = np.where(real, self._source, len(self.place) - 1)
        values = xp.take(xp.asarray(values), rows, axis)
        return put_own(self.mesh, xp.where(real, values, 0) if pad_with_zero else values, axis)

    def arrange_columns(self, columns: Shaped[Any, "f own"]) -> Shaped[Array, "f m"]:
        """Shard columns that hold this process's rows, from the host or from its devices."""
        if isinstance(columns, np.ndarray):
            return put_own(self.mesh, columns.take(self._own_source, axis=1), 1)
        mesh = own_mesh(self.mesh)
        source = jax.device_put(self._own_source, NamedSharding(mesh, ROWS))
        return put_own(self.mesh, _take_by_column(columns, source, mesh), 1)

    def arrange_entries(self, row_start: Any, *entries: Any) -> tuple[np.ndarray, ...]:
        """This process's shards of its compressed rows, each counting its entries from zero."""
        source = self._own_source.reshape(-1, self.size)
        lengths = np.diff(row_start)[source] * (self._source >= 0).reshape(source.shape)
        starts = np.pad(lengths.cumsum(axis=1, dtype=np.int32), [(0, 0), (1, 0)])
        n_entries = padded_size(max(devices.gather(self.mesh, int(starts.max()))))
        shards = [np.zeros((len(source), n_entries), values.dtype) for values in entries]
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
        elif isinstance(values, jax.Array):
            values = self.arrange_columns(spread_evenly(values, self.mesh).T).T
        else:
            values = values[self._own_source]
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


@dataclass(frozen=True)
class ShardedKernels:
    """The `Kernels` that a round calls outside the grower. They see arrays of all rows."""

    local: Kernels  # those of one shard, which add up their sums over the mesh
    mesh: Mesh

    def on_shards(self, fn: Callable[..., Any], takes: tuple, gives: Any) -> Callable[..., Any]:
        fn = partial(fn, self.local)
        return jax.shard_map(fn, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def leaf_sums(
        self, leaf: Int[Array, " n"], values: tuple[Float[Array, "k n"], ...], n_nodes: int
    ) -> tuple[Float[Array, "nodes k"], ...]:
        add_up = partial(type(self.local).leaf_sums, n_nodes=n_nodes)
        return self.on_shards(add_up, (ROWS, COLUMNS), WHOLE)(leaf, values)

    def traverse(self, forest: Forest, matrix: Matrix) -> Int[Array, "trees n"]:
        takes = WHOLE, Matrix._make([ROWS, ROWS, ROWS, WHOLE])
        return self.on_shards(type(self.local).traverse, takes, COLUMNS)(forest, matrix)


def sharded_kernels(name: str, n_jobs: int | None, platform: str, mesh: Mesh) -> Any:
    name = "xla" if (name, platform) == ("auto", "cpu") else name
    local: Any = choose_kernels(name, n_jobs, platform)
    return ShardedKernels(replace(local, axis=AXIS), mesh)


def of_first_device(kernels: Kernels, values: Array) -> Array:
    """GPUs can round a metric differently, but must stop together."""
    if not isinstance(kernels, ShardedKernels):
        return values

    def of_first(_: Kernels, own: Array) -> Array:
        return lax.psum(jnp.where(lax.axis_index(AXIS) == 0, own, 0), AXIS)

    return kernels.on_shards(of_first, (WHOLE,), WHOLE)(values)


def keep_layout(kernels: Kernels, state: Any, result: Any) -> tuple[Any, Any]:
    """Scores stay sharded and all else whole, so that a round can take what the last one gave."""
    if not isinstance(kernels, ShardedKernels):
        return state, result
    whole, by_row = (NamedSharding(kernels.mesh, spec) for spec in (WHOLE, COLUMNS))
    layout = state._make([whole] * len(state))._replace(scores=by_row, eval_scores=by_row)
    return lax.with_sharding_constraint((state, result), (layout, whole))


def whole_rows(data: Data, mesh: Mesh | None) -> Data:
    """With its traced per-row arrays whole on every device, as the set-up reads them."""
    if mesh is None or devices.mesh_of(parts := data.per_row()) is None:
        return data
    return data.replace(**jax.tree.map(lambda a: put_own(mesh, a) if is_traced(a) else a, parts))


def make_sharded_bins(
    data: Data,
    X: Any,
    schema: Schema,
    max_bin: int | None,
    kernels: Any,
    threads: int,
    counted: Bool[np.ndarray, " n"] | None,
) -> Bins:
    """As `make_bins`. Rows are binned where they are, and then sent."""
    if isinstance(data, MultiHostData):
        layout = find_multihost_layout(data, max_bin, threads, counted)
    else:
        layout = sketch(X, schema, max_bin, threads, counted)
    layout, widest = fit_layout(layout)
    mesh, matrix, none = kernels.mesh, as_matrix(X, schema), np.zeros(0, np.int32)
    shards, dtype = shard_rows(data, mesh), cell_type(widest)
    if isinstance(matrix.values, jax.Array):
        matrix = matrix._replace(values=spread_evenly(matrix.values, mesh))
        own = replace(kernels, mesh=own_mesh(mesh))
        cells = Cells(_assign_evenly(own, matrix, layout, dtype), none, none)
    else:
        cells = CpuKernels(threads).assign_bins(matrix, layout, count_rows(matrix), dtype)
    if len(cells.row_start):
        ragged = (a.ravel() for a in shards.arrange_entries(cells.row_start, cells.entries))
        cells = Cells(put_own(mesh, cells.by_feature), *put_own(mesh, tuple(ragged), 0))
    else:
        cells = Cells(shards.arrange_columns(cells.by_feature), *put_own(mesh, (none, none)))
    return Bins(put_own(mesh, layout), cells, None, widest, count_category_words(schema))


@jax.jit(static_argnums=(0, 3))
def _assign_evenly(kernels: ShardedKernels, X: Matrix, layout: Layout, dtype: Any) -> Array:
    def assign(local: Kernels, X: Matrix, layout: Layout) -> AnyArray:
        return local.assign_bins(X, layout, count_rows(X), dtype).by_feature

    takes = Matrix._make([ROWS, WHOLE, WHOLE, WHOLE]), WHOLE
    return kernels.on_shards(assign, takes, COLUMNS)(X, layout)


def identify_shards(
    kernels: Any, bins: Bins, y: Float[Any, "n m"], data: Data
) -> UInt32[Any, " n"]:
    """`row_identities` in input order."""
    shards = shard_rows(data, kernels.mesh)
    identity = _identify(kernels, bins, shards.arrange(y))
    return numpy_for(identity).asarray(in_input_order(identity, shards.place, shards.mesh))


@jax.jit(static_argnums=0)
def _identify(kernels: ShardedKernels, bins: Bins, y: Array) -> Array:
    takes = bins.partition_spec(), ROWS
    return kernels.on_shards(lambda _, *own: row_identities(*own), takes, ROWS)(bins, y)


def with_rest_whole(tree: Any, mesh: Mesh, **sharded: Any) -> Any:
    """A dataclass or named tuple with these fields replaced, and the others on every device."""
    change = type(tree)._replace if isinstance(tree, tuple) else replace
    return change(put_own(mesh, change(tree, **dict.fromkeys(sharded))), **sharded)


def shard_objective(objective: Objective, shards: Shards) -> Objective:
    identity, sample, mesh = objective.identity, objective.sample, shards.mesh

    def shard(batch: Batch) -> Batch:
        if objective.scope == "row":
            return with_rest_whole(batch, mesh, inputs=jax.tree.map(shards.arrange, batch.inputs))
        if objective.scope == "all":
            return put_own(mesh, batch._replace(rows=shards.place))
        return _shard_groups(batch, shards)

    if sample is not None:
        objective = replace(objective, sample=numpy_for(sample).asarray(shards.place)[sample])
    return with_rest_whole(
        objective,
        mesh,
        batches=tuple(map(shard, objective.batches)),
        weight=shards.arrange(objective.weight, pad_with_zero=True),
        identity=shards.arrange(by_position(len(shards.place)) if identity is None else identity),
    )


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
