"""Fits that must not depend on where they run. Each takes a `Where`, and returns arrays to compare.

Every fit compiles for seconds, so each combines many features.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb

N, N_VALID = 900, 301
SMALL = {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.5, "verbose": 0}


@dataclass
class Where:
    """The options of the fit; and if there are two processes, this one and its way to shard X."""

    options: dict
    process: int | None = None
    to_devices: Callable = np.asarray

    def own(self, X, y, cut, on_devices=False, **parts):
        """The first process has the rows before `cut`."""
        rows = {None: slice(None), 0: slice(cut), 1: slice(cut, None)}[self.process]
        X = self.to_devices(X[rows]) if on_devices else X[rows]
        return jb.Data(X, y[rows], **{name: part[rows] for name, part in parts.items()})


def numbers(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return rng, X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=n)


def summary(model, X):
    history = {f"{s} {k}": v for s, values in model.history.items() for k, v in values.items()}
    return history | {"raw": model.predict_raw(X), "best": model.best_iteration}


def table(where):
    """Categories, missing values, weights, a kinked loss, sampling, a metric and early stopping."""

    def rows(n, seed, cut):
        rng, X, y = numbers(n, seed)
        town = np.where(np.arange(n) < cut, rng.choice(["b", "c"], n), rng.choice(["a", "c"], n))
        late = np.where((np.arange(n) < cut) | (X[:, 2] > 1), np.nan, X[:, 2])
        frame = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "late": late, "town": town})
        y = y + 2 * (town == "a") + np.isnan(late)
        return frame, where.own(frame, y, cut, weight=rng.integers(0, 3, n))

    (frame, train), (_, valid) = rows(N, 0, 563), rows(N_VALID, 1, 2)
    stop = {"n_estimators": 60, "learning_rate": 1.0, "early_stopping_rounds": 1}
    options = SMALL | stop | where.options
    model = jb.fit(
        "absolute", train, evals={"v": valid}, eval_metric="rmse", subsample=0.7, **options
    )
    assert 1 < model.n_rounds < 60
    return summary(model, frame) | {
        "categories": model.spec.schema.categories[3] == ("a", "b", "c")
    }


def sparse_vectors(where):
    """Sparse rows, full Hessians, `approx` and an earlier model. One process has three rows."""
    _, X, y = numbers(N, 2)
    X, y = sparse.csr_array(X * (np.abs(X) > 0.5)), np.digitize(y, [-0.5, 0.5])
    data = where.own(X, y, 3)
    options = (
        SMALL
        | {"step": "newton", "tree_method": "approx", "max_bin": 16, "evals": {"v": data}}
        | where.options
    )
    first = jb.fit("softmax", data, **options)
    return summary(jb.fit("softmax", data, init_model=first, **options), X)


def groups(where):
    """Scattered groups in two size classes, drawn whole, and a callback in one process only."""
    rng, X, y = numbers(N, 3)
    ids = np.concatenate([1 + 2 * rng.integers(0, 40, 500), 2 * rng.integers(0, 30, N - 500)])
    ids[700:] = 0
    data = where.own(X.astype(np.float32), np.digitize(y, [0, 1]), 500, on_devices=True, group=ids)
    stop = None if where.process == 0 else lambda progress: progress.iteration == 3
    options = SMALL | {"n_estimators": 500, "subsample": 0.6, "callbacks": stop} | where.options
    return summary(jb.fit("listwise", data, evals={"v": data}, eval_metric="ndcg", **options), X)


def whole_set(where):
    """A loss that depends on the order of all rows, its own parameter, a margin and exact bins."""

    def drifting(pred, y, params):
        error = pred - y - params["slope"] * jnp.linspace(-1, 1, len(y))
        return jnp.mean(error**2) + jnp.mean(jnp.diff(error) ** 2)

    _, X, y = numbers(N, 4)
    data = where.own(X.round(1), y + np.linspace(0, 2, N), 350, base_margin=X[:, 2])
    options = (
        SMALL
        | {"step": "newton", "tree_method": "exact", "loss_params": {"slope": 0.0}}
        | where.options
    )
    model = jb.fit(jb.Loss(drifting, scope="all"), data, **options)
    return summary(model, jb.Data(X, base_margin=X[:, 2])) | model.loss_params


FITS = [table, sparse_vectors, groups, whole_set]
