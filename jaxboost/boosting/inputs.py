"""Where a fit runs, and its features in the form that the loop reads there."""

import copy
from dataclasses import replace
from typing import Any

import jax
import jax.core
from jax import lax

from jaxboost.config import Params
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Data
from jaxboost.data.matrix import Matrix, as_matrix, to_device
from jaxboost.data.pooled_edges import find_pooled_layout
from jaxboost.data.pooling import Pooled
from jaxboost.data.schema import Schema
from jaxboost.data.shards import put_own, shard_rows
from jaxboost.kernels import choose_kernels
from jaxboost.kernels.sharded import ShardedKernels
from jaxboost.native import thread_count
from jaxboost.placement import AXIS, Placement, choose_placement, mesh_of
from jaxboost.processes import spans_processes
from jaxboost.pytrees import is_traced
from jaxboost.tree.approx import APPROX_FINE_BINS
from jaxboost.tree.binning import count_level_words, fit_layout, make_bins, sketch
from jaxboost.tree.sharded import assign_shards

_PER_ROW = ("y", "weight", "base_margin", "extras")


def place_fit(data: Data, evals: dict[str, Data], params: Params) -> Placement:
    sets = [data, *evals.values()]
    placement = choose_placement([rows.X for rows in sets], params.device, params.mesh)
    if placement.mesh is None:
        traced = [a for a in jax.tree.leaves([_arrays(rows) for rows in sets]) if is_traced(a)]
        if getattr(mesh_of(traced), "explicit_axes", ()):
            raise ValueError(
                "A traced array that is sharded does not name its devices. Pass mesh=."
            )
    elif params.booster == "gblinear":
        if params.mesh is not None:
            raise ValueError("booster='gblinear' trains on one device. Drop mesh=.")
        return Placement(placement.device)
    elif params.kernels == "numba":
        raise ValueError("kernels='numba' trains on one device. With a mesh, use kernels='auto'.")
    elif spans_processes(placement.mesh) and not isinstance(data, Pooled):
        raise ValueError(
            "Only fit and init take a mesh that spans processes. Give this call a mesh of "
            "jax.local_devices(), and all the rows."
        )
    return placement


def _arrays(rows: Data) -> list[Any]:
    return [rows.X if isinstance(rows.X, jax.Array) else None, *(vars(rows)[k] for k in _PER_ROW)]


def whole_rows(data: Data, placement: Placement) -> Data:
    """With its traced per-row arrays whole on every device, as the set-up reads them."""
    parts = {name: vars(data)[name] for name in _PER_ROW}
    if placement.mesh is None or mesh_of(parts) is None:
        return data
    whole, mesh = copy.copy(data), placement.mesh
    vars(whole).update(jax.tree.map(lambda a: put_own(mesh, a) if is_traced(a) else a, parts))
    return whole


def kernels_for(params: Params, placement: Placement) -> Any:
    if placement.mesh is None:
        return choose_kernels(params.kernels, params.n_jobs, placement.platform)
    name = "xla" if (params.kernels, placement.platform) == ("auto", "cpu") else params.kernels
    local: Any = choose_kernels(name, params.n_jobs, placement.platform)
    return ShardedKernels(replace(local, axis=AXIS), placement.mesh)


def features_to_walk(rows: Data, schema: Schema, placement: Placement) -> Matrix:
    """A set's features, for trees that are not grown on them."""
    matrix = as_matrix(placement.take(rows.aligned(schema)), schema)
    if placement.mesh is None:
        return to_device(matrix, rows.padded_rows)
    return shard_rows(rows, placement.mesh).arrange_matrix(matrix)


def training_bins(
    data: Data, schema: Schema, params: Params, kernels: Any, placement: Placement
) -> Bins:
    max_bin = {
        "hist": params.max_bin,
        "approx": max(params.max_bin, APPROX_FINE_BINS),
        "exact": None,
    }[params.tree_method]
    key = max_bin, type(getattr(kernels, "local", kernels)), schema, data.padded_rows, placement
    if key in data.bins:
        return data.bins[key]
    X = data.features[0] if params.init_model is None else data.aligned(schema)

    def make(X: Any) -> Bins:
        X, threads = placement.take(X), thread_count(params.n_jobs)
        if placement.mesh is None:
            return make_bins(X, schema, max_bin, kernels, threads, data.padded_rows)
        return _sharded_bins(data, X, schema, max_bin, kernels, threads)

    if is_traced(X):
        return make(lax.stop_gradient(X))
    with jax.core.eval_context():  # so that what is kept belongs to no transformation
        data.bins[key] = make(X)
    return data.bins[key]


def _sharded_bins(
    data: Data, X: Any, schema: Schema, max_bin: int | None, kernels: ShardedKernels, threads: int
) -> Bins:
    if isinstance(data, Pooled):
        layout = find_pooled_layout(data, max_bin, threads)
    else:
        layout = sketch(X, schema, max_bin, threads)
    layout, widest = fit_layout(layout, max_bin or len(data) + 1)
    shards = shard_rows(data, kernels.mesh)
    arrays = assign_shards(as_matrix(X, schema), layout, widest, kernels, shards, threads)
    return Bins(*arrays, widest, count_level_words(schema))
