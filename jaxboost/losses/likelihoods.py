"""Losses that predict a whole distribution for each row: how to make one, and the built-ins."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads its parts on first use
from jax import lax
from jax.scipy.special import ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxboost.losses import checks, links
from jaxboost.losses.loss import Loss
from jaxboost.losses.numerics import clip_value, exp_remainder, log_rising_ratio, stirling_error
from jaxboost.metrics import Metric
from jaxboost.metrics.argument_order import refuse_targets_first
from jaxboost.metrics.pointwise import rmse
from jaxboost.runtime.arrays import Scalar, Vector
from jaxboost.runtime.forks import refuse_after_fork

Function = Callable[..., Any]

_QUADRATURE_POINTS = 7
_QUANTILE_DRAWS = 4096
_LEAST_SPREAD, _MOST_SPREAD = 1e-15, 1e16

Rule = tuple[Float[Array, "points *m"], Float[Array, " points"]]


@dataclass(frozen=True, kw_only=True)
class Likelihood(Loss):
    """A negative log-likelihood, which also turns predictions into samples and quantiles.

    Both methods take the output of `model.predict`, and any extras that the distribution names.
    They return JAX arrays for JAX arrays, and NumPy arrays otherwise.
    """

    sampler: Function
    inverse_cdf: Function | None = None

    def sample(self, prediction: Any, n: int = 1, seed: Any = 0, **extras: Any) -> Any:
        """Draw `n` targets for each row, with shape (rows, n, ...). `seed` may be a JAX key."""
        checks.whole("n", n)
        rows, extras = self._rows(prediction, extras)
        key = jax.random.key(seed) if isinstance(seed, int | np.integer) else seed
        draws = jax.vmap(lambda row, key, extras: _draw(self.sampler, row, key, n, extras))(
            rows, jax.random.split(key, len(rows)), extras
        )
        return draws if isinstance(prediction, jax.Array) else np.array(draws)

    def quantile(self, prediction: Any, levels: Any, **extras: Any) -> Any:
        """Quantiles of each row, with shape (rows, levels, ...), or (rows, ...) for one number.

        A distribution with no quantile function has them estimated from 4,096 draws.
        """
        for level in np.ravel(levels).tolist():
            checks.between("Each level", level, 0, 1)
        rows, extras = self._rows(prediction, extras)
        grid = jnp.asarray(np.ravel(levels), rows.dtype)

        def of_row(row_and_extras: tuple[Array, dict[str, Array]]) -> Array:
            row, extras = row_and_extras
            exact = _quantiles(self.inverse_cdf, row, grid, extras)
            if exact is not None:
                return exact
            draws = _draw(self.sampler, row, jax.random.key(0), _QUANTILE_DRAWS, extras)
            return jnp.quantile(draws.astype(row.dtype), grid, axis=0, method="nearest")

        found = lax.map(of_row, (rows, extras), batch_size=256)
        found = found if np.ndim(levels) else found[:, 0]
        return found if isinstance(prediction, jax.Array) else np.array(found)

    def _rows(self, prediction: Any, extras: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        refuse_after_fork()
        rows = jnp.asarray(prediction, float)
        if rows.ndim == 0 or (rows.ndim == 1 and self.n_outputs is not None):
            raise ValueError(
                f"prediction has shape {rows.shape}, but needs a row of parameters for each row "
                "of data. Pass the output of model.predict."
            )
        return rows, {name: jnp.asarray(values) for name, values in extras.items()}


def likelihood(
    density: Function,
    sample: Function | None = None,
    *,
    n_outputs: int | Callable[[np.ndarray], int] | None = None,
    link: Function | None = None,
    init: Any = None,
    quantile: Function | None = None,
    points: Function | None = None,
    draws: int = 32,
    check: Callable[[np.ndarray], None] | None = None,
    metric: str | Metric | None = None,
) -> Likelihood:
    """Make the negative log-likelihood of a distribution, trained with its expected Hessian.

    Each function sees one row, and gets the extras that it names. As elsewhere, `pred` is the raw
    score and `prediction` has been through `link`. Other arguments are those of `Loss`.

    Args:
        density: `density(pred, y)` is the log-density. Or, without `sample`, `density(prediction)`
            is a distribution with `log_prob` and `sample` methods, such as one of NumPyro's.
        sample: `sample(prediction, key)` draws one target.
        quantile: `quantile(prediction, level)` is the inverse of the distribution function.
        points: `points(pred)` gives (targets, weights), a quadrature rule for the distribution.
            The Hessian is averaged over these, or else over 7 quantiles, or else over draws.
        draws: The number of those draws. With 0, training uses the observed Hessian.
    """
    checks.whole("draws", draws, 0)
    if not callable(density) or (sample is None and "y" in _extras(density, 1)):
        raise TypeError(
            "likelihood takes a log-density (pred, y) and a sampler (prediction, key), or one "
            "function from a prediction to a distribution, such as NumPyro's."
        )
    refuse_targets_first(density, "log-density")
    named = _extras(link, 1) | _extras(points, 1) | _extras(quantile, 2) | _extras(sample, 2)
    named |= _extras(density, 1 if sample is None else 2)

    def predict(pred: Array, extras: dict[str, Array]) -> Array:
        return pred if link is None else _call(link, pred, **extras)

    if sample is None:
        log_density, sampler, inverse_cdf = _from_distribution(density, predict)
        inverse_cdf = quantile or inverse_cdf
    else:
        log_density, sampler, inverse_cdf = density, sample, quantile

    def fn(pred: Array, y: Array, **extras: Array) -> Float[Array, ""]:
        return -jnp.sum(_call(log_density, pred, y, **extras))

    def curvature(pred: Array, y: Array, **extras: Array) -> Float[Array, ""]:
        fixed = lax.stop_gradient(pred)
        targets, weights = lax.stop_gradient(
            _call(points, fixed, **extras)
            if points
            else _default_points(sampler, inverse_cdf, predict(fixed, extras), draws, extras)
        )
        losses = jax.vmap(lambda target: fn(pred, target, **extras))(targets.astype(y.dtype))
        return jnp.sum(weights / jnp.sum(weights) * losses).astype(pred.dtype)

    # Training hands a loss only the extras that its signature names.
    leading = [*inspect.signature(fn).parameters.values()][:2]
    for function in (fn, curvature):
        vars(function)["__signature__"] = inspect.Signature([*leading, *named.values()])
    return Likelihood(
        fn,
        n_outputs,
        link,
        init,
        curvature=curvature if draws or points else None,
        check=check,
        metric=metric,
        sampler=sampler,
        inverse_cdf=inverse_cdf,
    )


def _from_distribution(make: Function, predict: Function) -> tuple[Function, Function, Function]:
    def log_density(pred: Array, y: Array, **extras: Array) -> Array:
        return _call(make, predict(pred, extras), **extras).log_prob(y)

    def sampler(prediction: Array, key: Array, **extras: Array) -> Array:
        return _call(make, prediction, **extras).sample(key)

    def inverse_cdf(prediction: Array, level: Array, **extras: Array) -> Array | None:
        distribution = _call(make, prediction, **extras)
        try:
            return distribution.icdf(level)
        except (AttributeError, NotImplementedError, ImportError):
            return None  # NumPyro has none for many distributions, or needs another package

    return log_density, sampler, inverse_cdf


def _default_points(
    sampler: Function, inverse_cdf: Function | None, prediction: Array, draws: int, extras: dict
) -> tuple[Array, Array]:
    """Gauss-Hermite nodes carried over by the quantile function, or else fixed draws."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINTS)
    levels = jnp.asarray([NormalDist().cdf(z) for z in nodes])
    targets = _quantiles(inverse_cdf, prediction, levels, extras)
    if targets is not None:
        return targets, jnp.asarray(weights)
    return _draw(sampler, prediction, jax.random.key(0), draws, extras), jnp.ones(draws)


