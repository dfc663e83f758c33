"""Held-out quality of jaxboost beside XGBoost, LightGBM and CatBoost.

    python benchmarks/quality.py losses --data FOLDER --cache rivals.json

Suites:
    losses       ten plain JAX functions against the best built-in, on at most 20,000 rows
    likelihood   the Normal likelihood under the NGBoost paper's protocol, which has --splits 20
    survival     Cox loss, by concordance
    ranking      three ranking losses, by NDCG@10
    categorical  whole tables with categorical columns, passed as they load

Except in `likelihood`, rows are split 60/20/20, and every library gets depth 6, rate 0.1 and at
most 500 rounds, stopping 50 after the best on the validation part. All else is its default.
"""

import argparse
import ast
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import libraries
import likelihood
import numpy as np
import pandas as pd
import scores
import synthetic
import tasks
from cache import Cache

SETTINGS = {"max_depth": 6, "learning_rate": 0.1, "n_estimators": 500}
RIVALS = ("xgboost", "lightgbm", "catboost")
LIBRARIES = ("jaxboost", *RIVALS, "xgboost-custom")
REGRESSION = (
    tasks.absolute,
    tasks.quantile,
    tasks.relative_absolute,
    tasks.pseudo_huber,
    tasks.gamma,
    tasks.poisson,
    tasks.tweedie,
    tasks.squared,
)


@dataclass(frozen=True)
class Case:
    """A loss on a table. Without `score`, the test score is the mean loss."""

    task: Callable
    table: str
    kind: str
    libraries: tuple[str, ...] = LIBRARIES
    max_rows: int | None = 20_000
    score: Callable | None = None

    @property
    def name(self):
        return f"{self.task.__name__}/{self.table}"


SUITES = {
    "losses": [
        *(
            Case(task, table, "positive")
            for task in REGRESSION
            for table in ("california", "diamonds", "bike", "abalone")
        ),
        *(Case(tasks.logistic, table, "binary") for table in ("adult", "covertype", "attrition")),
        *(Case(tasks.softmax, t, "multiclass") for t in ("letter", "covertype", "uci_wine")),
    ],
    "likelihood": [Case(likelihood.normal, f"uci_{table}", "real") for table in likelihood.NGBOOST],
    "survival": [
        Case(tasks.cox, table, "survival", ("jaxboost", *RIVALS), score=scores.concordance)
        for table in ("flchain", "support2")
    ],
    "ranking": [
        Case(task, "ranking", "ranking", ("jaxboost", *RIVALS), score=scores.ndcg_at_10)
        for task in (tasks.pairwise, tasks.lambdarank, tasks.listwise)
    ],
    "categorical": [
        Case(task, table, kind, ("jaxboost", "xgboost", "lightgbm"), max_rows=None)
        for task, table, kind in [
            (tasks.logistic, "adult", "binary"),
            (tasks.squared, "diamonds", "positive"),
            (tasks.poisson, "mtpl_frequency", "positive"),
        ]
    ],
}


def load(case, args):
    if args.data:
        return datasets.load(args.data, case.table, case.kind)
    return synthetic.mixed(3000, case.kind, seed=list(case.table.encode()))


def test_score(case, library, rows, seed, args):
    """One library's score on one split: `None` if it is neither cached nor asked for."""
    train, valid, test = datasets.split(rows, [0.6, 0.8], seed, case.max_rows)
    task = case.task(train.y)
    if library in RIVALS and library not in task.params:
        return None

    def run(**extra):
        params = SETTINGS | {"n_jobs": args.threads} | extra
        raw = libraries.fit(library, task, train, valid, **params).predict_raw(test)
        score = case.score(raw, test) if case.score else task.mean_loss(raw, test.y)
        print(f"{case.name} split {seed} {library}: {score:.6g}", file=sys.stderr, flush=True)
        return np.inf if np.isnan(score) else score  # a diverged fit loses

    if library == "jaxboost":
        return run(**dict(args.set)) if library in args.libraries else None
    key = {
        "case": [case.name, "real" if args.data else "generated", case.max_rows],
        "split": seed,
        "library": [library, libraries.load(library).__version__],
        "settings": [SETTINGS, libraries.PATIENCE, task.params[libraries.package(library)]],
    }
    score = args.cache.get(key)
    if score is None and library in args.libraries:
        score = run()
        args.cache.put(key, score)
    return score


