"""Losses for times to an event, some of which are censored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float, Shaped

from jaxboost.losses import checks
from jaxboost.losses.loss import Loss
from jaxboost.losses.numerics import log_running_sum, safe_exp
from jaxboost.metrics import Metric
from jaxboost.metrics.ordering import concordance, run_last, run_starts
from jaxboost.runtime.arrays import Column, Scalar


def _check_events(y: np.ndarray) -> None:
    _, event = checks.columns(y, "time", "event")
    checks.finite(y)
    cure = "The columns are (time, event): set event to 1 if it was seen and to 0 if censored."
    checks.require(y, (event == 0) | (event == 1), cure)


def _cox(
    pred: Column,
    y: Float[Array, "n 2"],
    weight: Column | None = None,
    strata: Shaped[Array, " n"] | None = None,
) -> Scalar:
    """The negative log partial likelihood per event, with Breslow's rule for ties."""
    weight = jnp.ones_like(pred) if weight is None else weight / jnp.mean(weight)
    # From the latest time back, a risk set is all the rows so far, to the end of their tie.
    order = jnp.lexsort((-y[:, 0],) if strata is None else (-y[:, 0], strata))
    pred, weight, (time, event) = pred[order], weight[order], y[order].T
    restart = run_starts(jnp.zeros_like(time) if strata is None else strata[order])
    log_risk = jnp.where(weight > 0, pred + jnp.log(jnp.where(weight > 0, weight, 1)), -1e30)
    at_risk = log_running_sum(log_risk, restart)[run_last(restart | run_starts(time))]
    events = jnp.sum(weight * event)
    return jnp.sum(weight * event * (at_risk - pred)) / jnp.where(events > 0, events, 1)


cox = Loss(_cox, link=jnp.exp, scope="all", check=_check_events, metric="concordance")


def survival_curves(
    prediction: Any,
    times: Any,
    *,
    train_prediction: Any,
    train_y: Any,
    train_weight: Any = None,
    strata: Any = None,
    train_strata: Any = None,
) -> Float[np.ndarray, "rows times"]:
    """Each row's chance of surviving past each of `times`, under a model trained with `cox`.

    Both predictions are hazard ratios, from `model.predict`. The training rows give Breslow's
    estimate of the baseline hazard, one for each stratum.
    """
    risk, times = np.asarray(prediction, float).ravel(), np.asarray(times, float).ravel()
    train_y = np.asarray(train_y, float)
    _check_events(train_y)
    if (strata is None) != (train_strata is None):
        raise ValueError("Pass both strata and train_strata, or neither.")
    train_risk = _per_row("train_prediction", train_prediction, len(train_y))
    weight = _per_row("train_weight", train_weight, len(train_y))
    train_strata = _per_row("train_strata", train_strata, len(train_y))
    strata = _per_row("strata", strata, len(risk))
    if not (np.all(risk >= 0) and np.all(train_risk >= 0)):
        raise ValueError("Hazard ratios cannot be negative or NaN. Use predict, not predict_raw.")

    curves = np.empty((len(risk), len(times)))
    for stratum in np.unique(strata):
        rows, wanted = (train_strata == stratum) & (weight > 0), strata == stratum
        if not rows.any():
            raise ValueError(f"Stratum {stratum} has no training rows, so it has no baseline.")
        steps, step = np.unique(train_y[rows, 0], return_inverse=True)
        events = np.bincount(step, weight[rows] * train_y[rows, 1])
        at_risk = np.bincount(step, weight[rows] * train_risk[rows])[::-1].cumsum()[::-1]
        hazard = np.append(0, np.cumsum(events / at_risk))[np.searchsorted(steps, times, "right")]
        curves[wanted] = np.exp(-np.outer(risk[wanted], hazard))
    return curves


def _per_row(name: str, values: Any, n: int) -> np.ndarray:
    values = np.ones(n) if values is None else np.asarray(values)
    if values.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), one value a row, not {values.shape}.")
    return values


