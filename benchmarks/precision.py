"""Does rounding gradients to integers cost accuracy? Compare with boosting in float64 NumPy.

    python benchmarks/precision.py FOLDER [CASE ...]

FOLDER holds mtpl_severity.parquet (freMTPL2sev in dutangc/CASdatasets, with its policies' columns).
Features are whole numbers under 255, so both sides have the same candidate splits.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxboost as jb

BINS, DEPTH, RATE, PENALTY = 255, 5, 0.5, 1e-6


class Case(NamedTuple):
    """`judged` are the rows whose error counts: an outlier's own would hide the others'."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    rounds: int
    judged: slice = slice(None)


def ordinary(n, rounds):
    rng = np.random.default_rng(0)
    X = rng.integers(0, BINS, (n, 3), dtype=np.uint8)
    y = np.sin(X[:, 0] / 30) + (X[:, 1] / BINS) * (X[:, 2] > 99) + 0.1 * rng.normal(size=n)
    return Case(X, y, np.ones(n), rounds)


def outlier(n, rounds):
    case = ordinary(n, rounds)
    case.X[:, 2] = np.minimum(case.X[:, 2], BINS - 2)
    case.X[0, 2], case.y[0] = BINS - 1, 1e9
    return case._replace(judged=slice(1, None))


def uneven_weights(n, rounds):
    return ordinary(n, rounds)._replace(weight=10 ** np.random.default_rng(1).uniform(-6, 6, n))


def one_heavy_row(n, rounds):
    """Its target is the starting score, as it would be with a fitted intercept."""
    case = outlier(n, rounds)
    case.y[0], case.weight[0] = 0, 1e12
    return case


def heavy_tail(n, rounds):
    case = ordinary(n, rounds)
    return case._replace(y=np.exp(case.y + 2.5 * np.random.default_rng(1).normal(size=n)))


def mtpl_severity(folder):
    table = pd.read_parquet(Path(folder, "mtpl_severity.parquet"))
    y = table.pop("target").to_numpy(float)
    ranks = table.apply(lambda column: pd.factorize(column, sort=True)[0] + 1).to_numpy()
    X = ranks * np.minimum(1, (BINS - 1) / ranks.max(axis=0))
    return Case(X.astype(np.uint8), y, np.ones(len(y)), 100)


def reference_tree(X, g, h):
    """Each row's Newton step, in a tree that is grown greedily."""
    node = np.zeros(len(X), np.int64)
    for depth in range(DEPTH):
        gains = []
        for column in X.T:
            cell, shape = node * BINS + column, (1 << depth, BINS)
            G, H = (np.bincount(cell, a, np.prod(shape)).reshape(shape) for a in (g, h))
            left = [a.cumsum(axis=1)[:, :-1] for a in (G, H)]
            right = [a[:, ::-1].cumsum(axis=1)[:, -2::-1] for a in (G, H)]
            whole = [a.sum(axis=1, keepdims=True) for a in (G, H)]
            scores = [G**2 / (H + PENALTY) for G, H in (left, right, whole)]
            gains.append((scores[0] + scores[1] - scores[2]) * (left[1] > 0) * (right[1] > 0))
        gains = np.hstack(gains)
        feature, cut = np.divmod(gains.argmax(axis=1), BINS - 1)
        cut[gains.max(axis=1) <= 0] = BINS
        node = 2 * node + (X[np.arange(len(X)), feature[node]] > cut[node])
    return -(np.bincount(node, g) / (np.bincount(node, h) + PENALTY))[node]


def error(case, scores):
    rows = case.judged
    return np.average((scores - case.y)[rows] ** 2, weights=case.weight[rows])


def reference_error(case):
    scores = np.zeros(len(case.y))
    for _ in range(case.rounds):
        scores += RATE * reference_tree(case.X, case.weight * (scores - case.y), case.weight)
    return error(case, scores)


def our_error(case, kernels):
    X = case.X.astype(np.float32)
    model = jb.fit(
        "squared",
        X,
        case.y,
        weight=case.weight,
        base_score=0.0,
        n_estimators=case.rounds,
        learning_rate=RATE,
        max_depth=DEPTH,
        reg_lambda=PENALTY,
        min_child_weight=0.0,
        path_smooth=0.0,
        random_strength=0.0,
        kernels=kernels,
        verbose=0,
    )
    return error(case, model.predict(X))


def main(folder, *names):
    cases = {
        "mtpl_severity": lambda: mtpl_severity(folder),
        "outlier": lambda: outlier(200_000, 20),
        "uneven_weights": lambda: uneven_weights(200_000, 20),
        "one_heavy_row": lambda: one_heavy_row(200_000, 20),
        "heavy_tail": lambda: heavy_tail(200_000, 20),
        "20M_rows": lambda: ordinary(20_000_000, 2),
    }
    print(
        "| Case | Squared error in float64 | Numba, relative | XLA, relative |\n|---|---|---|---|"
    )
    for name in names or cases:
        case = cases[name]()
        exact = reference_error(case)
        ratios = [f"{our_error(case, kernels) / exact:.6f}" for kernels in ("numba", "xla")]
        print(f"| {name} | {exact:.6g} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
