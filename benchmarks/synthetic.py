"""Generated tables, which need no download."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse
from datasets import Rows


def dense(n_rows, kind, n_columns=28):
    """Normal columns: 20 with waves, an interaction and a linear part, and the rest noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    return _with_target(X, _signal(X, rng), kind, rng)


def mixed(n_rows, kind, n_levels=12, seed=0):
    """A data frame of 20 numeric columns, one with gaps, and 4 categorical ones."""
    rng = np.random.default_rng(seed)
    numbers = rng.standard_normal((n_rows, 20), dtype=np.float32)
    signal = _signal(numbers, rng)
    numbers[rng.random(n_rows) < 0.05, 0] = np.nan
    X = pd.DataFrame(numbers).add_prefix("x")
    levels = [f"level{i}" for i in range(n_levels)]
    for column in range(4):
        codes = (n_levels * rng.random(n_rows) ** 2).astype(int)  # many levels are rare
        X[f"c{column}"] = pd.Categorical.from_codes(codes, levels)
        signal += rng.normal(0, 0.5, n_levels)[codes]
    return _with_target(X, signal, kind, rng)


def sparse(n_rows, kind, n_columns=5000):
    """About 50 entries a row. The first 200 columns matter."""
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array(
        (n_rows, n_columns), density=50 / n_columns, format="csr", dtype=np.float32, rng=rng
    )
    return _with_target(X, X[:, :200] @ rng.normal(0, 8, 200), kind, rng)


def one_hot(n_rows, kind, levels=(5, 10, 15, 20, 40, 50, 60, 100), stored_sparse=False):
    """5 numeric columns, and a 0/1 column for each level of several categorical ones."""
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((n_rows, 5), dtype=np.float32)
    signal, parts = numbers[:, 0] * numbers[:, 1] + numbers[:, 2], [numbers]
    for n_levels in levels:
        codes = (n_levels * rng.random(n_rows) ** 2).astype(int)
        signal = signal + rng.normal(0, 0.5, n_levels)[codes]
        parts.append(scipy.sparse.eye_array(n_levels, dtype=np.float32, format="csr")[codes])
    X = scipy.sparse.hstack(parts, format="csr")
    return _with_target(X if stored_sparse else X.toarray(), signal, kind, rng)


def mostly_zero(n_rows, kind):
    """A dense array of 300 columns, with 5% of its cells not zero."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 300), dtype=np.float32) * (rng.random((n_rows, 300)) < 0.05)
    return _with_target(X, X[:, :60] @ rng.normal(size=60), kind, rng)


def classes(n_rows, kind, n_classes):
    """`dense`, with its target cut into classes of equal size."""
    rows = dense(n_rows, "real")
    return replace(rows, y=rows.y.argsort().argsort() * n_classes // n_rows)


def queries(n_rows, kind):
    """`dense`, in groups of 5 to 150 rows."""
    sizes = np.random.default_rng(0).integers(5, 151, n_rows // 5)
    return replace(dense(n_rows, kind), group=np.repeat(np.arange(len(sizes)), sizes)[:n_rows])


def outputs(n_rows, kind, n_outputs):
    """`dense`, with several targets that share its signal."""
    rows, rng = dense(n_rows, "real"), np.random.default_rng(1)
    return replace(rows, y=rows.y[:, None] + rows.X @ rng.normal(0, 0.3, (28, n_outputs)))


def _signal(X, rng):
    waves = 0.5 * np.sin(2 * X[:, :8]).sum(axis=1)
    return waves + X[:, 8] * X[:, 9] + X[:, 10:20] @ rng.normal(0, 0.3, 10)


def _with_target(X, signal, kind, rng):
    noisy = signal + rng.logistic(size=len(signal))
    match kind:
        case "real":
            return Rows(X, noisy)
        case "positive":  # at least 1, below which the rivals' percentage errors are clipped
            return Rows(X, 1 + rng.gamma(5, 4 * np.exp(signal / 3)))
        case "binary":
            return Rows(X, (noisy > 0).astype(float))
        case "multiclass":
            return Rows(X, np.digitize(noisy, [-3, -1.5, -0.5, 0.5, 1.5, 3]))
        case "survival":
            death, censoring = rng.exponential(np.exp(-signal / 2)), rng.exponential(2, len(signal))
            return Rows(X, np.column_stack([np.minimum(death, censoring), death <= censoring]))
        case "ranking":
            grades = np.digitize(noisy, [-1, 1, 3, 4]).astype(float)
            return Rows(X, grades, group=np.arange(len(signal)) // 15)
    raise ValueError(f"Unknown kind of target: {kind!r}.")
