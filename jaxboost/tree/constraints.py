"""Monotone and interaction constraints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.data.schema import Schema
from jaxboost.runtime.arrays import AnyArray, clip
from jaxboost.tree.structure import child_places


class Constraints(NamedTuple):
    """Either array has no rows if it constrains nothing."""

    monotone: Int[AnyArray, "features outputs"]
    interactions: Bool[AnyArray, "lists features"]


def read_constraints(
    monotone: Any, interactions: Any, schema: Schema, n_outputs: int
) -> Constraints:
    signs = _read_monotone(monotone, schema, n_outputs)
    return Constraints(signs, _read_interactions(interactions, schema))


def _position(schema: Schema, column: Any, parameter: str) -> int:
    try:
        return schema.position(column)
    except ValueError as error:
        raise ValueError(f"{parameter}: {error}") from None


def _read_monotone(given: Any, schema: Schema, n_outputs: int) -> np.ndarray:
    signs = np.zeros((schema.n_features, n_outputs), np.int8)
    if given is not None and not isinstance(given, Mapping):
        if not isinstance(given, list | tuple | np.ndarray) or len(given) != schema.n_features:
            raise ValueError(
                f"monotone_constraints must list a sign for each of X's {schema.n_features} "
                f"columns, or be a dict such as {{'age': 1}}, not {given!r}."
            )
        given = dict(enumerate(given))
    for column, sign in (given or {}).items():
        feature = _position(schema, column, "monotone_constraints")
        if np.shape(sign) not in ((), (n_outputs,)) or not np.isin(sign, (-1, 0, 1)).all():
            raise ValueError(
                f"monotone_constraints for column {column!r} must be 1, -1 or 0, or a list of "
                f"{n_outputs} of them, one for each output, not {sign!r}."
            )
        signs[feature] = sign
        if signs[feature].any() and schema.categories and schema.categories[feature] is not None:
            raise ValueError(
                f"monotone_constraints: column {column!r} is categorical, so it has no order. "
                "Encode it as numbers."
            )
    return signs if signs.any() else signs[:0]


def _read_interactions(given: Any, schema: Schema) -> np.ndarray:
    given = () if given is None else given
    containers = list | tuple | set | np.ndarray
    if not isinstance(given, containers) or not all(isinstance(c, containers) for c in given):
        raise ValueError(
            "interaction_constraints must be lists of columns, such as [[0, 1], [2]], "
            f"not {given!r}."
        )
    members = np.zeros((len(given), schema.n_features), bool)
    for row, columns in zip(members, given, strict=True):
        row[[_position(schema, column, "interaction_constraints") for column in columns]] = True
    return members


def child_bounds(
    bounds: Float[Array, "w 2 k"], values: Float[Array, "w 2 k"], direction: Int[Array, "w k"]
) -> Float[Array, "w 2 2 k"]:
    """Both children's bounds, which meet midway between their values where there is a direction."""
    low, high = bounds[:, 0], bounds[:, 1]
    middle = clip(values, low[:, None], high[:, None]).mean(axis=1)

    def side(is_lower: Array, is_upper: Array) -> Array:
        return jnp.stack([jnp.where(is_upper, middle, low), jnp.where(is_lower, middle, high)], 1)

    return jnp.stack([side(direction > 0, direction < 0), side(direction < 0, direction > 0)], 1)


def monotone_bounds(
    left: Int[AnyArray, " nodes"], direction: Int[Array, "nodes k"], means: Float[Array, "nodes k"]
) -> Float[Array, "nodes 2 k"]:
    """Bounds that make leaves of any values monotone, from the mean leaf under each node."""
    children = child_places(left, len(left))

    def pass_down(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        bounds, frontier = loop
        inherited = child_bounds(bounds, means[children], direction)
        bounds = bounds.at[children].set(inherited, mode="drop")
        return bounds, jnp.zeros_like(frontier).at[children].set(frontier[:, None], mode="drop")

    free = jnp.stack([jnp.full_like(means, -jnp.inf), jnp.full_like(means, jnp.inf)], axis=1)
    root = jnp.arange(len(left)) == 0
    return lax.while_loop(lambda loop: loop[1].any(), pass_down, (free, root))[0]
