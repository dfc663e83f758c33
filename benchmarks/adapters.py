"""What jb.Classifier and jaxboost.xgb add to the time of jb.fit, at the same settings.

    python benchmarks/adapters.py

Each figure is the adapter's best time over the best time of jb.fit, or of Model.predict, from the
raw table. They take turns, after a first call that compiles.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd

import jaxboost as jb
from jaxboost import xgb

SHARED = {"learning_rate": 0.3, "max_depth": 6, "reg_lambda": 1.0, "min_child_weight": 1.0}
OURS = SHARED | {"step": "newton", "verbose": 0}
THEIRS = SHARED | {"objective": "binary:logistic"}

# How to train 100 rounds, and how to get probabilities from the result.
WAYS = {
    "jb.fit": (partial(jb.fit, "logistic", **OURS), jb.Model.predict),
    "Classifier": (lambda X, y: jb.Classifier(**OURS).fit(X, y), jb.Classifier.predict_proba),
    "xgb.train": (
        lambda X, y: xgb.train(THEIRS, xgb.DMatrix(X, y), 100),
        xgb.Booster.inplace_predict,
    ),
    "XGBClassifier": (
        lambda X, y: xgb.XGBClassifier(**THEIRS).fit(X, y),
        xgb.XGBClassifier.predict_proba,
    ),
}


def table(n_rows, dtype):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 28), dtype)
    return X, 1 * (
        X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2:8]).sum(axis=1) > rng.logistic(size=n_rows)
    )


def best_times(jobs, seconds, clock):
    """Every job runs at least twice, and then for as long as `seconds` allow."""
    times, end = [], clock() + seconds
    while len(times) < 2 or clock() < end:
        times.append([])
        for job in jobs:
            start = clock()
            job()
            times[-1].append(clock() - start)
    return np.min(times, axis=0)


def compare(X, y, seconds, clock):
    models = [train(X, y) for train, _ in WAYS.values()]
    training = [partial(train, X, y) for train, _ in WAYS.values()]
    predicting = [partial(way[1], m, X) for way, m in zip(WAYS.values(), models, strict=True)]
    yield "train", best_times(training, seconds, clock)
    yield "predict", best_times(predicting, seconds / 2, clock)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 300_000])
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison, at least")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    arguments = parser.parse_args()
    print(f"| Job | Rows | X | jb.fit, ms | {' | '.join(list(WAYS)[1:])} |")
    print("|---" * (len(WAYS) + 3) + "|")
    for n_rows in arguments.rows:
        X, y = table(n_rows, arguments.dtype)
        frame = pd.DataFrame(X).add_prefix("x"), pd.Series(y)
        for form, rows in {"array": (X, y), "DataFrame": frame}.items():
            for job, times in compare(*rows, arguments.seconds, getattr(time, arguments.clock)):
                ratios = " | ".join(f"{ratio:.2f}" for ratio in times[1:] / times[0])
                print(f"| {job} | {n_rows:,} | {form} | {1000 * times[0]:.4g} | {ratios} |")
