"""One small table, on which both libraries have a bin for every value, and its targets."""

import numpy as np
import xgboost

from jaxboost import xgb

LIBRARIES = xgb, xgboost
SMALL = {"max_depth": 3, "nthread": 1}


def table(seed=0):
    """Other seeds also have values between those of seed 0, and gaps where it has none."""
    rng, n = np.random.default_rng(seed), 600
    X = rng.integers([200, 60, 20, 5, 2], size=(n, 5)).astype(np.float32) - 3
    signal = np.sin(X[:, 0] / 30) + X[:, 1] / 40 * (X[:, 4] + 2.5) + np.cos(X[:, 3]) / 2
    signal += X[:, 2] / 20
    noisy = signal + rng.normal(size=n) / 2
    X[:, 1][rng.random(n) < 0.2 + 0.2 * (noisy > 1)] = np.nan
    if seed:
        X += rng.random(X.shape) * (rng.random(X.shape) < 0.5)
        X[rng.random(X.shape) < 0.03] = np.nan
    targets = {
        "real": noisy,
        "binary": (noisy > 0.8) * 1,
        "class": np.digitize(noisy, [0, 1.2]),
        "count": rng.poisson(np.exp(signal)),
        "amount": np.exp(noisy),
        "time": np.ceil(20 * np.exp(-noisy)) * np.where(rng.random(n) < 0.3, -1, 1),
        "columns": np.column_stack([noisy, signal**2]),
    }
    return X, targets, rng.uniform(0.5, 2, n)


X, TARGETS, WEIGHT = table()
X_NEW, NEW_TARGETS, _ = table(1)
SIZES = np.tile([40, 60], 6)


def matrices(library, target, weighted=True, grouped=False):
    """The training rows and new ones."""
    weight = (WEIGHT[: len(SIZES)] if grouped else WEIGHT) if weighted else None
    parts = {"weight": weight, "group": SIZES if grouped else None}
    return tuple(
        library.DMatrix(rows, targets[target], **parts)
        for rows, targets in ((X, TARGETS), (X_NEW, NEW_TARGETS))
    )


def run(library, params, target="real", rounds=5, weighted=True, **options):
    """The booster, its history, and the two sets."""
    grouped = str(params.get("objective")).startswith("rank")
    dtrain, dnew = matrices(library, target, weighted, grouped)
    history, options = {}, {"verbose_eval": False} | options
    booster = library.train(
        SMALL | params, dtrain, rounds, evals=[(dtrain, "train")], evals_result=history, **options
    )
    return booster, history.get("train"), dtrain, dnew
