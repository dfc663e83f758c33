"""What the speed benchmark times: one row for each workload or feature."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import datasets
import libraries
import numpy as np
import synthetic
import tasks

SETTINGS = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1, "max_bin": 256}
PAIR = ("jaxboost", "xgboost")
NEWTON = ("jaxboost", "jaxboost-newton", "xgboost")
RIVALS = ("xgboost", "lightgbm", "lightgbm-quantised", "catboost")
EVERY = ("jaxboost", *RIVALS)
CUSTOM = ("xgboost-custom", "lightgbm-custom")  # fed by jitted JAX gradients
KINDS = {
    tasks.logistic: "binary",
    tasks.softmax: "multiclass",
    tasks.squared_vector: "vector",
    tasks.lambdarank: "ranking",
}


# A job does its untimed preparation and returns the call to time. That call returns the fitted
# model whose held-out loss is reported, if there is one.


def fit(library, task, rows, params):
    return lambda: libraries.fit(library, task, rows, **params)


def fit_and_watch(library, task, rows, params):
    train, valid = datasets.split(rows, [5 / 6], 0)
    return lambda: libraries.fit(library, task, train, valid, **params)


def resume(library, task, rows, params):
    start = libraries.fit(library, task, rows, **params)
    return fit(library, task, rows, params | {"init_model": start.model})


def predict_early(library, task, rows, params):
    fitted = libraries.fit(library, task, rows, **params)
    rounds = params["n_estimators"] // 2

    def call():
        if library == "xgboost":
            fitted.model.inplace_predict(rows.X, iteration_range=(0, rounds))
        else:
            fitted.model.predict(rows.X, n_rounds=rounds)
        return fitted

    return call


def leaf_indices(library, task, rows, params):
    fitted, package = libraries.fit(library, task, rows, **params), libraries.load(library)

    def call():
        if library == "xgboost":
            fitted.model.predict(package.DMatrix(rows.X), pred_leaf=True)
        else:
            fitted.model.apply(rows.X)
        return fitted

    return call


def cross_validate(library, task, rows, params):
    package = libraries.load(library)

    def call():
        if library == "xgboost":
            native = task.params[library] | params
            rounds = native.pop("n_estimators")
            package.cv(native, package.DMatrix(rows.X, rows.y), rounds, nfold=5)
        else:
            package.cv(task.loss, rows.X, rows.y, cv=5, verbose=False, **params)

    return call


@dataclass(frozen=True)
class Case:
    """`table` is a generator of rows or a real table's name. `params` override `SETTINGS`."""

    n_rows: int = 200_000
    task: Callable = tasks.logistic
    table: Callable | str = synthetic.dense
    params: dict = field(default_factory=dict)
    libraries: tuple[str, ...] = PAIR
    job: Callable = fit

    @property
    def settings(self):
        """A parameter set to `None` is left out."""
        return {k: v for k, v in (SETTINGS | self.params).items() if v is not None}

    def split(self, folder, scale):
        """The rows to train on, and a tenth as many held out."""
        kind = KINDS.get(self.task, "real")
        total = round(1.1 * self.n_rows * scale)
        if isinstance(self.table, str):
            rows = datasets.load(folder, self.table, kind)
        else:
            rows = self.table(total, kind)
        return datasets.split(rows, [1 / 1.1], 0, total)


