"""64-bit numbers held as pairs of words, against NumPy's own."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from jaxboost.runtime import wide


def doubles():
    rng = np.random.default_rng(0)
    sizes = [0, 1e-300, 1e-40, 1, 1 + 2**-52, 2**24, 2**24 + 1, 1.7e9, 3.4e38, 1e300, np.inf]
    sizes = np.concatenate([sizes, 10 ** rng.uniform(-50, 50, 50), rng.random(50)])
    return np.concatenate([sizes, -sizes])


def test_keys_sort_as_float64_does():
    x = doubles()
    rows, across = wide.to_key(wide.Wide.of(x[:, None])), wide.to_key(wide.Wide.of(x[None]))
    assert_array_equal(wide.less(rows, across), x[:, None] < x)
    assert_array_equal(np.asarray(wide.from_key(across))[0], x)
    x = np.append(x, [np.nan, -np.nan])
    assert_array_equal(wide.is_nan(wide.Wide.of(x)), np.isnan(x))


def test_float32_converts_as_in_numpy():
    x = doubles()
    x = x[(x == 0) | np.isinf(x) | ((np.abs(x) > 1e-37) & (np.abs(x) < 1e38))]
    nearest = x.astype(np.float32)
    special = np.append(nearest, np.float32(np.nan))
    assert_array_equal(np.asarray(wide.widen(jnp.asarray(special))), special)
    towards_zero = np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, 0), nearest)
    assert_array_equal(wide.truncate(wide.Wide.of(x)), towards_zero)


def test_a_midpoint_separates_any_two_numbers():
    x = np.unique(doubles())
    lower, upper = (x[index] for index in np.triu_indices(len(x), 1))
    middle = np.asarray(jax.jit(wide.below_midpoint)(wide.Wide.of(lower), wide.Wide.of(upper)))
    assert np.all((lower <= middle) & (middle < upper))
    whole = np.isin(lower, (-1, 0)) & np.isin(upper, (0, 1))
    gap = (lower[whole] + upper[whole]) / 2 - middle[whole]
    assert np.all((gap > 0) & (gap < 1e-12))