def measure(case, args):
    """Test scores, with a row for each split and a column for each library."""
    rows = load(case, args)
    columns = {
        library: [test_score(case, library, rows, seed, args) for seed in range(args.splits)]
        for library in case.libraries
    }
    return pd.DataFrame(columns, dtype=float)


def report_ratios(cases, args):
    table = pd.DataFrame({case.name: measure(case, args).mean(skipna=False) for case in cases}).T
    best = table.filter(RIVALS).min(axis=1)
    ratios = table.filter(["jaxboost", "xgboost-custom"]).div(best, axis=0)
    print("Mean test loss, and its ratio to the best built-in's")
    show(table.join(ratios.round(3).add_suffix(" ratio")))
    for library, column in ratios.items():
        if len(column := column.dropna()):
            # The floor keeps one diverged rival from deciding the mean.
            mean = np.exp(np.log(column.clip(lower=0.9)).mean())
            print(
                f"{library}: geometric mean {mean:.3f} over {len(column)} cases, "
                f"worst {column.max():.3f} ({column.idxmax()})"
            )


def report_differences(cases, args):
    lines = {}
    for case in cases:
        splits = measure(case, args)
        line = lines[case.name] = splits.mean(skipna=False).to_dict()
        for rival in RIVALS:
            paired = splits["jaxboost"] - splits[rival]
            if paired.notna().all():
                line[f"minus {rival}"] = f"{paired.mean():+.4f} ± {paired.sem():.4f}"
    print(f"Mean test {cases[0].score.__name__}, and jaxboost's paired lead ± its standard error")
    show(pd.DataFrame.from_dict(lines, orient="index"))


def report_likelihood(cases, args):
    if "jaxboost" not in args.libraries:
        return
    params = {"n_jobs": args.threads} | dict(args.set)
    lines = {
        c.table: likelihood.measure(c.table, load(c, args), args.splits, params) for c in cases
    }
    table = pd.DataFrame.from_dict(lines, orient="index").round(3)
    print("Mean test negative log-likelihood, and the coverage of 90% intervals")
    if args.data:
        show(table)
        print(f"Better than the paper on {(table['nll'] < table['paper']).sum()} of {len(table)}")
    else:
        show(table.drop(columns="paper"))


REPORTS = {
    "losses": report_ratios,
    "likelihood": report_likelihood,
    "survival": report_differences,
    "ranking": report_differences,
    "categorical": report_ratios,
}


def show(table):
    print(table.to_string(float_format="{:.5g}".format, na_rep="-"), flush=True)


def setting(text):
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=datasets.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--cases", nargs="+", metavar="NAME", help="a loss, a table, or loss/table")
    add(
        "--libraries",
        nargs="+",
        choices=LIBRARIES,
        default=LIBRARIES,
        help="those to train; the others show only if cached",
    )
    add("--data", type=Path, metavar="FOLDER", help="the real tables; default: generated ones")
    add("--splits", type=int, default=3)
    add("--threads", type=int, default=os.cpu_count())
    add("--cache", type=Path, metavar="FILE", help="keeps the rivals' results, never jaxboost's")
    add("--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help="for jb.fit")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}: choose from {list(SUITES)}")
    args.cache = Cache(args.cache)
    return args


def main():
    args = parse_arguments()
    chosen = {
        suite: [
            case
            for case in SUITES[suite]
            if not args.cases or {case.name, *case.name.split("/")} & set(args.cases)
        ]
        for suite in args.suites or SUITES
    }
    if not any(chosen.values()):
        sys.exit(f"No case in {list(chosen)} matches {args.cases}.")
    for suite, cases in chosen.items():
        if cases:
            print(f"\n{suite}: {'real' if args.data else 'generated'} tables, {args.splits} splits")
            REPORTS[suite](cases, args)


if __name__ == "__main__":
    main()
