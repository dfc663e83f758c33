"""A user's function, traced once, as a pytree that compiled code can be cached on.

Caching on the function's identity would train the wrong loss once a global that it reads has
changed, and would recompile for an equal function defined anew. So every fit traces it again.
Arrays that it closes over become leaves, and what it computes becomes the static key.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import Literal
from jax.tree_util import register_dataclass

from jaxboost.pytrees import static

_REMEMBERED = 64
_DERIVED: dict[tuple, tuple[bytes | None, list[Any]]] = {}


@dataclass(frozen=True)
class Program:
    digest: bytes
    jaxpr: Any = field(compare=False)
    results: Any = field(compare=False)


@register_dataclass
@dataclass(frozen=True)
class Traced:
    """Callable with arguments of the shapes that it was traced on."""

    constants: list[Any]
    program: Program = static()

    def __call__(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.program.results), results)


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """`args` are pytrees of arrays or of their shapes."""
    # A new lambda misses JAX's cache.
    closed, results = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    digest = hashlib.sha256(f"{closed.jaxpr}{jax.tree.structure((args, results))}".encode())
    _add_values(digest, closed.jaxpr)
    return Traced(list(closed.consts), Program(digest.digest(), closed.jaxpr, results))


def with_key_of(derive: Callable[..., Traced | None], fn: Traced, *args: Any) -> Traced | None:
    """Add `derive(fn, *args)` to the key, as a jaxpr does not show its custom derivative rules.

    That takes longer than a small fit's rounds, so it is done once for each program and its rules.
    """
    rules = _rules(fn.program.jaxpr)
    key = derive, fn.program.digest, jax.config.jax_enable_x64, *map(id, rules)
    if (known := _DERIVED.get(key)) is None:
        known = _combined_digest(fn, derive(fn, *args)), rules  # kept, so no other gets their ids
        if len(_DERIVED) >= _REMEMBERED:
            _DERIVED.clear()
        _DERIVED[key] = known
    return known[0] and Traced(fn.constants, replace(fn.program, digest=known[0]))


def _combined_digest(fn: Traced, other: Traced | None) -> bytes | None:
    if other is None:
        return None
    digest = hashlib.sha256(fn.program.digest + other.program.digest)
    for constant in other.constants:
        if not isinstance(constant, jax.core.Tracer):
            digest.update(_to_bytes(constant))
    return digest.digest()


def _rules(jaxpr: Any) -> list[Any]:
    """The equations with custom derivatives. JAX keeps those within a jitted function."""
    found = [equation for equation in jaxpr.eqns if "custom" in equation.primitive.name]
    return found + [r for e in jaxpr.eqns for inner in _inner_jaxprs(e) for r in _rules(inner)]


def _to_bytes(value: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _inner_jaxprs(equation: Any) -> list[Any]:
    values = [
        v
        for value in equation.params.values()
        for v in (value if isinstance(value, tuple) else [value])
    ]
    return [value for value in values if hasattr(value, "eqns")]


def _add_values(digest: Any, jaxpr: Any) -> None:
    """Add what a printed jaxpr rounds or leaves out: literals, and inner jaxprs' constants."""
    for variable in [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]:
        if isinstance(variable, Literal):
            digest.update(_to_bytes(variable.val))
    for equation in jaxpr.eqns:
        for inner in _inner_jaxprs(equation):
            for constant in getattr(inner, "consts", ()):
                digest.update(_to_bytes(constant))
            _add_values(digest, getattr(inner, "jaxpr", inner))


def uses_primitive(jaxpr: Any, names: set[str]) -> bool:
    return any(
        equation.primitive.name in names
        or any(uses_primitive(j, names) for j in _inner_jaxprs(equation))
        for equation in jaxpr.eqns
    )


def depends_on_first_argument(traced: Traced) -> bool:
    jaxpr = traced.program.jaxpr
    reached = {id(jaxpr.invars[0])}
    for equation in jaxpr.eqns:
        if any(id(variable) in reached for variable in equation.invars):
            reached.update(map(id, equation.outvars))
    return any(id(variable) in reached for variable in jaxpr.outvars)
