"""Losses by kinds of target. Each cell knows its true rule, and scores a fit against it.

A row's target depends on its features only through a few *levels*. So the true rule is the best
constant in each level, which is found here without jaxboost. `benchmarks/grid.py` runs every cell.
"""

import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu, sigmoid, softmax, softplus

import jaxboost as jb

PASS = 0.7
SIZES = 10, 200, 3000, 200_000
NEW_ROWS, GROUP = 20_000, 10
SURE = 30.0  # a score at which a sigmoid has saturated
WORTH_LEARNING = 0.02  # the least share of the constant's loss that the true rule must remove


# Targets, from a signal z between 0 and 1. None is negative.


def noisy(rng, z):
    return 10 + 4 * z + rng.normal(size=len(z))


TARGETS = {
    "noisy": noisy,
    "clean steps": lambda rng, z: 5 + 10 * (z > 0.6) + 30 * (z > 0.9),
    "heavy ties": lambda rng, z: np.clip(np.round(8 - 6 * z + rng.normal(0, 0.7, len(z))), 1, 5),
    "mostly zero": lambda rng, z: rng.poisson(0.02 + 4 * z**6),
    "unbalanced": lambda rng, z: 1 + 5 * (rng.random(len(z)) < np.where(z == 1, 0.9, 0.005)),
    "heavy tails": lambda rng, z: np.abs(20 + 10 * z + rng.standard_t(2.5, len(z))),
    "skewed": lambda rng, z: np.exp(5 * z + rng.normal(0, 0.5, len(z))),
    "outliers": lambda rng, z: noisy(rng, z) + 20 * (rng.random(len(z)) < 0.02),
    "far from zero": lambda rng, z: 10_000 + noisy(rng, z),
    "far apart": lambda rng, z: noisy(rng, z) + 1000 * (z > 0.6),
    "small units": lambda rng, z: noisy(rng, z) / 1000,
    "uneven weights": noisy,
}


# What a loss sees of those targets. `marks` are their mean and a high quantile.


def amounts(y, marks):
    return y


def positive(y, marks):
    return np.maximum(y, marks[0] / 10)


def binary(y, marks):
    return 1.0 * (y > marks[0])


def signs(y, marks):
    return 2 * binary(y, marks) - 1


def classes(y, marks):
    return binary(y, marks) + (y > marks[-1])


def returns(y, marks):
    return y - marks[0]


# The best constant for some rows, where a scan over one score cannot find it.


def mean(y, w):
    return np.average(y, weights=w)


def quantiles(levels):
    return lambda y, w: np.quantile(y, levels, weights=w, method="inverted_cdf")


def frequencies(y, w):
    return np.bincount(y.astype(int), w, 3) / w.sum()


def likeliest(y, w):
    return SURE * (np.arange(3) == frequencies(y, w).argmax())


def mean_and_scale(y, w):
    return [mean(y, w), np.log(mean((y - mean(y, w)) ** 2, w) + 1e-30) / 2]


def median_and_scale(y, w):
    median = quantiles(0.5)(y, w)
    return [median, np.log(mean(np.abs(y - median), w) + 1e-30)]


def pinball(level):
    return lambda p, y: jnp.sum(jnp.maximum(level * (y - p), (level - 1) * (y - p)))


def normal(p, y):
    return p[1] + ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2


def class_hinge(p, y):
    own = jnp.arange(3) == y
    return jnp.max(p + 1 - own) - jnp.sum(p * own)


def soft_f1(p, y, weight):
    return 1 - 2 * jnp.sum(weight * sigmoid(p) * y) / jnp.sum(weight * (sigmoid(p) + y))


def correlation(p, y, weight):
    p, y = (a - jnp.average(a, weights=weight) for a in (p, y))
    return 1 - jnp.sum(weight * p * y) / jnp.sqrt(weight @ p**2 * (weight @ y**2))


def within_groups(penalty):
    def loss(p, y, mask, weight):
        return jnp.sum(weight * penalty(p - y - jnp.mean(p - y, where=mask)), where=mask)

    return loss


class Task(NamedTuple):
    fn: Callable
    sees: Callable = amounts
    rule: Callable | None = None
    n_outputs: int | None = None
    scope: str = "row"
    constant: Callable | None = None  # the best constant's loss, if `rule` does not give it