def _draw(sampler: Function, prediction: Array, key: Array, n: int, extras: dict) -> Array:
    return jax.vmap(lambda key: _call(sampler, prediction, key, **extras))(jax.random.split(key, n))


def _quantiles(fn: Function | None, prediction: Array, levels: Array, extras: dict) -> Array | None:
    return jax.vmap(lambda level: _call(fn, prediction, level, **extras))(levels) if fn else None


def _extras(fn: Function | None, skip: int) -> dict[str, inspect.Parameter]:
    """The parameters that `fn` names after its first `skip`."""
    parameters = [*inspect.signature(fn).parameters.values()][skip:] if fn else []
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {p.name: p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.kind in by_name}


def _call(fn: Function, /, *args: Array, **extras: Array) -> Any:
    """Call `fn` with those of the extras that it takes."""
    if inspect.getfullargspec(fn).varkw is None:
        extras = {name: extras[name] for name in _extras(fn, len(args)) if name in extras}
    return fn(*args, **extras)


def _centre_rmse(prediction: Float[Array, "n k"], y: Float[Array, "n *m"], weight: Array) -> Scalar:
    return rmse(prediction[:, 0] if y.ndim == 1 else prediction[:, : y.shape[1]], y, weight)


_RMSE = Metric(_centre_rmse, name="rmse", ignores_zero_weight=True)


