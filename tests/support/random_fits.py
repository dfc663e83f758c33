"""Random tables, losses and parameters.

Compiling takes far longer than fitting. So a `Recipe` holds all that shapes the compiled program,
and `draw` varies the rest: the values, the targets, the weights and the traced parameters.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb
from tests.support import plain

AWKWARD = [-np.inf, -1e300, -1, -1e-300, 0, 1e-300, 1, 1 + 2**-52, 2**24 + 1, 1e300, np.inf]


def _cauchy(pred, y):
    return jnp.log1p((pred - y) ** 2)


def _classes(signal, k):
    """Every class is there, so the number of outputs is fixed."""
    return np.argsort(np.argsort(signal[:, 0])) * k // len(signal)


# A loss, and its targets from a noisy signal of shape (rows, 11).
LOSSES = {
    "squared": (plain.squared, lambda s: s[:, 0]),
    "absolute": (plain.absolute, lambda s: s[:, 0]),
    "cauchy": (_cauchy, lambda s: s[:, 0]),
    "logistic": (plain.logistic, lambda s: s[:, 0] > np.quantile(s[:, 0], 0.8)),
    "poisson": (plain.poisson, lambda s: np.floor(np.exp(s[:, 0].clip(-4, 4)))),
    "softmax": (jb.Loss(plain.cross_entropy, 3), lambda s: _classes(s, 3)),
    "two targets": ("squared", lambda s: s[:, :2]),
    "eleven targets": ("squared", lambda s: s),
    "normal": ("normal", lambda s: s[:, 0]),
    "listwise": ("listwise", lambda s: _classes(s, 4)),
}
CONVEX = ("squared", "logistic", "poisson", "softmax", "two targets", "eleven targets")
SHARES = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
# Parameters that are compiled in or out, and whose values are then traced.
OPTIONAL = {
    **dict.fromkeys(SHARES, lambda rng: rng.uniform(0.3, 0.99)),
    "reg_lambda": lambda rng: 10 ** rng.uniform(-2, 2),
    "min_child_weight": lambda rng: 10 ** rng.uniform(-2, 1),
    "min_child_samples": lambda rng: int(rng.integers(2, 30)),
    "path_smooth": lambda rng: rng.uniform(0, 100),
}


@dataclass(frozen=True)
class Recipe:
    """`numeric` and `categories` have each column's number of distinct values."""

    loss: str
    form: str
    rows: int
    numeric: tuple
    categories: tuple = ()
    static: dict = field(default_factory=dict)
    optional: tuple = ()
    monotone: bool = False
    interactions: bool = False


