"""A model of each kind that XGBoost trains, and the rows that it was trained on."""

import json
from functools import cache

import numpy as np
import pandas as pd
import xgboost

import jaxboost as jb

N = 300
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)).round(1)
SIGNAL = X[:, 0] + X[:, 1] * (X[:, 2] > 0)
X[rng.random(X.shape) < 0.15] = np.nan
CLASSES = np.digitize(SIGNAL, [-0.5, 0.5])
TOWNS = np.array([f"town {i}" for i in rng.permutation(40)])
TOWN, SHOP = rng.integers(0, 40, N), rng.integers(0, 3, N)
TABLE = pd.DataFrame(
    {
        "größe": X[:, 0],
        "town": pd.Categorical.from_codes(np.where(rng.random(N) < 0.1, -1, TOWN), TOWNS),
        "shop": pd.Categorical.from_codes(np.where(rng.random(N) < 0.1, -1, SHOP), [70, 5, 9]),
    }
)
CODES = np.c_[X[:, 0], np.where(TABLE.town.isna(), np.nan, TOWN), SHOP]
AMOUNT = SIGNAL + 3 * (TOWN % 3 == 0) + 2 * (SHOP == 1) + 2 * np.isnan(X[:, 0])
MULTI = {"objective": "multi:softprob", "num_class": 3}
VECTOR = {"multi_strategy": "multi_output_tree"}
CASES = {
    "squared": ({}, X, SIGNAL),
    "logistic": ({"objective": "binary:logistic"}, X, SIGNAL > 1),
    "rare": ({"objective": "binary:logistic", "base_score": 1e-8}, X, SIGNAL > 1),
    "common": ({"objective": "binary:logistic", "base_score": 0.99999}, X, SIGNAL > 1),
    "logitraw": ({"objective": "binary:logitraw", "base_score": 0.3}, X, SIGNAL > 1),
    "poisson": ({"objective": "count:poisson"}, X, CLASSES * 3),
    "cox": ({"objective": "survival:cox"}, X, np.exp(SIGNAL)),
    "quantiles": ({"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}, X, SIGNAL),
    "parallel": (MULTI | {"num_parallel_tree": 2, "subsample": 0.7}, X, CLASSES),
    "vector": (MULTI | VECTOR, X, CLASSES),
    "targets": (VECTOR, X, np.c_[SIGNAL, AMOUNT]),
    "pruned": ({"tree_method": "exact", "gamma": 3, "max_depth": 6}, X, AMOUNT),
    "leafwise": ({"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0}, X, SIGNAL),
    "dart": ({"booster": "dart", "rate_drop": 0.5}, X, SIGNAL),
    "linear": (MULTI | {"booster": "gblinear"}, X, CLASSES),
    "table": ({}, TABLE, AMOUNT),
    "codes": ({}, CODES, AMOUNT),
}


def matrix(rows, y=None, **options):
    types = ["q", "c", "c"] if rows is CODES else None
    return xgboost.DMatrix(rows, y, enable_categorical=True, feature_types=types, **options)


@cache
def trained(case):
    params, rows, y = CASES[case]
    depth = {} if case == "linear" else {"max_depth": 4}
    return xgboost.train(depth | params, matrix(rows, y), 4)


def document(case):
    return json.loads(trained(case).save_raw("json"))


def fit(rows, y=AMOUNT, **options):
    return jb.fit("squared", rows, y, n_estimators=8, max_depth=4, verbose=0, **options)
