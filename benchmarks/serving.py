"""Time predictions and SHAP values, side by side with XGBoost and LightGBM.

    python benchmarks/serving.py [CASE ...]

Each library trains its own model on the same rows, with equal rounds and depth and a tree for each
class, and predicts through the link. XGBoost uses `inplace_predict`. A time is the least of several
calls. LightGBM, which is far slower, gets a fifth of a large batch and its time is scaled up.

Columns:
    jaxboost, xgboost, lightgbm    microseconds for each row
    x xgboost, x lightgbm          how many times as fast jaxboost is
    leaves                         each library's mean number in a tree
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import lightgbm as lgb
import numpy as np
import pandas as pd
import scipy.sparse
import synthetic
import xgboost as xgb

import jaxboost as jb

TRAINING_ROWS = 20_000


def gaps(rows):
    rows.X[np.random.default_rng(0).random(rows.X.shape) < 0.1] = np.nan
    return rows


def widened(rows):
    """With noise up to 400 columns, rounded so that the models train quickly."""
    noise = np.random.default_rng(1).integers(8, size=(len(rows.y), 372), dtype=np.int8)
    return replace(rows, X=np.hstack([rows.X, noise]))


TABLES = {
    "dense": lambda n: synthetic.dense(n, "binary"),
    "gaps": lambda n: gaps(synthetic.dense(n, "binary")),
    "classes": lambda n: synthetic.dense(n, "multiclass"),
    "wide": lambda n: widened(synthetic.dense(n, "binary")),
    "sparse": lambda n: synthetic.sparse(n, "binary"),
    "mixed": lambda n: synthetic.mixed(n, "binary"),
}


class Case(NamedTuple):
    table: str
    rows: int
    rounds: int = 100
    depth: int = 6
    convert: Callable = lambda X: X
    shap: bool = False


CASES = {
    "float32": Case("dense", 100_000),
    "float64": Case("dense", 100_000, convert=lambda X: X.astype(float)),
    "small_batch": Case("dense", 500),
    "fortran": Case("dense", 100_000, convert=np.asfortranarray),
    "missing": Case("gaps", 100_000),
    "sparse": Case("sparse", 50_000, convert=scipy.sparse.csr_matrix),
    "wide": Case("wide", 30_000),
    "classes": Case("classes", 50_000, rounds=30),
    "deep": Case("dense", 50_000, rounds=50, depth=14),
    "table": Case("mixed", 100_000),
    "one_row": Case("dense", 1),
    "one_row_table": Case("mixed", 1),
    "shap": Case("dense", 500, shap=True),
    "shap_table": Case("mixed", 500, shap=True),
    "shap_deep": Case("dense", 100, rounds=50, depth=14, shap=True),
}


@functools.cache
def load(table):
    return TABLES[table](TRAINING_ROWS + max(c.rows for c in CASES.values() if c.table == table))


@functools.cache
def train(table, rounds, depth, threads):
    rows = load(table).take(slice(TRAINING_ROWS))
    X, y, k = rows.X, rows.y, int(rows.y.max()) + 1
    shared = {"learning_rate": 0.1, "max_depth": depth, "reg_lambda": 1, "min_child_weight": 1}
    shared |= {"n_jobs": threads}
    classes = {"num_class": k} if k > 2 else {}
    ours = jb.fit(
        "softmax" if classes else "logistic",
        X,
        y,
        n_estimators=rounds,
        multi_strategy="one_output_per_tree",
        step="newton",
        verbose=0,
        **shared,
    )
    params = shared | classes | {"objective": "multi:softprob" if classes else "binary:logistic"}
    theirs = xgb.train(params, xgb.QuantileDMatrix(X, y, enable_categorical=True), rounds)
    params |= {"objective": "multiclass" if classes else "binary", "verbose": -1}
    params |= {"num_leaves": min(2**depth, 2048), "min_child_samples": 1}
    return ours, theirs, lgb.train(params, lgb.Dataset(X, y), rounds)


def count_leaves(ours, theirs, light):
    sizes = (
        (ours.forest.size + 1) / 2,
        [tree.count("leaf=") for tree in theirs.get_dump()],
        [int(line[11:]) for line in light.model_to_string().split() if line[:11] == "num_leaves="],
    )
    return "/".join(f"{np.mean(size):.0f}" for size in sizes)


def microseconds_a_row(call, X, clock):
    call(X)
    times, end = [], clock() + 0.2
    while len(times) < 2 or clock() < end:
        start = clock()
        call(X)
        times.append(clock() - start)
    return 1e6 * min(times) / X.shape[0]


def run(case, threads, clock):
    ours, theirs, light = train(case.table, case.rounds, case.depth, threads)
    X = case.convert(load(case.table).take(slice(TRAINING_ROWS, TRAINING_ROWS + case.rows)).X)

    def contributions(X):
        return theirs.predict(xgb.DMatrix(X, enable_categorical=True), pred_contribs=True)

    calls = {
        "jaxboost": (ours.shap_values if case.shap else ours.predict, X),
        "xgboost": (contributions if case.shap else theirs.inplace_predict, X),
        "lightgbm": (
            functools.partial(light.predict, pred_contrib=case.shap, num_threads=threads),
            X[: case.rows // 5] if case.rows > 10_000 else X,
        ),
    }
    times = {name: microseconds_a_row(*call, clock) for name, call in calls.items()}
    ratios = {f"x {name}": times[name] / times["jaxboost"] for name in ("xgboost", "lightgbm")}
    return {"rows": case.rows} | times | ratios | {"leaves": count_leaves(ours, theirs, light)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {list(CASES)}")
    clock = time.process_time if args.cpu_time else time.perf_counter
    results = {name: run(CASES[name], args.threads, clock) for name in args.cases or CASES}
    print(f"{args.threads} threads")
    print(pd.DataFrame.from_dict(results, orient="index").to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
