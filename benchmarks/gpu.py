"""Time jaxboost's two GPU paths beside XGBoost's, in one run on one device.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --scale 0.001    # to try the script without a GPU

Every library gets NumPy arrays, so copying them to the device and binning them is in the times.
Compilation is not. Rounds, depth, bins and learning rate are equal, and all else is the default.
For 20 classes that means one tree a round in jaxboost, and 20 in XGBoost.

Columns:
    train s      the median time of a fit
    ms/round     what each round after the first adds to it
    predict s    the median time to predict all the training rows
    loss         log loss on held-out rows, a fifth as many as the training rows
    x ...        how many times as fast as XGBoost, and the loss over XGBoost's
"""

import argparse
import json
import os
import sys
import time

import numpy as np
import pandas as pd
import synthetic
import xgboost
from sklearn.metrics import log_loss

import jaxboost as jb
from jaxboost.runtime.devices import find_device

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for XGBoost

CASES = {  # rows, features, classes, depth
    "1Mx28": (1_000_000, 28, 2, 6),
    "10Mx28": (10_000_000, 28, 2, 8),
    "1Mx500": (1_000_000, 500, 2, 6),
    "20classes": (1_000_000, 28, 20, 6),
}
SHARED = {"learning_rate": 0.1, "max_bin": 256}


def generate(n_rows, n_features, n_classes):
    rows, rng = synthetic.dense(n_rows, "binary"), np.random.default_rng(1)
    noise = rng.standard_normal((n_rows, n_features - rows.X.shape[1]), dtype=np.float32)
    X, y = np.hstack([rows.X, noise]), rows.y
    if n_classes > 2:
        logits = np.sin(2 * X[:, :20]) @ rng.normal(0, 0.5, (20, n_classes))
        y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return X, y.astype(np.int32)


def jaxboost_trainer(kernels):
    def train(X, y, n_classes, depth, rounds, device):
        loss = "logistic" if n_classes == 2 else "softmax"
        params = {"max_depth": depth, "kernels": kernels, "device": device, "verbose": 0}
        model = jb.fit(loss, X, y, n_estimators=rounds, **SHARED, **params)
        return lambda X: model.predict(X, device=device)

    return train


def train_xgboost(X, y, n_classes, depth, rounds, device):
    params = {"objective": "binary:logistic"}
    if n_classes > 2:
        params = {"objective": "multi:softprob", "num_class": n_classes}
    params |= SHARED | {"max_depth": depth, "device": device}
    booster = xgboost.train(params, xgboost.DMatrix(X, y), rounds)
    used = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not used.startswith(device):
        sys.exit(f"XGBoost ran on {used}, not {device}. Install xgboost in place of xgboost-cpu.")
    return lambda X: booster.predict(xgboost.DMatrix(X))


def timed(call, repeats):
    """The median seconds after a first call, which may compile, and that call's result."""
    result, seconds = call(), []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return np.median(seconds), result


def measure(train, case, X, y, n_rows, args):
    _, _, n_classes, depth = case

    def fit(rounds):
        return train(X[:n_rows], y[:n_rows], n_classes, depth, rounds, args.device)

    whole, predict = timed(lambda: fit(args.rounds), args.repeats)
    first, _ = timed(lambda: fit(1), args.repeats)
    return {
        "train s": whole,
        "ms/round": 1000 * (whole - first) / (args.rounds - 1),
        "predict s": timed(lambda: predict(X[:n_rows]), args.repeats)[0],
        "loss": log_loss(y[n_rows:], np.float32(predict(X[n_rows:])), labels=range(n_classes)),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 2 or args.repeats < 1:
        parser.error("it takes at least 2 rounds and 1 repeat")

    trainers = {"xgboost": train_xgboost, "jaxboost xla": jaxboost_trainer("xla")}
    if args.device == "cuda":
        trainers["jaxboost cuda"] = jaxboost_trainer("cuda")
    print(f"{find_device(args.device).device_kind}, XGBoost {xgboost.__version__}")
    for name in args.cases:
        n_rows, n_features, n_classes, depth = case = CASES[name]
        n_rows = round(n_rows * args.scale)
        X, y = generate(n_rows + n_rows // 5, n_features, n_classes)
        results = {key: measure(train, case, X, y, n_rows, args) for key, train in trainers.items()}
        table = pd.DataFrame(results).T
        rival = table.loc["xgboost"]
        table["x train"] = rival["train s"] / table["train s"]
        table["x predict"] = rival["predict s"] / table["predict s"]
        table["x loss"] = table["loss"] / rival["loss"]
        print(f"\n{name}: {n_rows:,} rows, depth {depth}, {args.rounds} rounds")
        print(table.to_string(float_format="{:.4g}".format), flush=True)


if __name__ == "__main__":
    main()
