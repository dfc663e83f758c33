"""Tables that take the kernels down each of their paths."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse


def squared(pred, y):
    return jnp.sum((pred - y) ** 2) / 2


def numeric(n=250, k=0, seed=0):
    """Continuous and low-cardinality columns, some of each with missing values."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(n, 3)), rng.integers([2, 2, 3, 5], size=(n, 4))])
    X[:, [1, 5]] = np.where(rng.random((n, 2)) < 0.2, np.nan, X[:, [1, 5]])
    shape = (k,) if k else ()
    y = np.sin(np.nan_to_num(X, nan=2.0)) @ rng.normal(size=(7, *shape))
    return X, y + rng.normal(size=y.shape), rng.uniform(0.5, 2, n)


def categorical(n=3000, k=0):
    """A column of 300 categories, from common to rare, and a small one with missing values."""
    X, y, weight = numeric(n, k)
    rng = np.random.default_rng(1)
    many = np.concatenate([np.arange(300), (300 * rng.random(n - 300) ** 4).astype(int)])
    few = rng.integers(-1, 4, n)
    table = pd.DataFrame(X[:, :2]).assign(
        many=pd.Categorical(many * 7 % 300), few=pd.Categorical.from_codes(few, list("abcd"))
    )
    effects = rng.normal(size=(300, *y.shape[1:]))
    return table, y + 2 * effects[many] + effects[few], weight


def mostly_zero(n=1000):
    _, noise, weight = numeric(n)
    rng = np.random.default_rng(2)
    X = rng.normal(size=(n, 30)) * (rng.random((n, 30)) < 0.1)
    y = X @ rng.normal(size=30) + noise / 3
    X[rng.random(X.shape) < 0.01] = np.nan
    return sparse.csr_array(X), y, weight


def mostly_constant(n=3000, k=0):
    """A dense table whose usual value is zero, a middle one, missing, or a category."""
    rng = np.random.default_rng(4)
    rare = rng.normal(size=(n, 60)) * (rng.random((n, 60)) < 0.06)
    y = rare @ rng.normal(size=(60, *[k][:k])) + rng.normal(size=(n, *[k][:k])) / 3
    table = pd.DataFrame(np.where(rare == 0, np.tile([0, 0.3, np.nan], 20), rare))
    table["category"] = pd.Categorical((2 * rare[:, 0]).round().astype(int).astype(str))
    return table.drop(columns=0), y, rng.uniform(0.5, 2, n)


def full_columns(n=9000, k=0):
    """More than a cache line of columns that fill their bins, of which a few have rare values."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(n, 70))
    y = np.sin(X[:, ::6]) @ rng.normal(size=(12, *[k][:k])) + 90 * (X[:, [69] * k or 69] > 2.4)
    return X, y, rng.uniform(0.5, 2, n)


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