class _Noise(NamedTuple):
    log_pdf: Callable[[Scalar], Scalar]
    log_cdf: Callable[[Scalar], Scalar]
    log_sf: Callable[[Scalar], Scalar]


def _normal_log_cdf(z: Scalar) -> Scalar:
    # The derivatives of norm.logcdf cancel far into the tail, so Mills' series takes over.
    far = z < -8
    tail = jnp.where(far, z, -8)
    u = (1 / tail) ** 2
    series = norm.logpdf(tail) - jnp.log(-tail) + jnp.log1p(u * (-1 + u * (3 - 15 * u)))
    return jnp.where(far, series, norm.logcdf(jnp.where(far, 0, jnp.minimum(z, 8))))


def _extreme_log_cdf(z: Scalar) -> Scalar:
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -16, 5)))))


_NOISES = {
    "normal": _Noise(norm.logpdf, _normal_log_cdf, lambda z: _normal_log_cdf(-z)),
    "logistic": _Noise(
        lambda z: jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z),
        jax.nn.log_sigmoid,
        lambda z: jax.nn.log_sigmoid(-z),
    ),
    "extreme": _Noise(lambda z: z - safe_exp(z), _extreme_log_cdf, lambda z: -safe_exp(z)),
}


def _log_mass(noise: _Noise, low: Scalar, high: Scalar) -> Scalar:
    """log P(low < Z < high), measured from the nearer tail, where it does not cancel."""
    outer = jnp.where(low > 0, noise.log_sf(low), noise.log_cdf(high))
    inner = jnp.where(low > 0, noise.log_sf(high), noise.log_cdf(low))
    return outer + jnp.log(-jnp.expm1(jnp.minimum(inner - outer, -1e-6)))


def _check_intervals(y: np.ndarray) -> None:
    lower, upper = checks.columns(y, "lower", "upper")
    cure = (
        "The columns (lower, upper) need 0 <= lower <= upper, a finite lower and an upper above "
        "0. Use (t, t) for an event at time t, and (t, inf) for a row censored there."
    )
    checks.require(y, np.isfinite(lower) & (lower >= 0) & (lower <= upper) & (upper > 0), cure)


def _time_concordance(prediction: Column, y: Float[Array, "n 2"], weight: Column) -> Scalar:
    return concordance(-prediction, jnp.stack([y[:, 0], y[:, 0] == y[:, 1]], axis=1), weight)


def aft(distribution: str = "normal", scale: float = 1.0) -> Loss:
    """Accelerated failure time: log T = pred + `scale` · Z, with T between (lower, upper).

    Z is "normal", "logistic" or "extreme", which makes T log-normal, log-logistic or Weibull.
    """
    if distribution not in _NOISES:
        raise ValueError(f"distribution must be one of {list(_NOISES)}, not {distribution!r}.")
    checks.between("scale", scale, 0)
    noise = _NOISES[distribution]

    def fn(pred: Scalar, y: Float[Array, " 2"]) -> Scalar:
        # Open ends get a stand-in, as a branch that is not taken must still be finite.
        closed = (y > 0) & (y < jnp.inf)
        lower, upper = jnp.where(closed, y, 1)
        low, high = (jnp.log(lower) - pred) / scale, (jnp.log(upper) - pred) / scale
        width = jnp.where(lower < upper, jnp.log1p((upper - lower) / lower), 1 / lower) / scale
        # An exact time has a density, which also serves an interval too narrow to subtract.
        narrow = (lower == upper) | (width < 0.01)
        density = noise.log_pdf((low + high) / 2) + jnp.log(width)
        bounded = jnp.where(narrow, density, _log_mass(noise, low, high))
        cases = [closed.all(), closed[0], closed[1]]
        return -jnp.select(cases, [bounded, noise.log_sf(low), noise.log_cdf(high)], 0)

    metric = Metric(_time_concordance, True, name="concordance", ignores_zero_weight=True)
    return Loss(fn, link=jnp.exp, check=_check_intervals, metric=metric)
