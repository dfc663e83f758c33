"""Show that a change to the code changes no result: record many fits before it, and compare after.

    python benchmarks/unchanged.py record before.npz
    python benchmarks/unchanged.py compare before.npz

Results must agree to the last bit, so both runs need the same machine and packages.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb
from jaxboost import xgb

SMALL, LARGE = 1500, 20_000  # on both sides of the size at which `step="auto"` samples


class Table:
    def __init__(self, n):
        rng = np.random.default_rng(n)
        self.X = X = rng.normal(size=(n, 6))
        signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + (X[:, 3] > 0.5)
        self.y = signal + 0.5 * rng.normal(size=n)
        self.binary, self.counts = 1.0 * (self.y > 0.5), rng.poisson(np.exp(signal / 3))
        self.classes = np.digitize(self.y, [-1, 0, 0.5, 1.5])
        self.vectors = np.column_stack([self.y, X[:, 4] - signal, X[:, 5] ** 2])
        self.events = np.column_stack([np.exp(-self.y / 2), rng.random(n) < 0.7])
        self.weight, self.group = rng.exponential(size=n), np.sort(rng.integers(0, n // 20, n))
        self.gaps = np.where(rng.random(X.shape) < 0.1, np.nan, X)
        self.sparse = sparse.csr_array(np.where(np.abs(X) > 1, X, 0))
        level = pd.Categorical(np.round(3 * X[:, 0]).astype(int) * 7 % 41)
        self.frame = pd.DataFrame({"level": level, "a": self.gaps[:, 1], "b": X[:, 2]})


def results(model, X):
    return model.predict(X), model.history, model.best_iteration, model.loss_params


def fit(loss, features="X", targets="y", uses=(), watch=False, **params):
    def case(t):
        X, y = getattr(t, features), getattr(t, targets)
        parts = {name: getattr(t, name) for name in uses}
        evals = {"valid": (X[:300], y[::-1][:300] if watch == "noise" else y[:300])}
        options = {"n_estimators": 20, "verbose": 0, "evals": evals if watch else None}
        return results(jb.fit(loss, X, y, **parts, **options | params), X)

    return case


def cauchy(pred, y):
    return jnp.log1p((pred - y) ** 2)


def scaled(pred, y, params):
    return params + ((y - pred) / jnp.exp(params)) ** 2 / 2


def anticorrelation(pred, y):
    return -jnp.corrcoef(pred, y)[0, 1]


def continued(t):
    first = jb.fit("squared", t.X, t.y, n_estimators=5, verbose=0)
    return fit("squared", init_model=first, watch=True, early_stopping_rounds=3)(t)


def cross_validated(t):
    found = jb.cv("squared", t.X, t.y, cv=3, learning_rate=1, early_stopping_rounds=4, verbose=0)
    return found.predictions, found.history, found.best_iteration


def refitted(t):
    model = jb.fit("squared", t.frame, t.y, n_estimators=20, verbose=0)
    return jb.refit(model, jb.losses.quantile(0.8), (t.frame[:900], t.y[:900])).predict(t.frame)


def adaboosted(t):
    found = jb.adaboost(t.X, t.classes, algorithm="SAMME", n_estimators=8, subsample=0.8)
    return found.model.predict(t.X), found.weights


def stepped(t):
    training, rounds = jb.init("squared", t.X, t.y), []
    for _ in range(5):
        training, added = jb.step(training, cauchy, learning_rate=0.5)
        rounds.append(added)
    return training.model(rounds).predict(t.X), training.scores


def differentiated(t):
    def validation_loss(rate, weight):
        model = jb.fit(cauchy, t.X, t.y, weight=weight, learning_rate=rate, n_estimators=5)
        return jnp.mean((model.predict(t.X[:200]) - t.y[:200]) ** 2)

    return jax.value_and_grad(validation_loss, (0, 1))(0.3, jnp.asarray(t.weight))


def in_float64(t):
    with jax.enable_x64(True):
        return fit("absolute")(t)


def xgb_train(params, targets="y", **arguments):
    def case(t):
        y, log = getattr(t, targets), {}
        rows, valid = xgb.DMatrix(t.gaps, y), xgb.DMatrix(t.X[:300], y[::-1][:300])
        options = {"evals_result": log, "verbose_eval": False} | arguments
        booster = xgb.train(params, rows, 12, [(valid, "valid")], **options)
        return booster.predict(rows), log, int(booster.attr("best_iteration") or -1)

    return case


def squared_derivatives(raw, rows):
    return raw - rows.get_label(), np.ones_like(raw)


ON_BOTH_SIZES = {
    "squared": fit("squared", uses=["weight"]),
    "logistic": fit("logistic", "gaps", "binary", watch=True, eval_metric="auc"),
    "absolute": fit("absolute"),
    "cauchy": fit(cauchy, subsample=0.7, colsample_bynode=0.6),
    "poisson": fit("poisson", targets="counts", step="newton", reg_alpha=0.5, max_delta_step=0.3),
    "softmax": fit("softmax", targets="classes"),
    "normal": fit("normal"),
    "vectors": fit("squared", targets="vectors", multi_strategy="one_output_per_tree"),
    "cox": fit("cox", targets="events"),
    "lambdarank": fit("lambdarank", targets="classes", uses=["group"]),
    "categorical": fit("squared", "frame"),
    "sparse": fit("logistic", "sparse", "binary"),
    "refit": refitted,
}
ON_SMALL = {
    "gradient_step": fit("absolute", step="gradient", max_leaves=9, grow_policy="lossguide"),
    "correlation": fit(jb.Loss(anticorrelation, scope="all")),
    "quantiles": fit("multi_quantile"),
    "monotone": fit("squared", monotone_constraints={3: 1}, interaction_constraints=[[1, 2]]),
    "exact": fit("squared", tree_method="exact", gamma=2.0, min_child_samples=5),
    "approx": fit("logistic", targets="binary", tree_method="approx", num_parallel_tree=2),
    "by_gradient": fit("squared", subsample=0.4, sampling_method="gradient_based"),
    "linear": fit("logistic", targets="binary", booster="gblinear", reg_alpha=0.01),
    "loss_params": fit(scaled, loss_params=0.0, watch="noise", early_stopping_rounds=3),
    "portable": fit("squared", "frame", kernels="xla", monotone_constraints={"b": 1}),
    "portable_softmax": fit("softmax", "gaps", "classes", kernels="xla-matmul", n_estimators=4),
    "continued": continued,
    "cv": cross_validated,
    "adaboost": adaboosted,
    "own_loop": stepped,
    "differentiated": differentiated,
    "float64": in_float64,
    "xgb": xgb_train({"objective": "binary:logistic"}, "binary", early_stopping_rounds=3),
    "xgb_kinked": xgb_train({"objective": "reg:absoluteerror", "subsample": 0.8}),
    "xgb_callback": xgb_train({"subsample": 0.8, "eval_metric": "mae"}, obj=squared_derivatives),
}


def run():
    for size, cases in (SMALL, ON_BOTH_SIZES | ON_SMALL), (LARGE, ON_BOTH_SIZES):
        table = Table(size)
        for name, case in cases.items():
            parts = [np.ravel(part).astype(float) for part in jax.tree.leaves(case(table))]
            yield f"{name} on {size} rows", np.concatenate(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path")
    arguments = parser.parse_args()
    if arguments.action == "record":
        np.savez(arguments.path, **dict(run()))
        return
    before, changed = np.load(arguments.path), 0
    for name, values in run():
        if not np.array_equal(values, before[name], equal_nan=True):
            like = values.shape == before[name].shape
            print(name, "differs by", np.nanmax(np.abs(values - before[name])) if like else "shape")
            changed += 1
    print(f"{changed} of {len(before)} results have changed.")
    sys.exit(changed > 0)


if __name__ == "__main__":
    main()