DECILES = np.float32([0.1, 0.5, 0.9])
LOSSES = {
    # Smooth and convex
    "squared": Task(lambda p, y: (p - y) ** 2),
    "quartic": Task(lambda p, y: (p - y) ** 4),
    "expectile": Task(lambda p, y: jnp.where(y > p, 0.9, 0.1) * (p - y) ** 2),
    "pseudo-Huber": Task(lambda p, y: jnp.hypot(1, p - y) - 1),
    "Poisson": Task(lambda p, y: jnp.exp(p) - y * p + jax.scipy.special.xlogy(y, y) - y),
    "gamma": Task(lambda p, y: y * jnp.exp(-p) + p - jnp.log(y) - 1, positive),
    "logistic": Task(lambda p, y: softplus(p) - y * p, binary),
    "exponential": Task(lambda p, y: jnp.exp(-y * p), signs),
    # Kinked
    "absolute": Task(lambda p, y: jnp.abs(p - y)),
    "built-in absolute": Task(jb.losses.absolute.fn),
    "pinball 0.1": Task(pinball(0.1)),
    "pinball 0.95": Task(pinball(0.95)),
    "relative absolute": Task(lambda p, y: jnp.abs(p - y) / y, positive),
    # Flat in places
    "hinge": Task(lambda p, y: jnp.maximum(0, 1 - y * p), signs),
    "squared hinge": Task(lambda p, y: relu(1 - y * p) ** 2, signs),
    "insensitive": Task(lambda p, y: relu(jnp.abs(p - y) - 0.5)),
    # Bounded
    "sigmoid": Task(lambda p, y: sigmoid(-y * p), signs),
    "ramp": Task(lambda p, y: jnp.clip(1 - y * p, 0, 2), signs),
    "Brier": Task(lambda p, y: (sigmoid(p) - y) ** 2, binary),
    "Welsch": Task(lambda p, y: -jnp.expm1(-((p - y) ** 2) / 8)),
    "capped absolute": Task(lambda p, y: jnp.minimum(jnp.abs(p - y), 3)),
    "decision": Task(lambda p, y: relu(y) - sigmoid(p) * y, returns),
    # Not convex
    "Cauchy": Task(lambda p, y: jnp.log1p((p - y) ** 2)),
    "root": Task(lambda p, y: jnp.sqrt(jnp.abs(p - y) + 0.01) - 0.1),
    "squared log": Task(lambda p, y: (jnp.log1p(p) - jnp.log1p(y)) ** 2),
    "symmetric percent": Task(lambda p, y: jnp.abs(p - y) / (jnp.abs(p) + y), positive),
    # Several outputs
    "normal": Task(normal, amounts, mean_and_scale, 2),
    "Laplace": Task(
        lambda p, y: p[1] + abs(y - p[0]) / jnp.exp(p[1]), amounts, median_and_scale, 2
    ),
    "three quantiles": Task(pinball(DECILES), amounts, quantiles(DECILES), 3),
    "softmax": Task(
        lambda p, y: -jax.nn.log_softmax(p) @ (jnp.arange(3) == y),
        classes,
        lambda y, w: np.log(frequencies(y, w) + 1e-12),
        3,
    ),
    "class hinge": Task(class_hinge, classes, lambda y, w: 1.0 * (frequencies(y, w) > 0.5), 3),
    "reward": Task(lambda p, y: 1 - softmax(p) @ (jnp.arange(3) == y), classes, likeliest, 3),
    # Coupled
    "soft F1": Task(
        soft_f1,
        binary,
        lambda y, w: SURE * np.sign(mean(y, w) - 0.4),
        scope="all",
        constant=lambda y, w: (1 - mean(y, w)) / (1 + mean(y, w)),
    ),
    "correlation": Task(correlation, amounts, mean, scope="all", constant=lambda y, w: 1),
    "group squared": Task(within_groups(jnp.square), amounts, mean, scope="group"),
    "group absolute": Task(within_groups(jnp.abs), amounts, quantiles(0.5), scope="group"),
}


def features(rng, n_rows, size):
    """And each row's signal. Few rows can show only a simple rule."""
    X = rng.uniform(size=(n_rows, 4))
    X[:, 0] = rng.permutation(n_rows) % 5
    if size < 1000:
        return X, 1.0 * (X[:, 0] > 2)
    return X, (X[:, 0] + 3 * (X[:, 1] > 0.6)) / 7


