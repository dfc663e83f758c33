"""What transforming a fit costs, and what it finds.

    python benchmarks/transformations.py gradient sweep influence --data FOLDER

Jobs:
    gradient    reverse mode through 200 rounds on 100,000 x 28, against the plain fit
    sweep       32 settings of 300 rounds on 20,000 x 28, against XGBoost, compilation included
    safeguards  the default step against step="newton", in alternation, on 1,000,000 x 28
    influence   how well influence finds 10% of flipped labels, on `adult` if there is a --data
"""

import argparse
import itertools
import resource
from pathlib import Path

import datasets
import jax
import numpy as np
import synthetic
import tasks
from sklearn.metrics import roc_auc_score
from speed import timed

import jaxboost as jb


def logistic(pred, y):
    return jax.nn.softplus(pred) - y * pred


def generated(n_rows):
    return datasets.split(synthetic.dense(round(1.1 * n_rows), "binary"), [1 / 1.1], 0)


def gradient(_):
    train, test = generated(100_000)

    def held_out_loss(weight):
        model = jb.fit(logistic, train.X, train.y, weight=weight, n_estimators=200, verbose=0)
        return logistic(model.predict(test.X), test.y).mean()

    weight, seconds = np.ones(len(train.y), np.float32), {}
    for name, fn in {"fit": held_out_loss, "gradient": jax.grad(held_out_loss)}.items():
        times = [timed(lambda fn=fn: jax.block_until_ready(fn(weight)))[0] for _ in range(4)]
        seconds[name] = np.median(times[1:])
        print(f"{name}: first call {times[0]:.2f} s, later {seconds[name]:.2f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{seconds['gradient'] / seconds['fit']:.2f} times the fit; process peak {peak:.2f} GiB")


def sweep(_):
    import xgboost as xgb

    train, test = generated(20_000)
    settings = np.array(list(itertools.product([0.02, 0.05, 0.1, 0.2], 2.0 ** np.arange(8))))

    def with_jaxboost():
        def score(rate, penalty):
            options = {"learning_rate": rate, "reg_lambda": penalty, "n_estimators": 300}
            model = jb.fit(logistic, train.X, train.y, **options)
            return logistic(model.predict(test.X), test.y).mean()

        return np.asarray(jax.vmap(score)(*settings.T))

    def with_xgboost():
        data, losses = xgb.QuantileDMatrix(train.X, train.y), []
        for rate, penalty in settings:
            model = xgb.train(
                {"objective": "binary:logistic", "eta": rate, "lambda": penalty}, data, 300
            )
            losses.append(
                logistic(model.inplace_predict(test.X, predict_type="margin"), test.y).mean()
            )
        return losses

    (ours, our_losses), (theirs, their_losses) = timed(with_jaxboost), timed(with_xgboost)
    print(f"jaxboost {ours:.1f} s, best loss {min(our_losses):.4f}")
    print(f"xgboost {theirs:.1f} s, best loss {min(their_losses):.4f}")
    print(f"jaxboost takes {ours / theirs:.2f} of the time")


def safeguards(_):
    train, _ = generated(1_000_000)
    for name, loss in {"squared": tasks.squared(train.y).loss, "logistic": logistic}.items():

        def seconds(step, loss=loss):
            return timed(lambda: jb.fit(loss, train.X, train.y, step=step, verbose=0))[0]

        ratios = [seconds("auto") / seconds("newton") for _ in range(6)][1:]
        print(
            f"{name}: median {np.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
        )


def influence(folder):
    rows = datasets.load(folder, "adult", "binary") if folder else synthetic.mixed(20_000, "binary")
    for seed in range(3):
        train, valid = datasets.split(rows, [2 / 3], seed)
        flipped = np.random.default_rng([seed, 1]).random(len(train.y)) < 0.1
        y = np.where(flipped, 1 - train.y, train.y)
        harm = jb.influence(logistic, (train.X, y), (valid.X, valid.y))
        own_loss = logistic(jb.fit(logistic, train.X, y, verbose=0).predict(train.X), y)
        print(
            f"split {seed}: AUC {roc_auc_score(flipped, harm):.3f} by influence, "
            f"{roc_auc_score(flipped, own_loss):.3f} by training loss"
        )


JOBS = {job.__name__: job for job in (gradient, sweep, safeguards, influence)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="see datasets.py")
    args = parser.parse_args()
    for job in args.jobs:
        print(f"\n{job}")
        JOBS[job](args.data)
