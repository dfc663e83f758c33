"""The Normal likelihood under the protocol of the NGBoost paper (arXiv 1910.03225).

Each split holds out a tenth of the rows. The number of rounds is picked on a fifth of the rest,
and the model is then fitted again on all of the rest.
"""

import datasets
import libraries
import numpy as np
import pandas as pd
from scipy.stats import norm
from tasks import Task

# The paper's table 1: the mean test negative log-likelihood over 20 splits, or 5 for protein.
NGBOOST = {
    "concrete": 3.04,
    "energy": 0.60,
    "wine": 0.91,
    "yacht": 0.20,
    "power": 2.79,
    "kin8nm": -0.49,
    "naval": -5.34,
    "protein": 2.81,
}
RECIPE = {
    "max_depth": 6,
    "learning_rate": 0.03,
    "n_estimators": 2000,
    "subsample": 0.7,
    "min_child_samples": 10,
}


def normal(y):
    return Task("normal", {})


def measure(table, rows, n_splits, params):
    name = table.removeprefix("uci_")
    seeds = range(min(n_splits, 5) if name == "protein" else n_splits)
    splits = pd.DataFrame([_one_split(rows, seed, RECIPE | params) for seed in seeds])
    return {"paper": NGBOOST[name], **splits.mean(), "nll standard error": splits["nll"].sem()}


def _one_split(rows, seed, params):
    rest, test = datasets.split(rows, [0.9], seed)
    train, valid = datasets.split(rest, [0.8], seed)
    task = normal(rest.y)
    rounds = int(libraries.fit("jaxboost", task, train, valid, **params).model.best_iteration) + 1
    refit = {k: v for k, v in params.items() if k != "early_stopping_rounds"}
    model = libraries.fit("jaxboost", task, rest, **refit | {"n_estimators": rounds}).model
    mean, deviation = np.asarray(model.predict(test.X), dtype=float).T
    return {
        "nll": -norm.logpdf(test.y, mean, deviation).mean(),
        "coverage": np.mean(np.abs(test.y - mean) <= norm.ppf(0.95) * deviation),
        "rounds": rounds,
    }