def _scan(fn, y, w):
    """The best of many scores, on a scale of amounts, of their logarithms, or of log-odds."""
    values = np.quantile(y, np.linspace(0, 1, 129))
    tries = np.concatenate([values, np.log(np.abs(values) + 1e-9), np.arange(-SURE, SURE + 1)])
    tries = np.unique(tries)
    for _ in range(2):
        totals = np.nan_to_num(_totals(fn, np.resize(tries, 320), *_padded(y, w)), nan=np.inf)
        best = totals[: len(tries)].argmin()
        found = tries[best]
        tries = np.linspace(tries[max(best - 1, 0)], tries[min(best + 1, len(tries) - 1)], 319)
        tries = np.sort(np.append(tries, found))
    return found


def _padded(y, w):
    """To a power of two, so that few shapes are compiled."""
    size = 1 << (len(y) - 1).bit_length()
    return np.resize(y, size), np.pad(w, (0, size - len(w)))


@jax.jit(static_argnums=0)
def _totals(fn, tries, y, w):
    return jax.lax.map(lambda p: w @ jax.vmap(fn, (None, 0))(p, y), tries)


class Cell(NamedTuple):
    loss: jb.Loss
    train: jb.Data
    X_new: np.ndarray
    loss_of: Callable  # the new rows' raw scores
    constant: float  # the loss of the best constant on the new rows
    best: float  # and that of the true rule

    @property
    def has_a_rule(self):
        """Not if the constant is as good, or a likelihood's scale can shrink to zero."""
        gain = self.constant - self.best
        return WORTH_LEARNING * abs(self.constant) < gain and self.best > -10

    def score(self, **params):
        """The share of the possible gain over the best constant that a fit gets on new rows.

        It is NaN if the fit is refused.
        """
        try:
            model = jb.fit(self.loss, self.train, verbose=0, **params)
        except (ValueError, FloatingPointError):
            return np.nan
        found = self.loss_of(model.predict_raw(self.X_new))
        return (self.constant - found) / (self.constant - self.best)


@cache
def _mean_loss(task):
    def of(raw, y, w):
        if task.scope == "all":
            return task.fn(raw, y, w)
        if task.scope == "row":
            return w @ jax.vmap(task.fn)(raw, y) / w.sum()
        raw, y, w = (a.reshape(-1, GROUP) for a in (raw, y, w))
        return jax.vmap(task.fn)(raw, y, w >= 0, w).mean()

    return jax.jit(of)


def make_cell(loss_name, target_name, size, seed=0):
    task, rng = LOSSES[loss_name], np.random.default_rng([seed, size])
    (X, z), (X_new, z_new) = features(rng, size, size), features(rng, NEW_ROWS, size)
    y, y_new = (1.0 * TARGETS[target_name](rng, signal) for signal in (z, z_new))
    marks = [y_new.mean(), np.quantile(y_new, 5 / 6)]
    y, y_new = task.sees(y, marks), task.sees(y_new, marks)
    spread = 1.5 * (target_name == "uneven weights")
    w, w_new = (rng.lognormal(0, spread, n) for n in (size, NEW_ROWS))

    def loss_of(raw):
        with jax.enable_x64(True):
            return float(_mean_loss(task)(np.asarray(raw, float), y_new, w_new))

    def best_in(levels):
        rule = task.rule or (lambda y, w: _scan(task.fn, y, w))
        distinct, level = np.unique(levels, return_inverse=True)
        with jax.enable_x64(True):
            found = [rule(y_new[level == i], w_new[level == i]) for i in range(len(distinct))]
        return loss_of(np.array(found)[level])

    constant = task.constant(y_new, w_new) if task.constant else best_in(0 * z_new)
    group = np.arange(size) // GROUP if task.scope == "group" else None
    train = jb.Data(X, y, weight=w, group=group)
    loss = jb.Loss(task.fn, task.n_outputs, scope=task.scope)
    return Cell(loss, train, X_new, loss_of, constant, best_in(z_new))


def best_other(cell):
    """The first score that passes with another `step` or a start from zero, or else the best."""
    best = -np.inf
    for step, start in list(product(("auto", "gradient", "newton"), (None, 0.0)))[1:]:
        with warnings.catch_warnings(action="ignore"):
            best = max(best, cell.score(step=step, base_score=start))
        if best >= PASS:
            break
    return best