def random_recipe(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    loss, form = pick(*LOSSES), pick("float32", "float64", "table", "table", "sparse")
    static = {
        "step": pick("auto", "auto", "gradient", *["newton"] * (loss in CONVEX)),
        "tree_method": pick("hist", "hist", "approx", "exact"),
        "max_bin": pick(2, 3, 16, 255, 256, 257, 1000),
        "max_depth": pick(1, 2, 4, 6, 9, 14),
        "max_leaves": pick(0, 0, 2, 7, 200),
        "grow_policy": pick("depthwise", "lossguide"),
        "multi_strategy": pick("multi_output_tree", "multi_output_tree", "one_output_per_tree"),
        "num_parallel_tree": pick(1, 1, 1, 2),
    }
    optional = tuple(name for name in OPTIONAL if rng.random() < 0.3)
    if "subsample" in optional and loss != "listwise":
        static["sampling_method"] = pick("uniform", "gradient_based")
    return Recipe(
        loss,
        form,
        rows=pick(12, 60, 270, 1000, 5000, 17_000, 40_000),
        numeric=tuple(pick(1, 2, 2, 3, 11, 100, 255, 256, 3000) for _ in range(pick(1, 3, 9, 20))),
        categories=tuple(
            pick(1, 2, 31, 32, 33, 300) for _ in range(pick(1, 3) * (form == "table"))
        ),
        static=static,
        optional=optional,
        monotone=rng.random() < 0.4,
        interactions=rng.random() < 0.3,
    )


def _codes(rng, n, distinct):
    """From even to very skewed, with each code present if there is room."""
    codes = (distinct * rng.random(n) ** rng.choice([1, 3, 10])).astype(int)
    codes[:distinct] = np.arange(distinct)[:n]
    return np.sort(codes) if rng.random() < 0.1 else rng.permutation(codes)


def _values(rng, distinct, form):
    """Ascending, but for NaN, which may be the first."""
    values = np.sort(rng.normal(size=distinct)) * 10.0 ** rng.integers(-30, 30)
    if form != "float32" and rng.random() < 0.5:
        few = np.sort(rng.permutation(AWKWARD)[:distinct])
        values = few if len(few) == distinct else 1.7e9 + np.arange(distinct)
    if rng.random() < 0.4:
        values[0] = np.nan
    return values


def _features(rng, recipe):
    """The table, and each cell's rank in its column from 0 to 1."""
    n, sizes = recipe.rows, (*recipe.numeric, *recipe.categories)
    codes = np.column_stack([_codes(rng, n, distinct) for distinct in sizes])
    X = np.column_stack(
        [_values(rng, size, recipe.form)[codes[:, j]] for j, size in enumerate(recipe.numeric)]
    )
    if recipe.form == "sparse":
        stored = rng.permutation(X.size).reshape(X.shape) <= X.size // 3
        X, codes = sparse.csr_array(np.where(stored, X, 0)), codes * stored
    elif recipe.form == "table":
        X = pd.DataFrame(X).add_prefix("x")
        for j in range(len(recipe.numeric), len(sizes)):
            names = np.char.add("c", rng.permutation(sizes[j]).astype(str))[codes[:, j]]
            X[f"c{j}"] = pd.Series(names).mask((rng.random(n) < 0.1) & (np.arange(n) > 0))
    else:
        X = X.astype(recipe.form)
    return X, codes / sizes


def draw(recipe, seed):
    """The loss, the data and the parameters of one fit."""
    rng, n = np.random.default_rng(seed), recipe.rows
    X, ranks = _features(rng, recipe)
    p, (loss, to_targets) = ranks.shape[1], LOSSES[recipe.loss]
    signal = np.sin(7 * ranks + ranks @ rng.normal(size=(p, p))) @ rng.normal(size=(p, 11))
    y = to_targets(signal + rng.choice([0.05, 1]) * rng.standard_t(rng.choice([2, 30]), (n, 11)))
    weight = 10 ** (rng.choice([0.1, 1, 4]) * rng.uniform(-1, 0, n))
    weight[1:] *= rng.random(n - 1) >= rng.choice([0, 0, 0.3])
    group = np.sqrt(np.arange(n) / 4).astype(int) if recipe.loss == "listwise" else None
    missing = 0.0 if recipe.form == "sparse" and rng.random() < 0.5 else None

    params = recipe.static | {name: OPTIONAL[name](rng) for name in recipe.optional}
    params |= {"learning_rate": rng.uniform(0.05, 0.8), "random_state": int(rng.integers(2**31))}
    for name in ("reg_alpha", "gamma", "max_delta_step"):
        params[name] = 10 ** rng.uniform(-2, 0) * (rng.random() < 0.3)
    if recipe.monotone:
        signs = rng.integers(-1, 2, len(recipe.numeric))
        signs[rng.integers(len(signs))] = rng.choice([-1, 1])
        params["monotone_constraints"] = dict(enumerate(signs.tolist()))
    if recipe.interactions:
        lists = [rng.permutation(p)[: 1 + p // 2].tolist() for _ in range(2)]
        params["interaction_constraints"] = lists
    return loss, jb.Data(X, y, weight=weight, group=group, missing=missing), params
