"""The arguments of a fit: reading them, where they run, and the features as a round reads them."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxboost.boosting.evaluation import naming_set, read_evals
from jaxboost.boosting.linear import DesignMatrix, make_design_matrix, measure_columns
from jaxboost.boosting.training import Setup
from jaxboost.boosting.validation import check_extras_are_used, check_linear
from jaxboost.config import Params, read_params
from jaxboost.data.bins import Bins, Matrix, as_matrix, to_device
from jaxboost.data.dataset import Data, as_training_data
from jaxboost.data.floats import checksum
from jaxboost.data.schema import Schema
from jaxboost.distributed import multihost
from jaxboost.distributed.mesh import make_sharded_bins, shard_rows
from jaxboost.distributed.multihost import MultiHostData, require_same, unite_schemas
from jaxboost.kernels import make_bins
from jaxboost.losses import Loss, as_loss
from jaxboost.model.model import Model
from jaxboost.runtime.arrays import as_real, is_traced, outside_transformations, pad_rows
from jaxboost.runtime.devices import Placement, choose_placement, mesh_of, spans_processes
from jaxboost.runtime.threads import thread_count
from jaxboost.tree.approx import APPROX_FINE_BINS
from jaxboost.tree.structure import FixedSplits

DATA_ARGUMENTS = ("weight", "base_margin", "extras", "group", "missing")
_OWN_CHOICE = ("verbose", "n_jobs")


def read_arguments(
    loss: Any, X: Any, y: Any, evals: Any, **arguments: Any
) -> tuple[Loss, Data, dict[str, Data], Params]:
    """From the arguments of `fit` to those of `init`."""
    parts = {name: arguments.pop(name, None) for name in DATA_ARGUMENTS}
    loss, params = as_loss(loss), read_params(arguments)
    with multihost.together(params.mesh):
        data = as_training_data(X, y, **parts)
        if parts["extras"]:
            check_extras_are_used(loss, data, params)
        sets = read_evals(evals)
    if spans_processes(params.mesh):
        data, sets = _join_hosts(data, sets, params)
    return loss, data, sets, params


def place_fit(data: Data, evals: dict[str, Data], params: Params) -> Placement:
    sets = [data, *evals.values()]
    placement = choose_placement([rows.X for rows in sets], params.device, params.mesh)
    if placement.mesh is None:
        arrays = [(isinstance(rows.X, jax.Array) and rows.X, rows.per_row()) for rows in sets]
        traced = [array for array in jax.tree.leaves(arrays) if is_traced(array)]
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
    elif not isinstance(data, MultiHostData):
        multihost.require_one_process(placement.mesh)
    return placement


def features_to_walk(rows: Data, schema: Schema, placement: Placement) -> Matrix:
    """A set's features, for trees that are not grown on them."""
    matrix = as_matrix(placement.take(rows.aligned(schema)), schema)
    if placement.mesh is None:
        return to_device(matrix, rows.padded_rows)
    return shard_rows(rows, placement.mesh).arrange_matrix(matrix)


def training_features(
    setup: Setup, data: Data, kernels: Any, fixed: Model | None
) -> Bins | FixedSplits | DesignMatrix:
    schema, params, placement = setup.spec.schema, setup.params, setup.placement
    if params.booster == "gblinear":
        check_linear(schema, params)
        X = data.features[0] if params.init_model is None else data.aligned(schema)
        return make_design_matrix(X, measure_columns(X, data.weight), data.padded_rows)
    if fixed is None:
        return _training_bins(setup, data, kernels)
    forest = fixed.forest
    mean = len(forest.nodes.left) // max(len(forest.root), 1)
    most = max(fixed.max_nodes, mean, 1) if is_traced(forest) else int(forest.size.max(initial=1))
    return FixedSplits(placement.put(forest), features_to_walk(data, schema, placement), most)


def _training_bins(setup: Setup, data: Data, kernels: Any) -> Bins:
    schema, params, placement = setup.spec.schema, setup.params, setup.placement
    fine = max(params.max_bin, APPROX_FINE_BINS)
    max_bin = {"hist": params.max_bin, "approx": fine, "exact": None}[params.tree_method]
    key = max_bin, type(getattr(kernels, "local", kernels)), schema, data.padded_rows, placement
    X = data.features[0] if params.init_model is None else data.aligned(schema)
    # Exact splits pass over empty bins, and can route any row only if its value has one.
    counted = None if max_bin is None else data.counted

    def make(X: Any) -> Bins:
        X, threads = placement.take(X), thread_count(params.n_jobs)
        if placement.mesh is None:
            return make_bins(X, schema, max_bin, kernels, threads, data.padded_rows, counted)
        return make_sharded_bins(data, X, schema, max_bin, kernels, threads, counted)

    if is_traced(X):
        return make(lax.stop_gradient(X))
    stamp = checksum(counted), checksum(X) if data.may_have_changed else None
    with outside_transformations():
        return data.bins.get_or_make(key, stamp, lambda: make(X))


def sampling_ids(data: Data, params: Params) -> Int[np.ndarray, " padded"] | None:
    """What `subsample` draws each row by: its group's rank, or its own, among those that count."""
    ids = data.group
    if params.subsample is not None and (counted := data.counted) is not None:
        ids = np.arange(len(data)) if ids is None else ids
        ids = (np.cumsum(np.bincount(ids, counted) > 0, dtype=np.int32) - 1)[ids]
    return None if ids is None else pad_rows(ids, data.padded_rows)


def _join_hosts(data: Data, evals: dict[str, Data], params: Params) -> tuple[Data, dict[str, Data]]:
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
        rates = as_real([given(first_round + i) for i in range(n_rounds)])
        rates = rates.reshape(n_rounds, -1 if n_rounds else 1)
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
    if rates.shape[-1] not in (1, k) or rates.shape[:-1] not in ((), (1,), (n_rounds,)):
        raise ValueError(
            f"learning_rate has shape {rates.shape}. Give one number, one for each of the "
            f"{n_rounds} rounds, one for each of the {k} outputs, or an array ({n_rounds}, {k})."
        )
    if is_traced(rates):
        return rates * np.ones((n_rounds, k), rates.dtype)
    if not np.all(np.isfinite(rates) & (rates >= 0)):
        raise ValueError(f"learning_rate must be finite numbers, at least 0, not {given!r}.")
    if np.any(rates >= 2):
        raise ValueError(
            f"learning_rate must be below 2, not {np.max(rates):g}: such a step lands at least as "
            "far beyond the minimum as it started before it, so training cannot converge. Use 1 "
            "for full steps, or less."
        )
    return np.broadcast_to(rates, (n_rounds, k))
