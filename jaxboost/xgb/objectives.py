"""XGBoost's objectives: their losses, altered curvatures, starting scores and settings."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool
from scipy import special

from jaxboost import losses
from jaxboost.losses import Loss, checks
from jaxboost.losses.numerics import log_running_sum
from jaxboost.metrics.ordering import discount, gain, run_last, run_starts
from jaxboost.runtime.arrays import Column, Scalar, as_real
from jaxboost.xgb import smoothed

_LINK_INVERSES: dict[Any, Any] = {None: np.asarray, jax.nn.sigmoid: special.logit, jnp.exp: np.log}
DEFAULT_TOP = 32  # the rows of a group that ranking looks at, even in a metric with no @k
_NO_PAIR_LIMIT = 2**32 - 1  # how XGBoost's files say "the default"


def parabola(step: Array, y: Any, grad: Any, hess: Any) -> Scalar:
    """A loss with these derivatives at `step` zero, for objectives that have no function."""
    return jnp.sum(step * (grad + hess * step / 2))


def risk_sets(score: Column, y: Column) -> tuple[Array, Column]:
    """The rows from the latest time back, and the log of the total risk at each one's time."""
    order = jnp.argsort(-jnp.abs(y))
    tie_start = run_starts(jnp.abs(y)[order])
    first = jnp.arange(len(y)) == 0
    return order, log_running_sum(score[order], first)[run_last(tie_start)]


def _cox_loss(pred: Column, y: Column, weight: Column) -> Scalar:
    """A negative time is censored. Weights scale a row's derivatives, and not its risk."""
    score = lax.stop_gradient(pred)
    # Reversed twice, so that time ascends and tied rows stay in the order of the input.
    order, log_risk = risk_sets(score[::-1], y[::-1])
    order, log_risk = (len(y) - 1 - order)[::-1], log_risk[::-1]
    event, first = y[order] > 0, jnp.arange(len(y)) == 0

    def share(power: int) -> Column:
        events_so_far = log_running_sum(jnp.where(event, -power * log_risk, -1e30), first)
        return jnp.zeros_like(score).at[order].set(jnp.exp(power * score[order] + events_so_far))

    grad, hess = share(1) - (y > 0), share(1) - share(2)
    return parabola(pred - score, y, weight * grad, weight * hess)


_COX = Loss(_cox_loss, link=jnp.exp, scope="all")


def lambdamart(
    ndcg: bool, top: int, exp_gain: bool, by_total: bool, by_gap: bool, check: Any
) -> Loss:
    """Pairs each of a group's `top` rows with all below it, weighted by changes in NDCG or not."""

    def fn(pred: Column, y: Column, mask: Bool[Array, " n"], weight: Column) -> Scalar:
        n, k = len(pred), min(len(pred), top)
        order = jnp.argsort(jnp.where(mask, -lax.stop_gradient(pred), jnp.inf))
        score, y, mask, place = lax.stop_gradient(pred)[order], y[order], mask[order], jnp.arange(n)
        sign, gap = jnp.sign(y[:k, None] - y), score[:k, None] - score
        size = jnp.abs(sign) * ((place[:k, None] < place) & mask)
        if ndcg:
            gains = jnp.where(mask, gain(y, y.max()) if exp_gain else y, 0)
            worth = discount(place, n).astype(score.dtype)
            ideal = jnp.sum(lax.top_k(gains, k)[0] * worth[:k])
            swap = jnp.abs(gains[:k, None] - gains) * (worth[:k, None] - worth)
            size *= swap / jnp.where(ideal > 0, ideal, 1)
        if by_gap:
            size /= jnp.where(jnp.all(gap[0] == 0, where=mask), 1, jnp.abs(gap) + 0.01)
        wrong = jax.nn.sigmoid(-sign * gap)
        slope, bend = size * wrong, 2 * size * wrong * (1 - wrong)
        grad = (sign * slope).sum(axis=0).at[:k].add(-(sign * slope).sum(axis=1))
        hess = bend.sum(axis=0).at[:k].add(bend.sum(axis=1))
        total = 2 * slope.sum() + 1e-30
        scale = weight[0] * (jnp.log1p(total) / (total * jnp.log(2)) if by_total else 1)
        return parabola(pred[order] - score, y, scale * grad, scale * hess)

    return Loss(fn, scope="group", check=check)


