"""Each way to sort, against NumPy's stable sort."""

import jax
import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxboost.runtime import sorting
from jaxboost.runtime.sorting import argsort, sort_by

MANY = 50_000  # enough for the kernels, and for several threads


@pytest.mark.parametrize("x64", [False, True])
def test_argsort_is_numpys_stable_sort(x64, monkeypatch):
    monkeypatch.setattr(sorting, "thread_count", lambda _: 3)
    rng = np.random.default_rng(0)
    real, whole = (np.float64, np.int64) if x64 else (np.float32, np.int32)
    odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1 + 1e-12], MANY)
    values = np.where(rng.random(MANY) < 0.5, odd, rng.normal(size=MANY)).astype(real)
    ids = rng.integers(-3, 3, MANY, whole) * (np.iinfo(whole).max // 3)
    with jax.enable_x64(x64):
        for n in (MANY, 100):
            found = jax.jit(argsort)(ids[:n], values[:n])
            np.testing.assert_array_equal(found, np.lexsort((values[:n], ids[:n])))
        lists = values.reshape(5, 500, 20)
        found = jax.jit(jax.vmap(jax.vmap(argsort)))(lists)
    np.testing.assert_array_equal(found, np.argsort(lists, stable=True))


@pytest.mark.parametrize("length", [1, 7, 130, 512, 513])
def test_many_short_lists_sort_as_numpy_does(length):
    keys = np.random.default_rng(0).normal(size=(3000 // length + 1, length)).astype(np.float32)
    keys[::2], keys[0, ::3], keys[1, ::3] = keys[::2].round(), np.nan, -np.inf
    found = jax.jit(jax.vmap(argsort))(keys)
    np.testing.assert_array_equal(found, np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("n", [0, 1, 16, 63, 65, 128, 1000])
def test_categories_sort_stably(n):
    rng = np.random.default_rng(n)
    keys = rng.choice([-1e300, -0.0, 0.0, 1e-300, np.inf, *rng.normal(size=n // 2)], n)
    items = np.sort(rng.permutation(2**16)[:n]).astype(np.int32)
    expected = items[np.argsort(keys, kind="stable")]
    sort_from_python(items, keys, *np.zeros((2, n + 16), np.int64))
    assert_array_equal(items, expected)


@numba.njit
def sort_from_python(items, keys, room, more_room):
    sort_by(items, keys, room, more_room)
