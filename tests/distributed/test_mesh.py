"""Another device, two simulated devices and two processes give the model of one device."""

import pickle
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost import kernels
from jaxboost.kernels.cpu import CpuKernels
from jaxboost.runtime.devices import Placement, from_dlpack
from tests.support import mesh_runs
from tests.support.mesh_cases import FITS, Where, numbers
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


_, X, Y = numbers(50, 0)


def run(folder, roles, *arguments):
    """Each role's results."""
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.mesh_runs", role, folder / role, *arguments],
            cwd=ROOT,
        )
        for role in roles
    ]
    try:
        assert [child.wait(timeout=1800) for child in children] == [0] * len(roles)
    finally:
        for child in children:
            child.kill()
    return [pickle.loads((folder / role).read_bytes()) for role in roles]


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    return run(tmp_path_factory.mktemp("devices"), ["devices"])


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return run(tmp_path_factory.mktemp("processes"), ["0", "1"], str(port))


def verify(check, runs):
    results = [own[check.__name__] for own in runs]
    for result in results:
        assert not isinstance(result, str), result
    for name, expected in check(Where({})).items() if check in FITS else ():
        assert_allclose(results[0][name], expected, rtol=1e-3, atol=1e-3, err_msg=name)
        assert_array_equal(results[-1][name], results[0][name], err_msg=name)


@pytest.mark.parametrize("check", mesh_runs.ON_DEVICES)
def test_on_two_devices(check, devices):
    verify(check, devices)


@pytest.mark.parametrize("check", mesh_runs.IN_PROCESSES)
def test_in_two_processes(check, processes):
    verify(check, processes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu:99"}, "JAX has no device 'cpu:99'. It found"),
        ({"device": "abacus"}, "JAX has no device 'abacus'"),
        ({"device": 0}, "device must be a jax.Device or a name"),
        ({"mesh": "all"}, "mesh must be None or a"),
        ({"mesh": True, "device": "cpu"}, "Drop one of the two"),
        ({"mesh": True, "kernels": "numba"}, "kernels='numba' trains on one device"),
        ({"mesh": True, "booster": "gblinear"}, "booster='gblinear' trains on one device"),
    ],
)
def test_what_cannot_be_placed_is_refused(options, message):
    if options.get("mesh") is True:
        options = options | {"mesh": jax.make_mesh((1,), ("a",))}
    with pytest.raises(ValueError, match=message):
        jb.fit("squared", X, Y, verbose=0, **options)


def test_an_array_on_an_accelerator_is_never_read_by_the_host_kernels(monkeypatch):
    """The CPU stands in for one."""
    features, options = X.astype(np.float32), mesh_runs.PLAIN
    expected = jb.fit("squared", features, Y, evals={"v": (features, Y)}, **options)
    scores, leaves = expected.predict(features), expected.apply(features)

    for name, module in list(sys.modules.items()):
        if name.startswith("jaxboost") and hasattr(module, "stays_in_jax"):
            monkeypatch.setattr(module, "stays_in_jax", lambda a: isinstance(a, jax.Array))
    monkeypatch.setattr(Placement, "platform", "gpu")
    monkeypatch.delattr(kernels, "find_layout")
    monkeypatch.delattr(CpuKernels, "assign_bins")
    monkeypatch.delattr(jb.Model, "_host")
    there = jnp.asarray(features)
    model = jb.fit("squared", there, Y, evals={"v": (there, Y)}, **options)
    assert_allclose(model.history["v"]["loss"], expected.history["v"]["loss"], rtol=1e-4)
    for given, kind in (there, jax.Array), (features, np.ndarray):
        assert isinstance(model.predict(given), kind)
        assert_allclose(model.predict(given), scores, atol=1e-5)
        assert_array_equal(expected.apply(given), leaves)


class Foreign:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    ("first", "stays"), [(0, True), (2**40, False), (0.0, True), (2.0**30, False)]
)
def test_an_accelerator_array_keeps_its_64_bits(first, stays, monkeypatch):
    monkeypatch.setattr(
        "jaxboost.runtime.devices._DLPACK_CPU", None
    )  # the CPU passes for an accelerator
    values = first + np.arange(5)
    found = from_dlpack(Foreign(values))
    assert isinstance(found, jax.Array) == stays
    assert found.tolist() == values.tolist()


def test_an_array_that_speaks_only_dlpack_is_read_in_place():
    data = jb.Data(Foreign(X), Foreign(Y))
    assert np.shares_memory(data.features[0], X)
    assert_array_equal(data.y, Y)