ALL_ROWS = 1_000_000  # more than any real table has
LEAF_WISE = {"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}
# Quantised LightGBM is left out where the leaves are not a Newton step.
UNQUANTISED = (*PAIR, "lightgbm", "catboost")
rivalled = partial(Case, libraries=EVERY)

TRAINING = {
    "depth6": rivalled(1_000_000),
    "depth10": rivalled(1_000_000, params={"max_depth": 10}),
    "ten_million": rivalled(10_000_000, params={"n_estimators": 50}),
    "wide": rivalled(
        50_000, table=partial(synthetic.dense, n_columns=2000), params={"n_estimators": 50}
    ),
    "leaf_wise": rivalled(500_000, params=LEAF_WISE),
    "covertype": rivalled(ALL_ROWS, table="covertype"),
    "covertype7": rivalled(ALL_ROWS, tasks.softmax, "covertype"),
    "mtpl_frequency": rivalled(ALL_ROWS, tasks.poisson, "mtpl_frequency"),
    "adult": rivalled(ALL_ROWS, table="adult"),
    "letter": rivalled(ALL_ROWS, tasks.softmax, "letter"),
    "sarcos": Case(ALL_ROWS, tasks.squared_vector, "sarcos", libraries=("jaxboost-trees", *EVERY)),
    "sparse": rivalled(100_000, table=synthetic.sparse),
    "absolute": Case(500_000, tasks.absolute, libraries=UNQUANTISED),
    "quantile": Case(500_000, tasks.quantile, libraries=UNQUANTISED),
    "ranking": rivalled(200_000, tasks.lambdarank, synthetic.queries),
    "auc": rivalled(600_000, params={"eval_metric": "auc"}, job=fit_and_watch),
    "small": rivalled(2000),
}
shaped = partial(Case, 100_000, libraries=(*PAIR, "lightgbm", "lightgbm-quantised"))
LEVELS = (5, 10, 15, 20, 100, 300, 1000, 1500)
SHAPES = {
    "one_hot": shaped(table=synthetic.one_hot),
    "one_hot_sparse": shaped(table=partial(synthetic.one_hot, levels=LEVELS, stored_sparse=True)),
    "mostly_zero": shaped(table=synthetic.mostly_zero),
    "many_levels": shaped(table=partial(synthetic.mixed, n_levels=5000)),
    "many_classes": replace(
        shaped(tasks.softmax, partial(synthetic.classes, n_classes=100), {"n_estimators": 10}),
        n_rows=10_000,
    ),
    "tiny": replace(shaped(), n_rows=300),
}
FEATURES = {
    "squared": Case(500_000, tasks.squared, libraries=NEWTON),
    "logistic": Case(500_000, tasks.logistic, libraries=NEWTON),
    "multiclass": Case(50_000, tasks.softmax),
    "categorical": Case(table=synthetic.mixed),
    "very_sparse": Case(
        100_000, table=partial(synthetic.sparse, n_columns=50_000), params={"n_estimators": 3}
    ),
    "min_child_samples": Case(task=tasks.squared, params={"min_child_samples": 100}),
    "max_delta_step": Case(params={"max_delta_step": 0.5}),
    "scale_pos_weight": Case(params={"scale_pos_weight": 3}),
    "colsample_bylevel": Case(params={"colsample_bylevel": 0.5}),
    "colsample_bynode": Case(params={"colsample_bynode": 0.5}),
    "gradient_based": Case(params={"sampling_method": "gradient_based", "subsample": 0.2}),
    "exact": Case(20_000, params={"tree_method": "exact", "max_bin": None, "n_estimators": 50}),
    "approx": Case(50_000, params={"tree_method": "approx", "n_estimators": 30}),
    "max_bin": Case(params={"max_bin": 1024}),
    "monotone": Case(params={"monotone_constraints": (0,) * 10 + (1, -1) + (0,) * 16}),
    "interaction": Case(
        params={"interaction_constraints": [list(range(10)), list(range(10, 28))]},
    ),
    "init_model": Case(job=resume),
    "rate_list": Case(params={"learning_rate": np.linspace(0.2, 0.02, 100).tolist()}),
    "callbacks": Case(params={"callbacks": [lambda progress: None]}),
    "predict_rounds": Case(1_000_000, params={"n_estimators": 200}, job=predict_early),
    "apply": Case(1_000_000, job=leaf_indices),
    "cv": Case(50_000, job=cross_validate),
    "num_parallel_tree": Case(
        params={
            "num_parallel_tree": 10,
            "n_estimators": 10,
            "subsample": 0.8,
            "colsample_bynode": 0.8,
        }
    ),
    "gblinear": Case(params={"booster": "gblinear", "max_depth": None, "max_bin": None}),
}
CUSTOM_LOSSES = {
    "custom_logistic": Case(1_000_000, libraries=("jaxboost", *CUSTOM)),
    "custom_huber": Case(200_000, tasks.pseudo_huber, libraries=("jaxboost", *CUSTOM)),
}
alone = partial(Case, 100_000, tasks.squared, libraries=("jaxboost",))
vector = partial(Case, 100_000, tasks.squared_vector, libraries=("jaxboost",))
SCALING = {
    "base": alone(),
    "rows_x10": replace(alone(), n_rows=1_000_000),
    "columns_x10": alone(partial(synthetic.dense, n_columns=280)),
    "rounds_x10": alone(params={"n_estimators": 1000}),
    "outputs_3": vector(partial(synthetic.outputs, n_outputs=3)),
    "outputs_30": vector(partial(synthetic.outputs, n_outputs=30)),
}
SUITES = {
    "training": TRAINING,
    "shapes": SHAPES,
    "custom": CUSTOM_LOSSES,
    "scaling": SCALING,
    "features": FEATURES,
}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}
