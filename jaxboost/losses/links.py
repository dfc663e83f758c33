"""Links of the built-in losses. Model files store them by name, so they have no settings."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.losses.numerics import clip_value


def sigmoid_of_double(pred: Float[Array, ""]) -> Float[Array, ""]:
    """The probability, from half its log-odds."""
    return jax.nn.sigmoid(2 * pred)


def ascending(pred: Float[Array, " k"]) -> Float[Array, " k"]:
    """Sort the outputs, so that quantiles never cross."""
    return jnp.sort(pred)


def location_scale(pred: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """(location, scale), from (location, log scale)."""
    return jnp.stack([pred[0], jnp.exp(clip_value(pred[1], 40))])


def location_scale_df(pred: Float[Array, " 3"]) -> Float[Array, " 3"]:
    """(location, scale, degrees of freedom). The last lies from 1 to 100, and is near 6 at 0."""
    # The slope of sigmoid itself rounds to zero at 17, from where a score could not come back.
    return jnp.append(location_scale(pred), 1 + 99 * jnp.exp(jax.nn.log_sigmoid(pred[2] - 3)))


def mean_dispersion(pred: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """(mean, dispersion), from their logs. The floor is as good as Poisson in float32."""
    return jnp.stack([jnp.exp(clip_value(pred[0], 40)), 1e-6 + jnp.exp(clip_value(pred[1], 16))])


def split_normal(
    packed: Float[Array, " k"],
) -> tuple[Float[Array, " m"], Float[Array, " m"], Float[Array, "m m"]]:
    """Unpack m centres, m spreads and a lower triangular matrix with ones on its diagonal."""
    m = (math.isqrt(9 + 8 * len(packed)) - 3) // 2
    rows = [jnp.pad(packed[2 * m + i * (i - 1) // 2 :][:i], (0, m - i)) for i in range(m)]
    return packed[:m], packed[m : 2 * m], jnp.stack(rows) + jnp.eye(m, dtype=packed.dtype)


def mean_and_factor(pred: Float[Array, " k"]) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    """The mean and the covariance's Cholesky factor.

    The raw matrix turns the residuals into independent ones, with the raw spreads as log scales.
    """
    mean, log_scale, whiten = split_normal(pred)
    # Forward substitution by hand, as solve_triangular makes a library call for each row of data.
    rows: list[Array] = []
    for i, row in enumerate(jnp.diag(jnp.exp(clip_value(log_scale, 40)))):
        rows.append(row - jnp.sum(whiten[i, :i, None] * jnp.stack(rows), axis=0) if i else row)
    return mean, jnp.stack(rows)


def means_deviations_correlations(pred: Float[Array, " k"]) -> Float[Array, " k"]:
    """m means, m standard deviations, then the correlations of (1, 0), (2, 0), (2, 1) and so on."""
    mean, factor = mean_and_factor(pred)
    deviation = jnp.linalg.norm(factor, axis=1)
    unit = factor / deviation[:, None]
    correlation = jnp.sum(unit[:, None] * unit, axis=2)
    return jnp.concatenate([mean, deviation, correlation[np.tril_indices(len(mean), -1)]])


def continuation(pred: Float[Array, " k"]) -> Float[Array, " k+1"]:
    """Probabilities of ordered classes, from the log-odds of passing each one, once there."""
    one = jnp.ones(1, pred.dtype)
    reach = jnp.concatenate([one, jnp.cumprod(jax.nn.sigmoid(pred))])
    return reach * jnp.concatenate([jax.nn.sigmoid(-pred), one])


LINKS: dict[str, Callable[..., Any]] = {
    "exp": jnp.exp,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "sigmoid_of_double": sigmoid_of_double,
    "ascending": ascending,
    "location_scale": location_scale,
    "location_scale_df": location_scale_df,
    "mean_dispersion": mean_dispersion,
    "means_deviations_correlations": means_deviations_correlations,
    "continuation": continuation,
}


def link_name(link: object) -> str | None:
    return next((name for name, known in LINKS.items() if link is known), None)


class PicklesLinkByName:
    """For a class with a `link`. A copy of a built-in one would not be known by name."""

    def __getstate__(self) -> dict[str, Any]:
        link = vars(self)["link"]
        return vars(self) | {"link": link_name(link) or link}

    def __setstate__(self, state: dict[str, Any]) -> None:
        link = state["link"]
        vars(self).update(state, link=LINKS[link] if isinstance(link, str) else link)
