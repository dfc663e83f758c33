"""Bin edges found in JAX are those found on the host, to the last bit."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.edges import find_layout, find_layout_on_device
from tests.support.tables import awkward_columns


@pytest.mark.parametrize(
    ("n", "max_bin", "absent", "dtype"),
    [
        (700, 16, 0.0, np.float32),
        (700, None, np.nan, np.float32),
        (700, 256, 0.0, np.float64),
        (140_000, 16, 0.0, np.float32),  # sampled
        (60_000, 40_000, 0.0, np.float32),  # rows times bins overflow 32 bits
    ],
)
def test_the_device_finds_the_edges_of_the_host(n, max_bin, absent, dtype):
    X = awkward_columns(n).astype(dtype)
    expected = find_layout(X, np.full(X.shape[1], -1), max_bin, absent, 2)
    with jax.enable_x64(dtype == np.float64):
        found = jax.device_get(find_layout_on_device(X, max_bin, np.float32(absent)))
    edges = np.asarray(found.edges)
    assert np.isinf(edges[found.start[-1] :]).all()
    for ours, theirs in zip(found._replace(edges=edges[: found.start[-1]]), expected, strict=True):
        assert_array_equal(ours, theirs)


def test_a_fit_on_traced_features_has_no_callback_and_the_same_trees():
    X = awkward_columns(700)
    y = np.sin(3 * X[:, 0]) + X[:, 1] + np.isnan(X[:, 2])

    def fit(X):
        return jb.fit("squared", X, y, n_estimators=3, max_depth=3, step="newton", verbose=0)

    traced = jax.jit(fit).trace(X)
    assert "callback" not in str(traced.jaxpr)
    assert_allclose(traced.lower().compile()(X).predict(X), fit(X).predict(X), atol=1e-5)
