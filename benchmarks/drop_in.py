"""Two well-known XGBoost scripts, run with xgboost and with jaxboost.xgb.

    python benchmarks/drop_in.py --data FOLDER

FOLDER holds mushrooms.parquet and attrition.parquet, each with its label in `target`.
"""

import argparse
import contextlib
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder

from jaxboost import xgb

LIBRARIES = {"xgboost": xgboost, "jaxboost": xgb}
MUSHROOMS = {"max_depth": 3, "learning_rate": 0.1, "n_estimators": 100, "base_score": 0.5}
ATTRITION = {
    "objective": "binary:logistic",
    "eval_metric": "auc",
    "eta": 0.01,
    "max_depth": 15,
    "colsample_bytree": 0.8,
    "subsample": 0.9,
    "alpha": 0.6,
    "lambda": 0,
    "boosting_type": "gbdt",
    "subsample_freq": 8,
}


def split(path):
    table = pd.read_parquet(path)
    for name in table.select_dtypes(exclude="number"):
        table[name] = LabelEncoder().fit_transform(table[name])
    y = table.pop("target")
    return train_test_split(table, y, test_size=0.2, random_state=42)


def mushrooms(folder):
    X, X_test, y, y_test = (part.to_numpy() for part in split(folder / "mushrooms.parquet"))
    importances, sweeps = [], {}
    for name, library in LIBRARIES.items():
        model = library.XGBClassifier(**MUSHROOMS, importance_type="weight").fit(X, y)
        importances.append(model.feature_importances_)
        print(f"mushrooms, {name}: accuracy {model.score(X_test, y_test):.4f}")
        sweeps[name] = {}
        for threshold in np.unique(model.feature_importances_):
            keep = SelectFromModel(model, threshold=threshold, prefit=True).transform
            small = library.XGBClassifier(**MUSHROOMS).fit(keep(X), y)
            sweeps[name][keep(X).shape[1]] = small.score(keep(X_test), y_test)
    print(f"largest difference in importance: {np.abs(np.subtract(*importances)).max():.2g}")
    print(pd.DataFrame(sweeps).rename_axis("features kept").round(4))


def attrition(folder, n_seeds):
    X, X_valid, y, y_valid = split(folder / "attrition.parquet")
    for name, library in LIBRARIES.items():
        dtrain, dvalid = library.DMatrix(X, y), library.DMatrix(X_valid, y_valid)
        boosters = []
        for seed in range(n_seeds):
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.filterwarnings("ignore", "(?s).*are not used")
                booster = library.train(
                    ATTRITION | {"seed": seed},
                    dtrain,
                    10_000,
                    evals=[(dtrain, "train"), (dvalid, "valid")],
                    early_stopping_rounds=200,
                    verbose_eval=25,
                )
            boosters.append(booster)
        auc, best = np.array([(b.best_score, b.best_iteration) for b in boosters]).T
        print(
            f"attrition, {name}: validation AUC {auc.mean():.4f}, standard deviation "
            f"{auc.std(ddof=1):.4f} over {n_seeds} seeds, median best round {np.median(best):.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    mushrooms(arguments.data)
    attrition(arguments.data, arguments.seeds)
