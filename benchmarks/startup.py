"""Time from the start of a process to a first model and its predictions, on 1,000 rows.

    python benchmarks/startup.py [--skip-first-run]

Rows:
    xgboost       the same script with XGBoost, which imports scikit-learn and pandas if it can
    xgb alone     the same, as if those two were not installed
    first run     as after installing: Numba and XLA compile
    new loss      a loss that has not been seen: XLA compiles
    seen before   both find their programs on disk

The caches are kept in a temporary folder. So is Python's bytecode, which is written before any
timing, as `pip install` does.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROWS = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 20))
y = X[:, 0] * X[:, 1] + rng.normal(size=1000)
"""
XGBOOST = """
import xgboost as xgb
xgb.train({"learning_rate": 0.1}, xgb.DMatrix(X, y), 100).inplace_predict(X)
"""
WITHOUT_EXTRAS = """
import sys
sys.modules.update(sklearn=None, pandas=None)
"""
JAXBOOST = """
import jaxboost as jb
jb.fit(lambda pred, y: {} * (pred - y) ** 2, X, y, verbose=0).predict(X)
"""
IMPORTS = """
import jax, numba, jaxboost
jax.jit(lambda x: x + 1)(1), numba.njit(lambda x: x + 1)(1)
"""


def seconds(script, environment):
    """On the clock, and of CPU."""
    start, before = time.perf_counter(), os.times()
    subprocess.run([sys.executable, "-c", ROWS + script], env=environment, check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip-first-run", action="store_true", help="use Numba's usual cache")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAXBOOST_CACHE_DIR": folder}
        environment.setdefault("PYTHONPYCACHEPREFIX", os.path.join(folder, "bytecode"))
        for name in ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR"):
            environment.pop(name, None)
        if not args.skip_first_run:
            environment["NUMBA_CACHE_DIR"] = os.path.join(folder, "numba")
        seconds(XGBOOST + IMPORTS, environment)
        first = seconds(JAXBOOST.format(0.5), environment)
        times = {
            "xgboost": [],
            "xgb alone": [],
            "first run": [] if args.skip_first_run else [first],
        }
        times |= {"new loss": [seconds(JAXBOOST.format(0.25), environment)], "seen before": []}
        for _ in range(args.repeats):
            times["xgboost"].append(seconds(XGBOOST, environment))
            times["xgb alone"].append(seconds(WITHOUT_EXTRAS + XGBOOST, environment))
            times["seen before"].append(seconds(JAXBOOST.format(0.5), environment))
    medians = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)]
        for name, runs in times.items()
        if runs
    }
    print(f"{'':12}{'seconds':>9}{'of CPU':>9}{'x xgboost':>11}")
    for name, (wall, cpu) in medians.items():
        print(f"{name:12}{wall:9.2f}{cpu:9.2f}{wall / medians['xgboost'][0]:11.2f}")


if __name__ == "__main__":
    main()
