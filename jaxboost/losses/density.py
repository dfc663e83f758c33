"""Make a loss from a probability distribution."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.losses import checks
from jaxboost.losses.loss import Loss
from jaxboost.metrics import Metric

Function = Callable[..., Any]

_QUADRATURE_POINTS = 7
_QUANTILE_DRAWS = 4096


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
    targets = _quantiles(
        inverse_cdf, prediction, jnp.asarray([NormalDist().cdf(z) for z in nodes]), extras
    )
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
    return {
        p.name: p.replace(kind=p.KEYWORD_ONLY)
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def _call(fn: Function, /, *args: Array, **extras: Array) -> Any:
    """Call `fn` with those of the extras that it takes."""
    if inspect.getfullargspec(fn).varkw is None:
        extras = {name: extras[name] for name in _extras(fn, len(args)) if name in extras}
    return fn(*args, **extras)
