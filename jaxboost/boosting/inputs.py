"""Where a fit runs, and its features in the form that the loop reads there."""

import copy
import numbers
from dataclasses import replace
from typing import Any

import jax
import jax.core
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxboost.boosting.evaluation import naming_set
from jaxboost.config import Params
from jaxboost.data.bins import Bins, Matrix, as_matrix, to_device
from jaxboost.data.dataset import Data
from jaxboost.data.schema import Schema
from jaxboost.distributed.mesh import ShardedKernels, assign_shards, put_own, shard_rows
from jaxboost.distributed.multihost import (
    MultiHostData,
    find_multihost_layout,
    require_same,
    unite_schemas,
)
from jaxboost.kernels import choose_kernels, count_level_words, fit_layout, make_bins, sketch
from jaxboost.model.model import Model
from jaxboost.runtime.arrays import as_real, is_traced
from jaxboost.runtime.devices import AXIS, Placement, choose_placement, mesh_of, spans_processes
from jaxboost.runtime.threads import thread_count
from jaxboost.tree.approx import APPROX_FINE_BINS

_PER_ROW = ("y", "weight", "base_margin", "extras")

_OWN_CHOICE = ("verbose", "n_jobs")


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
    elif spans_processes(placement.mesh) and not isinstance(data, MultiHostData):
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
    if isinstance(data, MultiHostData):
        layout = find_multihost_layout(data, max_bin, threads)
    else:
        layout = sketch(X, schema, max_bin, threads)
    layout, widest = fit_layout(layout, max_bin or len(data) + 1)
    shards = shard_rows(data, kernels.mesh)
    arrays = assign_shards(as_matrix(X, schema), layout, widest, kernels, shards, threads)
    return Bins(*arrays, widest, count_level_words(schema))


def join_hosts(data: Data, evals: dict[str, Data], params: Params) -> tuple[Data, dict[str, Data]]:
    mesh, earlier = params.mesh, params.init_model
    plain = {
        name: value
        for name, value in vars(params).items()
        if isinstance(value, numbers.Number | str) or getattr(value, "shape", None) == ()
    }
    facts = {name: str(value) for name, value in plain.items() if name not in _OWN_CHOICE}
    require_same(mesh, facts | {"the names of evals": list(evals), "init_model": repr(earlier)})
    schema = earlier.spec.schema if isinstance(earlier, Model) else unite_schemas(data, mesh)
    data, pooled = MultiHostData(data, schema, mesh), {}
    for name, rows in evals.items():
        with naming_set(name):
            pooled[name] = MultiHostData(rows, schema, mesh)
    return data, pooled


def read_rates(given: Any, first_round: int, n_rounds: int, k: int) -> Float[Any, "rounds k"]:
    """A schedule counts the rounds of `init_model`; a list covers the new rounds alone."""
    if callable(given):
        rates = as_real([given(first_round + i) for i in range(n_rounds)]).reshape(
            n_rounds, -1 if n_rounds else 1
        )
    else:
        try:
            rates = as_real(None if isinstance(given, str) else given)
        except (TypeError, ValueError):
            rates = as_real(np.nan)
    if rates.ndim == 1 and len(rates) == n_rounds == k > 1:
        raise ValueError(
            f"learning_rate lists {k} rates, which could be for the rounds or for the outputs. "
            f"Give it the shape ({k}, 1) for rounds, or (1, {k}) for outputs."
        )
    if rates.ndim == 0 or (rates.ndim == 1 and len(rates) == n_rounds):
        rates = rates[..., None]
    if (
        rates.ndim > 2
        or rates.shape[-1] not in (1, k)
        or rates.shape[:-1] not in ((), (1,), (n_rounds,))
    ):
        raise ValueError(
            f"learning_rate has shape {rates.shape}. Give one number, one for each of the "
            f"{n_rounds} rounds, one for each of the {k} outputs, or an array ({n_rounds}, {k})."
        )
    if is_traced(rates):
        return rates * np.ones((n_rounds, k), rates.dtype)
    if not np.all(np.isfinite(rates) & (rates >= 0)):
        raise ValueError(f"learning_rate must be finite numbers, at least 0, not {given!r}.")
    return np.broadcast_to(rates, (n_rounds, k))
