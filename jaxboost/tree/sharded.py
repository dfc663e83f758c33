"""Binning and growing on each shard of a mesh. `grow` and `propose_bins` also serve one device."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.data.bins import Bins, Cells, Layout
from jaxboost.data.matrix import Matrix, count_rows
from jaxboost.data.shards import Shards, own_mesh, put_own, spread_evenly
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.kernels.sharded import CELLS, COLUMNS, ROWS, WHOLE, ShardedKernels, spec_of
from jaxboost.tree import approx
from jaxboost.tree.binning import cell_type
from jaxboost.tree.grow import Task
from jaxboost.tree.grow import grow as grow_here
from jaxboost.tree.shape import Shape


def grow(kernels: Any, task: Task) -> tuple[Shape, Int[Array, " n"]]:
    """Every shard grows the same tree, from histograms of all the rows."""
    if not isinstance(kernels, ShardedKernels):
        return grow_here(kernels, task)
    specs: Any = dict.fromkeys(Task._fields, WHOLE)
    takes = Task(
        **specs | {"bins": spec_of(task.bins), "g": COLUMNS, "h": COLUMNS, "sampled": ROWS}
    )
    return kernels.on_shards(partial(grow_here, kernels.local), (takes,), (WHOLE, ROWS))(task)


def propose_bins(fine: Bins, h: Float[Array, " n"], max_bin: int, kernels: Any) -> Bins:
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