@dataclass(frozen=True)
class XGBObjective:
    """What an objective's name and settings mean."""

    name: str | None  # None for a JAX function
    loss: Loss
    metric: str | None  # the default one
    # `start(y, weight)` estimates the raw intercept. "newton" is one Newton step from zero, and
    # "search" is the constant that minimises the loss.
    start: Callable[..., Any] | str
    section: str | None = None  # what XGBoost's files call `settings`
    settings: dict[str, Any] = field(default_factory=dict)  # the parameters that it uses

    def to_raw(self, base_score: Any) -> np.ndarray:
        """A `base_score` is on the prediction's scale, except for softmax and JAX functions."""
        link = self.loss.link if self.name else None
        with np.errstate(all="ignore"):
            raw = _LINK_INVERSES.get(link, np.asarray)(np.asarray(base_score, float))
        if not np.isfinite(raw).all():
            raise ValueError(f"base_score={base_score} is not a value that {self.name} predicts.")
        return raw

    def from_raw(self, intercept: Any) -> np.ndarray:
        link = self.loss.link if self.name else None
        return np.asarray(link(intercept) if link in (jax.nn.sigmoid, jnp.exp) else intercept)

    def to_json(self) -> dict[str, Any]:
        """The `learner.objective` block of XGBoost's files."""
        settings = {
            key: str(int(value) if isinstance(value, bool) else value)
            for key, value in self.settings.items()
        }
        return {"name": self.name} | ({self.section: settings} if self.section else {})


def params_from_json(block: dict[str, Any]) -> dict[str, Any]:
    sections = [value for value in block.values() if isinstance(value, dict)]
    settings = {key: value for part in sections for key, value in part.items()}
    for key in "lambdarank_pair_method", "lambdarank_unbiased", "lambdarank_bias_norm":
        settings.pop(key, None)  # how it was trained must not keep a model from predicting
    return {"objective": block["name"]} | settings


def read_objective(params: dict[str, Any]) -> XGBObjective:
    default = "multi:softmax" if params.get("num_class", 0) > 1 else "reg:squarederror"
    name = params.get("objective", default)
    if not isinstance(name, str):
        return XGBObjective(None, losses.as_loss(name), None, "search")
    name = "reg:squarederror" if name == "reg:linear" else name
    if name not in _BUILDERS:
        nearest = difflib.get_close_matches(name, _BUILDERS, 1, 0)[0]
        raise ValueError(
            f"jaxboost.xgb has no objective {name!r}. Did you mean {nearest!r}? It has "
            f"{', '.join(_BUILDERS)}, and takes any JAX function or jb.Loss."
        )
    if params.get("num_class", 0) > 1 and not name.startswith("multi:"):
        raise ValueError(f"num_class needs multi:softmax or multi:softprob, not {name}.")
    return _BUILDERS[name](name, params)


def _mean(loss: Loss) -> Callable[..., Any]:
    def start(y: np.ndarray, weight: Any) -> Any:
        mean = np.average(y.astype(float), axis=0, weights=weight)
        if loss.link is not None:  # all labels may be 0, or 1
            mean = np.clip(mean, 1e-6, 1 - 1e-6 if loss.link is jax.nn.sigmoid else None)
        return _LINK_INVERSES[loss.link](mean)

    return start


def _plain(loss: Loss, metric: str) -> Callable[..., XGBObjective]:
    def build(name: str, params: dict[str, Any]) -> XGBObjective:
        settings = {"scale_pos_weight": params.get("scale_pos_weight", 1)}
        checks.between("scale_pos_weight", settings["scale_pos_weight"], 0, or_low=True)
        start = _mean(loss) if settings["scale_pos_weight"] == 1 else "newton"
        return XGBObjective(name, loss, metric, start, "reg_loss_param", settings)

    return build


def _poisson(name: str, params: dict[str, Any]) -> XGBObjective:
    settings = {"max_delta_step": params.get("max_delta_step", 0.7)}
    factor = np.exp(settings["max_delta_step"]).item()
    loss = replace(losses.poisson, curvature=lambda pred, y: factor * losses.poisson(pred, y))
    section = "poisson_regression_param"
    return XGBObjective(name, loss, "poisson-nloglik", _mean(loss), section, settings)


def _tweedie(name: str, params: dict[str, Any]) -> XGBObjective:
    power = params.get("tweedie_variance_power", 1.5)
    loss = losses.poisson if power == 1 else losses.tweedie(power)
    section, settings = "tweedie_regression_param", {"tweedie_variance_power": power}
    return XGBObjective(name, loss, f"tweedie-nloglik@{power:g}", _mean(loss), section, settings)


def _pseudo_huber(name: str, params: dict[str, Any]) -> XGBObjective:
    settings = {"huber_slope": params.get("huber_slope", 1)}
    loss = losses.pseudo_huber(settings["huber_slope"])
    return XGBObjective(name, loss, "mphe", "newton", "pseudo_huber_param", settings)


