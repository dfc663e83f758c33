"""Calling a user's function with what it names, and explaining why it cannot be traced."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxboost.runtime.arrays import as_real, is_traced, real_dtype
from jaxboost.runtime.jaxprs import Traced, trace

# jax.nn.one_hot warns of float labels, which is an exception where warnings are errors.
_WRONG_DTYPE = (TypeError, IndexError, ValueError, DeprecationWarning)
_HOW_TO_SUPPLY = {
    "weight": "With scope='row', weights are applied for you: drop the argument",
    "params": "Pass loss_params=",
    "group": "Pass group=",
    "mask": "Use jb.Loss(fn, scope='group')",
}


def named_arguments(
    fn: Callable[..., Any],
    n_positional: int,
    extras: Collection[str],
    special: Collection[str],
    role: str,
) -> list[str]:
    """The extras and special names that `fn` takes after its positional arguments."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # some built-in callables have none
        return []
    try:
        taken = signature.bind_partial(*[None] * n_positional).arguments
    except TypeError:
        expected = ", ".join(("pred", "y", "mask")[:n_positional])
        raise TypeError(f"The {role} must take ({expected}), but it takes {signature}.") from None
    names = []
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            names += [extra for extra in extras if extra not in names and extra not in taken]
        elif name in taken or parameter.kind == parameter.VAR_POSITIONAL:
            continue
        elif name in extras or name in special:
            names.append(name)
        elif parameter.default is parameter.empty:
            cure = _HOW_TO_SUPPLY.get(name, f"Pass extras={{{name!r}: ...}} with these rows")
            raise TypeError(f"The {role} needs {name!r}, which was not given. {cure}.")
    return names


def shapes(tree: Any, drop_axes: int = 0) -> Any:
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(np.shape(a)[drop_axes:], jax.numpy.result_type(a)), tree
    )


def choose_dtypes(
    arrays: dict[str, Any], attempt: Callable[[dict[str, Any]], Traced]
) -> tuple[dict[str, Any], Traced]:
    """Make arrays floats, so that squaring a price cannot overflow, unless that fails to trace."""
    usual = {name: _usual_form(name, values) for name, values in arrays.items()}
    try:
        return usual, attempt(usual)
    except _WRONG_DTYPE as error:
        failure = error

    flags = {name: a for name, a in arrays.items() if a is not None and a.dtype == bool}
    whole = {name: _whole_form(values) for name, values in arrays.items()}
    whole = {name: values for name, values in whole.items() if values is not None}
    # Booleans come first, as ~y is not a negation for integers.
    for exact in [whole | flags] * bool(flags) + [whole] * bool(whole):
        try:
            chosen, traced = usual | exact, attempt(usual | exact)
        except _WRONG_DTYPE as error:
            if _wants_integers(failure):  # then that was not the user's mistake, and this is
                failure = error
            continue
        for name in exact:
            with suppress(*_WRONG_DTYPE):
                traced = attempt(chosen | {name: usual[name]})
                chosen[name] = usual[name]
        return chosen, traced
    if _wants_integers(failure):
        failure.add_note("y or an extra can be an index only if all its values are whole numbers.")
    raise failure


def _wants_integers(error: Exception) -> bool:
    return any(text in str(error) for text in ("Indexer must have integer", "must be of integer"))


def _usual_form(name: str, values: Any) -> Any:
    if values is None or (values.dtype == bool and name != "y"):
        return values
    real = as_real(values)
    if name != "y" and values.dtype.kind in "iu" and not is_traced(values):
        whole = _whole_form(values)
        with np.errstate(invalid="ignore"):
            rounded = (real.astype(values.dtype) != values).any()
        if whole is not None and rounded:  # ids that floats would merge
            return whole
    return real


def _whole_form(values: Any) -> Any:
    if values is None:
        return None
    if is_traced(values):
        return values.astype(np.int32) if values.dtype.kind in "biu" else None
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int32)
    if (whole == values).all():
        return whole
    return values if values.dtype.kind in "iu" and real_dtype() == np.float64 else None


def trace_explained(role: str, fn: Callable[..., Any], *args: Any) -> Traced:
    try:
        return trace(fn, *args)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"The {role} branches on a value with Python's `if`, `and`, `max` or the like, which "
            "JAX cannot trace. Use jnp.where(condition, a, b) or jnp.maximum."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"The {role} calls NumPy, math or float() on its arguments, which JAX cannot trace. "
            "Use jax.numpy throughout: jnp.log for np.log, and so on."
        ) from error
    except jax.errors.NonConcreteBooleanIndexError as error:
        raise TypeError(
            f"The {role} indexes with a boolean mask, whose result has no fixed shape. "
            "Use jnp.where(mask, values, 0)."
        ) from error


def require_scalar(traced: Traced, role: str, cure: str) -> None:
    result = traced.program.results
    if getattr(result, "shape", None) != ():
        kind = type(result).__name__
        found = f"shape {result.shape}" if hasattr(result, "shape") else f"a {kind}"
        raise TypeError(f"The {role} must return one number, but it returns {found}. {cure}")
