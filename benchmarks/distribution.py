"""Time to fit a Normal likelihood as well as NGBoost does at its best.

    pip install ngboost && python benchmarks/distribution.py --data FOLDER

NGBoost runs with its defaults, but ten times its learning rate, until its test score has not
improved for 30 rounds. The others get depth 6 and the same rate, and the fewest rounds that reach
that score. Each is then timed from the raw table with no test set. The table is `uci_protein`, or
a generated one without `--data`.
"""

import argparse
import time
from pathlib import Path

import catboost
import datasets
import ngboost
import numpy as np
import synthetic
from scipy.stats import norm
from speed import timed

import jaxboost as jb

RATE, MOST_ROUNDS = 0.1, 1000


def run_ngboost(train, test):
    """Its best score, with the rounds and the seconds that it took to get there."""
    model = ngboost.NGBRegressor(learning_rate=RATE, n_estimators=MOST_ROUNDS, verbose=False)
    started = time.process_time()  # it has one thread
    model.fit(train.X, train.y, X_val=test.X, Y_val=test.y, early_stopping_rounds=30)
    seconds, scores = time.process_time() - started, model.evals_result["val"]["LOGSCORE"]
    rounds = int(np.argmin(scores)) + 1
    return min(scores), rounds, seconds * rounds / len(scores)


def fit_jaxboost(train, rounds, **options):
    params = {"n_estimators": rounds, "learning_rate": RATE, "verbose": 0}
    return jb.fit("normal", train.X, train.y, **params, **options)


def jaxboost_scores(train, test):
    model = fit_jaxboost(train, MOST_ROUNDS, evals={"test": (test.X, test.y)})
    return model.history["test"]["loss"]


def fit_catboost(train, rounds):
    options = {"loss_function": "RMSEWithUncertainty", "allow_writing_files": False, "verbose": 0}
    model = catboost.CatBoostRegressor(rounds, RATE, depth=6, **options)
    return model.fit(train.X, train.y)


def catboost_scores(train, test):
    stages = fit_catboost(train, MOST_ROUNDS).staged_predict(test.X, "RawFormulaVal")
    return [-norm.logpdf(test.y, raw[:, 0], np.exp(raw[:, 1])).mean() for raw in stages]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    folder = parser.parse_args().data
    rows = datasets.load(folder, "uci_protein", "real") if folder else synthetic.dense(5000, "real")
    train, test = datasets.split(datasets.Rows(np.asarray(rows.X), rows.y), [0.9], 0)
    target, rounds, seconds = run_ngboost(train, test)
    print(f"ngboost: {target:.4f} after {rounds} rounds, {seconds:.2f} s", flush=True)
    others = {
        "jaxboost": (fit_jaxboost, jaxboost_scores),
        "catboost": (fit_catboost, catboost_scores),
    }
    for name, (fit, find_scores) in others.items():
        scores = np.asarray(find_scores(train, test))
        rounds = 1 + int(np.argmax(scores <= max(target, np.nanmin(scores))))
        first, *later = (timed(lambda fit=fit, n=rounds: fit(train, n))[0] for _ in range(4))
        times = f"{np.median(later):.3f} s, or {first:.2f} s the first time"
        print(f"{name}: {scores[rounds - 1]:.4f} after {rounds} rounds, {times}")


if __name__ == "__main__":
    main()
