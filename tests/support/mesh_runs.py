"""The programs that `test_mesh.py` starts, as simulated devices must be asked for before JAX runs.

    python -m tests.support.mesh_runs devices RESULTS [CHECK ...]
    python -m tests.support.mesh_runs 0|1 RESULTS PORT [CHECK ...]

Each check's result, or its traceback, is pickled to RESULTS.
"""

import pickle
import re
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import jaxboost as jb
from jaxboost.boosting.fit import _CHUNK_ROUNDS, _run_chunk
from jaxboost.data.edges import find_layout
from jaxboost.data.schema import Schema
from jaxboost.distributed import multihost
from jaxboost.distributed.mesh import ROWS, WHOLE, ShardedKernels, of_first_device
from jaxboost.distributed.multihost import MultiHostData
from jaxboost.runtime.devices import choose_placement
from tests.support.mesh_cases import (
    SMALL,
    N,
    Where,
    groups,
    numbers,
    sparse_vectors,
    table,
    whole_set,
)
from tests.support.tables import awkward_columns

PLAIN = SMALL | {"step": "newton"}


def sharded(array, mesh):
    return jax.device_put(array.astype(np.float32), NamedSharding(mesh, PartitionSpec("a")))


def compiled_chunk(training):
    problem = training.problem
    rates = np.zeros((_CHUNK_ROUNDS, len(training.intercept)), np.float32)
    arguments = problem, training.state, rates, np.int32(2)
    return _run_chunk._jitted.lower(*arguments).compile(), arguments


def most_sent(program):
    """The size of the largest array that passes between devices, and the operations used."""
    pattern = r"= (.*?) (all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    found = re.findall(pattern, program.as_text())
    sizes = [s for types, _ in found for s in re.findall(r"\[([\d,]+)\]", types)]
    return max(np.prod(list(map(int, s.split(",")))) for s in sizes), {name for _, name in found}


def second_device(where):
    _, X, y = numbers(N, 0)
    first, second = jax.devices()
    data = jb.Data(X, y)
    options = PLAIN | {"evals": {"v": (jnp.asarray(X), y)}}
    expected = jb.fit("squared", data, **options)
    assert_array_equal(
        jb.fit("squared", data, device=second, **options).predict(X), expected.predict(X)
    )

    there = jax.device_put(X.astype(np.float32), second)
    with jax.default_device(second):
        by_default = jb.init("squared", data, **options)
    named, following = (
        jb.init("squared", data, device="cpu:1", **options),
        jb.init("squared", there, y, **options),
    )
    for training in by_default, named, following:
        arrays = jax.tree.leaves((training.problem, training.state))
        assert {array.device for array in arrays} == {second}
    program, arguments = compiled_chunk(named)
    arguments = jax.device_put(arguments, second)
    with jax.transfer_guard("disallow"):
        assert program(*arguments)[0].scores.block_until_ready().device == second
    assert expected.predict(there).device == second
    assert expected.apply(there, device="cpu").device == first
    estimator = clone(jb.Regressor(device=second, **PLAIN))
    assert estimator.device is second
    estimator.fit(X, y, eval_set=list(options["evals"].values()))
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(X), expected.predict(X))


def sharded_input(where):
    """Enough rows for the safeguards to take a sample, under a mesh that JAX applies to all."""
    mesh, (_, X, y) = where.options["mesh"], numbers(100_000, 5)
    X, options = X.astype(np.float32), SMALL | {"subsample": 0.5, "base_score": 0.0}
    expected = jb.fit("huber", X, y, evals={"v": (X[:N], y[:N])}, **options)
    on_mesh = sharded(X, mesh)
    options["evals"] = {"v": (sharded(X[:N], mesh), y[:N])}
    with jax.set_mesh(mesh):
        before = _run_chunk._jitted._cache_size()
        model = jb.fit("huber", on_mesh, sharded(y, mesh), **options)
        assert _run_chunk._jitted._cache_size() == before + 1
        predictions = model.predict(on_mesh)
    assert predictions.sharding.is_equivalent_to(on_mesh.sharding, 1)
    assert_allclose(predictions, expected.predict(X), atol=1e-4)
    assert_allclose(model.history["v"]["loss"], expected.history["v"]["loss"], rtol=1e-4)

    size, operations = most_sent(compiled_chunk(jb.init("huber", on_mesh, y, **options))[0])
    assert operations == {"all-reduce"}
    assert size < len(X) // 2


def groups_stay_on_their_shards(where):
    _, X, y = numbers(100_000, 6)
    options = PLAIN | where.options | {"group": np.arange(len(y)) % 20_011, "base_score": 0.0}
    size, operations = most_sent(compiled_chunk(jb.init("listwise", X, y > 0, **options))[0])
    assert operations == {"all-reduce"}
    assert size < len(X) // 2


def jit_and_grad(where):
    mesh, (_, X, y) = where.options["mesh"], numbers(N, 7)

    def error(scale, X, y, **options):
        model = jb.fit("squared", X, scale * y, reg_lambda=20 * scale, **PLAIN, **options)
        return jnp.mean((model.predict(X) - y) ** 2)

    run = jax.jit(jax.value_and_grad(error), static_argnames="mesh")
    on_mesh = sharded(X, mesh), sharded(y, mesh)
    low, high = (error(scale, X.astype(np.float32), y) for scale in (0.499, 0.501))
    assert_allclose(
        run(0.5, *on_mesh, mesh=mesh), ((low + high) / 2, (high - low) / 0.002), rtol=5e-3
    )
    with pytest.raises(ValueError, match="Pass mesh="):
        run(0.5, *on_mesh)


