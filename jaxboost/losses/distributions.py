"""Likelihoods, which predict a whole distribution for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads its parts on first use
from jax.scipy.special import gammaln, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxboost.losses import checks, links
from jaxboost.losses.density import likelihood
from jaxboost.losses.numerics import clip_value, log_rising_ratio
from jaxboost.metrics import Metric
from jaxboost.metrics.pointwise import rmse

Scalar = Float[Array, ""]
Vector = Float[Array, " k"]
Rule = tuple[Float[Array, "points *m"], Float[Array, " points"]]


def _centre_rmse(prediction: Float[Array, "n k"], y: Float[Array, "n *m"], weight: Array) -> Scalar:
    return rmse(prediction[:, 0] if y.ndim == 1 else prediction[:, : y.shape[1]], y, weight)


_RMSE = Metric(_centre_rmse, name="rmse", ignores_zero_weight=True)


def _standardize(residual: Array, log_scale: Array) -> Array:
    # The limits keep the square, and the Hessian, inside float32.
    return clip_value(residual * jnp.exp(-clip_value(log_scale, 40)), 1e9)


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
    check=checks.finite_column,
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
    check=checks.finite_column,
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
    size = 1 / links.mean_dispersion(pred)[1]
    log_odds = pred[0] - jnp.log(size)
    constant = log_rising_ratio(size, y) - gammaln(y + 1)
    return constant + y * pred[0] - (y + size) * jax.nn.softplus(log_odds)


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
