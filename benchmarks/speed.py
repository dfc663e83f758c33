"""Time from raw table to model, for jaxboost with a hand-written loss and for its rivals.

    python benchmarks/speed.py training --data FOLDER

The libraries run in turn, each in a fresh process, with equal rounds, depth, bins and threads.

Columns:
    first s       the first call, which includes compilation unless the job needs an earlier fit
    later s       the median of the later calls, on which the ratios are based
    level         whether the loss is at most 1% above XGBoost's
    x xgboost     how many times as fast as XGBoost
    x peer        ... as the fastest rival that is level
    x fastest     ... as the fastest rival, whatever its loss
    loss          the mean loss on held-out rows
    peak MiB      resident memory above the input during the first call (Linux only)
"""

import argparse
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import libraries
import numpy as np
import pandas as pd
from speed_cases import CASES, SUITES

LINUX = sys.platform == "linux"
LONG_SECONDS, SHORT_SECONDS = 8, 1  # a long call is repeated less, and a short one more


def is_ours(library):
    return libraries.package(library) == "jaxboost"


def memory_mib(field):
    if not LINUX:
        return np.nan
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(name, library, path, repeats, threads):
    """Run one library on one case. This needs a process to itself."""
    case = CASES[name]
    train, test = pickle.loads(path.read_bytes())
    task = case.task(train.y)
    libraries.load(library)
    call = case.job(library, task, train, case.settings | {"n_jobs": threads})
    if LINUX:
        Path("/proc/self/clear_refs").write_text("5")  # forget this process's peak so far
    before = memory_mib("VmRSS")
    first, fitted = timed(call)
    peak = memory_mib("VmHWM") - before
    if first > LONG_SECONDS:  # a rival compiles nothing, so its first call is like any other
        repeats = int(is_ours(library))
    elif first < SHORT_SECONDS or is_ours(library):
        repeats = max(repeats, int(SHORT_SECONDS / timed(call)[0]))
    later = [timed(call)[0] for _ in range(repeats)] or [first]
    return {
        "first s": first,
        "later s": np.median(later),
        "loss": task.held_out_loss(fitted.predict_raw(test), test) if fitted else np.nan,
        "peak MiB": peak,
    }


def run_case(name, args):
    """The results by library, and the libraries that failed."""
    results, failed = {}, []
    chosen = [each for each in CASES[name].libraries if each in (args.libraries or [each])]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.pickle")
        train, test = CASES[name].split(args.data, args.scale)
        path.write_bytes(pickle.dumps((train, test)))
        print(f"\n{name}: {train.X.shape[0]:,} x {train.X.shape[1]:,}, {args.threads} threads")
        for library in chosen:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                future = pool.submit(measure, name, library, path, args.repeats, args.threads)
                if error := future.exception():
                    traceback.print_exception(error)
                    failed.append(f"{name}/{library}")
                else:
                    results[library] = future.result()
    return pd.DataFrame.from_dict(results, orient="index"), failed


def add_ratios(table):
    seconds, rivals = table["later s"], table[~table.index.map(is_ours)]
    for xgboost in rivals.filter(like="xgboost", axis="index").index:
        limit = 1.01 * table.loc[xgboost, "loss"]  # NaN for a job that gives no model
        table["level"] = (table["loss"] <= limit) | np.isnan(limit)
        table["x xgboost"] = seconds[xgboost] / seconds
        table["x peer"] = rivals["later s"][table["level"]].min() / seconds
    table["x fastest"] = rivals["later s"].min() / seconds
    return table


def summarise(tables):
    """Each case's fastest setting of ours that is level with XGBoost, or else the default."""
    rows = {}
    for name, table in tables.items():
        ours = table[table.index.map(is_ours)]
        if "level" in ours and len(ours):
            chosen = ours[ours["level"]].nsmallest(1, "later s")
            rows[name] = chosen.iloc[0] if len(chosen) else ours.iloc[-1]
    if len(rows) > 1:
        summary = pd.DataFrame(rows).T[["level", "x xgboost", "x peer"]]
        ratios = summary.drop(columns="level").astype(float)
        summary.loc["geometric mean"] = np.exp(np.log(ratios).mean())
        print(f"\n{summary.to_string(float_format='{:.2f}'.format, na_rep='')}")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="+", metavar="CASE", choices=[*SUITES, *CASES], help="%(choices)s")
    add("--libraries", nargs="+", help="only these of each case's")
    add("--repeats", type=int, default=2, help="calls after the first")
    add("--threads", type=int, default=os.cpu_count())
    add("--data", type=Path, metavar="FOLDER", help="holds covertype.parquet: see datasets.py")
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def main():
    args = parse_arguments()
    if LINUX:  # XLA's own pool ignores n_jobs, and must not get more cores than a rival
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    failures, tables = [], {}
    for name in [name for given in args.cases for name in SUITES.get(given, [given])]:
        if isinstance(CASES[name].table, str) and not args.data:
            print(f"\n{name}: skipped, because it needs --data")
            continue
        table, failed = run_case(name, args)
        failures += failed
        if len(table):
            formats = {"loss": "{:.5g}".format, "peak MiB": "{:.0f}".format}
            tables[name] = add_ratios(table)
            text = table.to_string(formatters=formats, float_format="{:.3f}".format, na_rep="-")
            print(text, flush=True)
    summarise(tables)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