def _standardize(residual: Array, log_scale: Array) -> Array:
    # The limits keep the square, and the Hessian, inside float32.
    return clip_value(residual * jnp.exp(-clip_value(log_scale, 40)), 1e9)


def _check_spread(y: np.ndarray) -> None:
    """The links hold a scale between e⁻⁴⁰ and e⁴⁰, and a fit needs some room on either side."""
    sample = np.asarray(y[:: max(1, len(y) // 4096)], np.float64)
    deviations = np.abs(sample - np.median(sample, axis=0))
    for column in deviations.reshape(len(sample), -1).T:
        if 0 < column.mean() < _LEAST_SPREAD or np.median(column) > _MOST_SPREAD:
            raise ValueError(
                f"y varies by about {column.mean():.3g}, and this likelihood handles from "
                f"{_LEAST_SPREAD:g} to {_MOST_SPREAD:g}. Rescale y towards 1."
            )


def _check_location_scale(y: np.ndarray) -> None:
    checks.finite_column(y)
    _check_spread(y)


def _normal(pred: Vector, y: Scalar) -> Scalar:
    return norm.logpdf(_standardize(y - pred[0], pred[1])) - pred[1]


def _normal_points(pred: Vector) -> Rule:
    # The Hessian is quadratic in y, so two points give its mean exactly.
    mean, deviation = links.location_scale(pred)
    return jnp.stack([mean - deviation, mean + deviation]), jnp.ones(2)


normal = likelihood(
    _normal,
    lambda prediction, key: prediction[0] + prediction[1] * jax.random.normal(key),
    n_outputs=2,
    link=links.location_scale,
    quantile=lambda prediction, level: prediction[0] + prediction[1] * ndtri(level),
    points=_normal_points,
    check=_check_location_scale,
    metric=_RMSE,
)


def _student_t(pred: Vector, y: Scalar) -> Scalar:
    z, df = _standardize(y - pred[0], pred[1]), links.location_scale_df(pred)[2]
    constant = log_rising_ratio(df / 2, 0.5) - jnp.log(2 * jnp.pi) / 2
    return constant - pred[1] - (df + 1) / 2 * jnp.log1p(z**2 / df)


def _student_t_points(pred: Vector) -> Rule:
    # The trapezoid rule after a change of variable that reaches far into the tails.
    location, scale, df = links.location_scale_df(pred)
    u = jnp.linspace(-2.1, 2.1, 24, dtype=pred.dtype)
    z, stretch = 3 * jnp.sinh(u + u**3 / 2), jnp.cosh(u + u**3 / 2) * (1 + 3 * u**2 / 2)
    return location + scale * z, stretch * (1 + z**2 / df) ** (-(df + 1) / 2)


def _student_t_quantile(prediction: Vector, level: Scalar) -> Scalar:
    def standard(df: Array, level: Array) -> np.ndarray:  # JAX has no inverse of the t's CDF
        return np.asarray(scipy.special.stdtrit(np.asarray(df), np.asarray(level)), level.dtype)

    location, scale, df = prediction
    shape = jax.ShapeDtypeStruct((), level.dtype)
    z = jax.pure_callback(standard, shape, df, level, vmap_method="broadcast_all")
    return location + scale * z


student_t = likelihood(
    _student_t,
    lambda prediction, key: prediction[0] + prediction[1] * jax.random.t(key, prediction[2]),
    n_outputs=3,
    link=links.location_scale_df,
    quantile=_student_t_quantile,
    points=_student_t_points,
    check=_check_location_scale,
    metric=_RMSE,
)


def _multivariate_normal(pred: Vector, y: Float[Array, " m"]) -> Scalar:
    mean, log_scale, whiten = links.split_normal(pred)
    residual = jnp.sum(whiten * (y - mean), axis=1)
    return jnp.sum(norm.logpdf(_standardize(residual, log_scale)) - log_scale)


def _multivariate_points(pred: Vector) -> Rule:
    # These 2m points have the right mean and covariance, which is all that the Hessian sees.
    mean, factor = links.mean_and_factor(pred)
    steps = jnp.concatenate([factor.T, -factor.T])
    return mean + len(mean) ** 0.5 * steps, jnp.ones(len(steps))


def _multivariate_sample(prediction: Vector, key: Array) -> Float[Array, " m"]:
    mean, deviation, correlation = links.split_normal(prediction)
    # Eigenvalues, as a Cholesky factor fails where a correlation has rounded to 1.
    values, vectors = jnp.linalg.eigh(correlation, UPLO="L", symmetrize_input=False)
    noise = jnp.sqrt(jnp.maximum(values, 0)) * jax.random.normal(key, mean.shape)
    return mean + deviation * jnp.sum(vectors * noise, axis=1)


def _multivariate_quantile(prediction: Vector, level: Scalar) -> Float[Array, " m"]:
    mean, deviation, _ = links.split_normal(prediction)
    return mean + deviation * ndtri(level)


def _check_multivariate(y: np.ndarray) -> None:
    if checks.count_columns(y) is None:
        raise ValueError(
            f"multivariate_normal needs two or more columns, but y has shape {y.shape}. "
            "For one, use normal."
        )
    checks.finite(y)
    _check_spread(y)


def _count_parameters(y: np.ndarray) -> int:
    _check_multivariate(y)
    return y.shape[1] * (y.shape[1] + 3) // 2


multivariate_normal = likelihood(
    _multivariate_normal,
    _multivariate_sample,
    n_outputs=_count_parameters,
    link=links.means_deviations_correlations,
    quantile=_multivariate_quantile,
    points=_multivariate_points,
    check=_check_multivariate,
    metric=_RMSE,
)


def _negative_binomial(pred: Vector, y: Scalar) -> Scalar:
    """The saddle-point form: two deviances, and Stirling's formula for the log-gammas.

    The textbook's terms are of size y log y, and float32 loses their sum at large counts.
    """
    dispersion, count = links.mean_dispersion(pred)[1], jnp.where(y > 0, y, 1)
    size, softplus = 1 / dispersion, jax.nn.softplus
    log_odds, seen_log_odds = (a + jnp.log(dispersion) for a in (pred[0], jnp.log(count)))
    deviance = size * exp_remainder(softplus(seen_log_odds) - softplus(log_odds))
    deviance += count * exp_remainder(softplus(-seen_log_odds) - softplus(-log_odds))
    spread = (jnp.log(2 * jnp.pi * count) + softplus(seen_log_odds)) / 2
    errors = stirling_error(count + size) - stirling_error(size) - stirling_error(count)
    return jnp.where(y > 0, errors - spread - deviance, -size * softplus(log_odds))


def _negative_binomial_sample(prediction: Vector, key: Array) -> Array:
    mean, dispersion = prediction
    rate_key, count_key = jax.random.split(key)
    rate = mean * dispersion * jax.random.gamma(rate_key, 1 / dispersion)
    return jax.random.poisson(count_key, rate)


# Drawing counts by rejection in every round would cost more than the trees do.
negative_binomial = likelihood(
    _negative_binomial,
    _negative_binomial_sample,
    n_outputs=2,
    link=links.mean_dispersion,
    draws=0,
    check=checks.non_negative,
    metric=_RMSE,
)
