"""Running a jaxpr one equation at a time, so that results can be looked at or replaced."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Literal

Visit = Callable[[Any, list[Any], Any], Any]


def interpret(closed: Any, arguments: Any, visit: Visit = lambda *seen: seen[-1]) -> list[Any]:
    """Jitted calls are opened up. `visit(equation, inputs, result)` gives the result to use."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name == "jit":
            results = interpret(equation.params["jaxpr"], inputs, visit)
        else:
            results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
            results = [visit(equation, inputs, result) for result in results]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
