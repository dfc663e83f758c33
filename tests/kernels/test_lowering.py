"""A whole jitted fit, lowered for accelerators that this machine need not have."""

import re

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.runtime.sorting import FEW_ROWS
from tests.support.tables import categorical, squared

PTX = "__gpu$xla.gpu.ptx"
TABLE = categorical()[0]
X, Y, Y3 = (jax.ShapeDtypeStruct((len(TABLE), *s), np.float32) for s in ((7,), (), (3,)))


def trace(kind, kernels):
    def fit(X, y):
        loss = jb.Loss(squared, n_outputs=y.shape[1] if y.ndim == 2 else None)
        X = TABLE if kind == "categorical" else X  # a data frame cannot be traced
        model = jb.fit(loss, X, y, evals={"train": (X, y)}, kernels=kernels, verbose=0)
        return model.forest, model.history

    return jax.jit(fit).trace(X, Y3 if kind == "vector" else Y)


def lower(traced, platform):
    """The program's text, and what it calls outside itself."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)
    return text, set(re.findall(r'custom_call @"?([^"(]+)', text))


@pytest.mark.parametrize("kind", ["scalar", "vector", "categorical"])
def test_the_portable_fit_stays_on_the_device(kind):
    traced = trace(kind, "xla")
    for platform, eigh in (("cuda", "cusolver_syevd_ffi"), ("tpu", "Eigh")):
        text, calls = lower(traced, platform)
        assert calls <= {eigh}
        assert ("xbf16>" in text) == (platform == "tpu")


def test_losses_and_metrics_that_sort_stay_on_the_device():
    """On a CPU, this many rows are sorted by Numba."""
    rows = np.arange(len(TABLE))
    assert len(rows) >= FEW_ROWS

    def fit(X):
        data = jb.Data(X, rows % 2, group=rows // 25)
        options = {"eval_metric": ["auc", "ndcg"], "kernels": "xla", "verbose": 0}
        return jb.fit("lambdarank", data, evals={"train": data}, **options).history

    traced = jax.jit(fit).trace(X)
    assert lower(traced, "cpu")[1]
    assert not lower(traced, "cuda")[1]
    assert not lower(traced, "tpu")[1]


def test_the_cuda_fit_stays_on_the_device_and_refuses_a_cpu():
    traced = trace("categorical", "cuda")
    text, calls = lower(traced, "cuda")
    assert calls == {PTX}
    assert set(re.findall(r"\.entry (\w+)", text)) == {"add_rows", "move_rows"}
    assert "atom.shared.add" in text
    # A call or a stack would mean that Numba's code was not inlined, and a barrier not reached.
    assert not re.search(r"\.func|\.local", " ".join(re.findall("kernel_data.*", text)))
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        lower(traced, "cpu")


def test_the_numba_kernels_refuse_another_platform():
    kernels = jb.kernels.choose_kernels("auto", platform="cpu")
    traced = jax.jit(lambda leaf, y: kernels.leaf_sums(leaf, (y[None],), 3)).trace(
        np.zeros(len(TABLE), np.int32), Y
    )
    with pytest.raises(ValueError, match="Pass kernels='xla'"):
        lower(traced, "cuda")
