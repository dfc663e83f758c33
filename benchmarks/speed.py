"""Time from raw table to model, for jaxboost with a hand-written loss and for its rivals.

    python benchmarks/speed.py depth6 depth8 covertype --data FOLDER

The libraries run in turn, each in a fresh process, with equal rounds, depth, bins and threads.

Columns:
    first s       the first call, which includes compilation unless the job needs an earlier fit
    later s       the median of the later calls, on which the ratios are based
    x xgboost     how many times as fast as XGBoost
    x peer        ... as the fastest rival whose loss is at most 1% above XGBoost's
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
from speed_cases import CASES, EVERY_AND_NEWTON, RIVALS

LINUX = sys.platform == "linux"
LONG_SECONDS = 8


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
        repeats = int(library not in RIVALS)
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
    chosen = [library for library in CASES[name].libraries if library in args.libraries]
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
    seconds, rivals = table["later s"], table.filter(RIVALS, axis="index")
    if "xgboost" in rivals.index:
        worse = rivals["loss"] > 1.01 * rivals.loc["xgboost", "loss"]
        table["x xgboost"] = seconds["xgboost"] / seconds
        table["x peer"] = rivals.loc[~worse, "later s"].min() / seconds
    table["x fastest"] = rivals["later s"].min() / seconds
    return table


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    add("--libraries", nargs="+", choices=EVERY_AND_NEWTON, default=EVERY_AND_NEWTON)
    add("--repeats", type=int, default=2, help="calls after the first")
    add("--threads", type=int, default=os.cpu_count())
    add("--data", type=Path, metavar="FOLDER", help="holds covertype.parquet: see datasets.py")
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {list(CASES)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def main():
    args = parse_arguments()
    if LINUX:  # XLA's own pool ignores n_jobs, and must not get more cores than a rival
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    failures = []
    for name in args.cases or CASES:
        if isinstance(CASES[name].table, str) and not args.data:
            print(f"\n{name}: skipped, because it needs --data")
            continue
        table, failed = run_case(name, args)
        failures += failed
        if len(table):
            formats = {"loss": "{:.5g}".format, "peak MiB": "{:.0f}".format}
            text = add_ratios(table).to_string(
                formatters=formats, float_format="{:.2f}".format, na_rep="-"
            )
            print(text, flush=True)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