def _of_residuals(derivatives: Callable[..., smoothed.Pair], n_outputs: Any, check: Any) -> Loss:
    def fn(pred: Array, y: Array, weight: Column) -> Scalar:
        pred, y = (a.reshape(len(a), -1) for a in (pred, y))
        score = lax.stop_gradient(pred)
        return parabola(pred - score, y, *derivatives(score - y, weight[:, None]))

    return Loss(fn, n_outputs, scope="all", check=check)


def _absolute(name: str, params: dict[str, Any]) -> XGBObjective:
    def start(y: np.ndarray, weight: Any) -> np.ndarray:
        y, weight = y.reshape(len(y), -1), np.ones(len(y)) if weight is None else weight
        mean = np.average(y.astype(float), axis=0, weights=weight)
        g, h = np.sum(smoothed.absolute(mean - y, weight[:, None]), axis=1, dtype=float)
        return mean - g / h

    loss = _of_residuals(smoothed.absolute, checks.count_columns, checks.finite)
    return XGBObjective(name, loss, "mae", start)


def _quantile(name: str, params: dict[str, Any]) -> XGBObjective:
    if "quantile_alpha" not in params:
        raise ValueError(f"{name} needs quantile_alpha, such as 0.9 or [0.1, 0.9].")
    levels = np.ravel(params["quantile_alpha"]).tolist()
    for level in levels:
        checks.between("quantile_alpha", level, 0, 1)

    def start(y: np.ndarray, weight: Any) -> np.ndarray:
        method = "weibull" if weight is None else "inverted_cdf"
        return np.quantile(y.ravel(), levels, method=method, weights=weight)

    n_outputs = len(levels) if len(levels) > 1 else None
    derivatives = partial(smoothed.quantile, as_real(levels))
    loss = _of_residuals(derivatives, n_outputs, checks.finite_column)
    section, settings = "quantile_loss_param", {"quantile_alpha": levels}
    return XGBObjective(name, loss, "quantile", start, section, settings)


def _softmax(name: str, params: dict[str, Any]) -> XGBObjective:
    k = int(params.get("num_class", 0))
    if k < 2:
        raise ValueError(f"{name} needs num_class, the number of classes, which is at least 2.")

    def check(y: np.ndarray) -> None:
        checks.one_column(y)
        checks.require(y, np.isin(y, range(k)), f"With num_class={k}, labels are 0 to {k - 1}.")

    def start(y: np.ndarray, weight: Any) -> np.ndarray:
        totals = np.bincount(y.astype(int), weight, k)
        raw = np.log(totals / totals.sum() + 1e-6)
        return raw - raw.mean()

    doubled = lambda pred, y: 2 * losses.softmax(pred, y)
    loss = replace(losses.softmax, n_outputs=k, check=check, curvature=doubled)
    return XGBObjective(name, loss, "mlogloss", start, "softmax_multiclass_param", {"num_class": k})


def _rank(name: str, params: dict[str, Any]) -> XGBObjective:
    defaults = {
        "lambdarank_num_pair_per_sample": _NO_PAIR_LIMIT,
        "ndcg_exp_gain": True,
        "lambdarank_normalization": True,
        "lambdarank_score_normalization": True,
    }
    settings = {key: int(params.get(key, value)) for key, value in defaults.items()}
    top, exp_gain, by_total, by_gap = settings.values()
    checks.between("lambdarank_num_pair_per_sample", top, 0)
    top = DEFAULT_TOP if top == _NO_PAIR_LIMIT else top
    flags = bool(exp_gain), bool(by_total), bool(by_gap)
    loss = lambdamart(name == "rank:ndcg", top, *flags, check=losses.pairwise.check)
    saved = settings | {"lambdarank_pair_method": "topk"}
    return XGBObjective(name, loss, f"ndcg@{top}", lambda *_: 0, "lambdarank_param", saved)


def _cox(name: str, params: dict[str, Any]) -> XGBObjective:
    loss = replace(_COX, check=checks.finite_column)
    return XGBObjective(name, loss, "cox-nloglik", "newton")


_BUILDERS: dict[str, Callable[..., XGBObjective]] = {
    "reg:squarederror": _plain(losses.squared, "rmse"),
    "reg:logistic": _plain(losses.multilabel, "rmse"),
    "reg:absoluteerror": _absolute,
    "reg:quantileerror": _quantile,
    "reg:pseudohubererror": _pseudo_huber,
    "reg:gamma": _plain(losses.gamma, "gamma-deviance"),
    "reg:tweedie": _tweedie,
    "binary:logistic": _plain(losses.multilabel, "logloss"),
    "binary:logitraw": _plain(replace(losses.multilabel, link=None), "logloss"),
    "count:poisson": _poisson,
    "multi:softmax": _softmax,
    "multi:softprob": _softmax,
    "rank:pairwise": _rank,
    "rank:ndcg": _rank,
    "survival:cox": _cox,
}
