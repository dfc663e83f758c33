"""If XLA's call frame is not the one that we know, the portable kernels take over.

XLA cannot be changed here, so each case changes what jaxboost expects. It runs in a process of its
own, as the finding lasts for a process, and a wrong read would crash it.
"""

import ctypes
import pickle
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxboost as jb
from jaxboost.runtime import call_frame
from jaxboost.runtime.sorting import FEW_ROWS
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has the Numba kernels"),
]

X = np.random.default_rng(0).integers(20, size=(FEW_ROWS, 3)).astype(np.float32)
Y = X[:, 0] + X[:, 1] + np.random.default_rng(1).logistic(size=len(X)) * 4 > 20


def rebuild(name, gap_before=None, **kinds):
    fields = []
    for field, kind in getattr(call_frame, name)._fields_:
        fields += [("gap", ctypes.c_void_p)] * (field == gap_before)
        fields.append((field, kinds.get(field, kind)))
    setattr(call_frame, name, type(name, (ctypes.Structure,), {"_fields_": fields}))


def another_version():
    call_frame.MAJOR += 1


def another_request():
    call_frame.METADATA_REQUEST += 1


def shifted_frame():
    rebuild("Frame", gap_before="operands")


def shifted_buffer():
    """The handler registers, so this shows only once it is called."""
    rebuild("Buffer", gap_before="data")
    rebuild("Buffers", items=ctypes.POINTER(ctypes.POINTER(call_frame.Buffer)))
    rebuild("Frame", operands=call_frame.Buffers, results=call_frame.Buffers)


def train(kernels):
    """The metric sorts so many rows that it too would call Numba."""
    options = {"n_estimators": 3, "max_depth": 2, "step": "newton", "base_score": 0.0, "verbose": 0}
    return jb.fit(
        "logistic", X, Y, evals={"v": (X, Y)}, eval_metric="auc", kernels=kernels, **options
    )


def results(model):
    predictions = model.predict(X), model.predict(jnp.asarray(X)), jax.jit(model.predict)(X)
    return [*map(np.asarray, predictions), model.history["v"]["auc"]]


def try_everything():
    change, path = sys.argv[1:]
    globals()[change]()
    with pytest.raises(ValueError) as refusal:
        train("numba")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = train("auto")
    said = {(warning.category, str(warning.message)) for warning in caught}
    Path(path).write_bytes(pickle.dumps((str(refusal.value), said, results(model))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (another_version, "version of its interface, 0."),
        (another_request, "request"),
        (shifted_frame, "call frame"),
        (shifted_buffer, "buffer"),
    ],
)
def test_auto_warns_and_trains_and_numba_is_refused(change, cause, tmp_path):
    code = f"from {__name__} import try_everything; try_everything()"
    run_python(code, change.__name__, tmp_path / "results")
    refusal, said, found = pickle.loads((tmp_path / "results").read_bytes())
    ((category, warning),) = said
    assert category is RuntimeWarning
    assert "portable kernels" in warning and "Upgrade jaxboost" in warning
    assert "kernels='numba' cannot be used" in refusal and "kernels='auto'" in refusal
    for message in (warning, refusal):
        assert f"XLA has an unknown {cause}" in message and "with jaxlib " in message
    for ours, expected in zip(found, results(train("numba")), strict=True):
        assert_allclose(ours, expected, atol=1e-5)
