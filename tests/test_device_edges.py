"""Bin edges found in JAX are those found on the host, to the last bit."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.edges import find_layout, find_layout_on_device


def awkward_columns(n):
    rng = np.random.default_rng(n)
    normal = rng.normal(size=n)
    rare = np.zeros(n)
    rare[rng.choice(n, 12, replace=False)] = [*range(1, 12), np.nan]
    columns = [
        normal,
        np.where(rng.random(n) < 0.6, -0.0, normal),
        np.where(rng.random(n) < 0.1, np.nan, rng.zipf(1.3, n)),
        np.sign(normal) * 10.0 ** rng.uniform(-20, 38, n),
        1 + rng.integers(-40, 40, n) * 2.0**-24,  # neighbours in float32, around a power of two
        rng.choice([-np.inf, -1e30, -1e-9, 0.0, 2.0**-40, 1, 3e38, np.inf], n),
        rare,
        np.where(np.arange(n) % (n // 16) == 0, normal, 1),  # barely too many values for 16 bins
        np.arange(n) % 16,
        np.full(n, np.nan),
        np.full(n, -3),
    ]
    return np.stack(columns, axis=1).astype(np.float32)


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