def devices_that_round_apart_stop_together(where):
    kernels = ShardedKernels(None, choose_placement([None], **where.options).mesh)
    apart = kernels.on_shards(lambda _, own: own, (ROWS,), WHOLE)(jnp.array([[1.0], [2.0]]))

    def on_each(values):
        return [shard.data.item() for shard in values.addressable_shards]

    assert on_each(apart) == [1, 2]
    assert on_each(jax.jit(partial(of_first_device, kernels))(apart)) == [1, 1]
    assert (
        jax.jit(jax.grad(lambda values: 3 * of_first_device(kernels, values).sum()))(jnp.ones(1))
        == 3
    )


def link_with_extras(where):
    _, X, y = numbers(N, 8)
    loss = jb.Loss(jb.losses.squared.fn, link=lambda raw, size: raw * size)
    model = jb.fit(loss, X, y, extras={"size": y}, **PLAIN)
    predictions = model.predict(sharded(X, where.options["mesh"]), extras={"size": y})
    assert_allclose(predictions, y * model.predict_raw(X), atol=1e-5)


def wrappers(where):
    _, X, y = numbers(N, 8)
    options = PLAIN | {"cv": 2}
    assert_allclose(
        jb.cv("squared", X, y, **options, **where.options).predictions,
        jb.cv("squared", X, y, **options).predictions,
        atol=1e-4,
    )
    model = jb.fit("squared", X, y, **PLAIN)
    again = jb.refit(model, "squared", (X, 2 * y), **where.options)
    assert_allclose(again.predict(X), 2 * model.predict(X), atol=1e-4)
    training, rounds = jb.init("squared", X, y, **PLAIN, **where.options), []
    for _ in range(model.n_rounds):
        training, outcome = jb.step(training)
        rounds.append(outcome)
    assert_allclose(training.scores, model.predict(X), atol=1e-4)
    assert_allclose(training.model(rounds).predict(X), model.predict(X), atol=1e-4)


def pooled_bins(where):
    """A sampled table on the host and on devices, and a sparse one, in several batches."""
    X, schema = awkward_columns(140_000), Schema(11)
    rows = slice(100_000) if where.process == 0 else slice(100_000, None)
    few = sparse.csr_array(np.where(np.abs(X) > 1, X, 0))
    multihost._BATCH_CELLS = 1 << 19
    for whole, part in (X, X[rows]), (X, where.to_devices(X[rows])), (few, few[rows]):
        data = MultiHostData(jb.Data(part), schema, where.options["mesh"])
        found = multihost.find_multihost_layout(data, 16, 1, None)
        for ours, theirs in zip(
            found, find_layout(whole, schema.n_categories, 16, 0.0, 1), strict=True
        ):
            assert_array_equal(ours, theirs)


def disagreements(where):
    """Every process raises, so none hangs."""
    (_, X, y), second = numbers(20, 0), where.process == 1

    def refused(message, X=X, y=y, kind=ValueError, **options):
        with pytest.raises(kind, match=message):
            jb.fit("squared", X, y, **SMALL | where.options | options)

    refused("group 'both' has rows in processes", group=["both"] + [str(second)] * 19)
    refused("agree on the number of columns", X[:, : 2 + second])
    refused("agree on the shape of weight", weight=np.ones(20) if second else None)
    refused("agree on n_estimators", n_estimators=1 + second)
    refused(
        "'c' of X holds text or categories in one", pd.DataFrame({"c": ["a" if second else 1] * 20})
    )
    refused(
        "weight is -1",
        weight=np.full(20, 1 - 2 * second),
        kind=ValueError if second else RuntimeError,
    )
    refused("Row 23", y=np.where(second & (np.arange(20) == 3), np.nan, y))
    with pytest.raises(ValueError, match="Only fit and init"):
        jb.cv("squared", X, y, **where.options)
    with pytest.raises(ValueError, match="cannot span processes"):
        jb.Classifier(**where.options).fit(X, y > 0)
    with pytest.raises(TypeError, match=r"cannot run inside jax\.jit"):
        jax.jit(lambda y: jb.fit("squared", X, y, **where.options))(y)


# Each process has two devices, so the fits that run there are not repeated in one process.
ON_DEVICES = [
    whole_set,
    second_device,
    sharded_input,
    groups_stay_on_their_shards,
    jit_and_grad,
    wrappers,
    devices_that_round_apart_stop_together,
    link_with_extras,
]
IN_PROCESSES = [table, sparse_vectors, groups, pooled_bins, disagreements]


def main(role, path, *names):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    if role == "devices":
        checks, where = ON_DEVICES, Where({"mesh": jax.make_mesh((2, 1), ("a", "b"))})
    else:
        address, *names = f"127.0.0.1:{names[0]}", *names[1:]
        jax.distributed.initialize(
            address,
            2,
            int(role),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        devices = np.array(jax.devices())[[2, 0, 3, 1]]  # a process's devices need not be adjacent
        to_devices = partial(sharded, mesh=Mesh(np.array(jax.local_devices()), ("a",)))
        checks, where = IN_PROCESSES, Where({"mesh": Mesh(devices, ("a",))}, int(role), to_devices)
    warnings.simplefilter("error")
    results = {}
    for check in (check for check in checks if not names or check.__name__ in names):
        try:
            results[check.__name__] = check(where)
        except (Exception, pytest.fail.Exception):
            results[check.__name__] = traceback.format_exc()
    Path(path).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
