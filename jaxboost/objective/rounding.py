"""Per-row arrays whose rounding to float32 would change what a function computes from them.

The values cannot tell: a timestamp that sets a slow decay can be rounded, and one that is
subtracted from another cannot. So where an array is at risk, the function is run in float64 too.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.objective.centring import COARSE, float32_steps
from jaxboost.runtime.arrays import is_traced, real_dtype

_TOLERANCE = 0.01  # of a result's typical deviation over the rows
_OWN_TOLERANCE = 1e-3  # of the result itself

Results = list[Float[np.ndarray, "..."]]


def is_at_risk(values: Any) -> bool:
    """Whether float32 loses whole units of these values, or much of a column's variation."""
    if values is None or is_traced(values) or real_dtype() == np.float64:
        return False
    if np.can_cast(values.dtype, np.float32) or not values.size:
        return False
    finite = np.where(np.isinf(values), np.nan, values)
    low, high = np.fmin.reduce(finite, axis=0), np.fmax.reduce(finite, axis=0)
    size = np.maximum(-low, high)
    suspect = (size > 2**24) | (float32_steps(high - low, size) < COARSE)
    return bool(suspect.any() and not np.array_equal(_rounded(values), values, equal_nan=True))


def warn_if_at_risk(name: str, values: Any) -> None:
    """For predictions that are JAX arrays, and so cannot be float64."""
    if is_at_risk(values):
        warnings.warn(
            f"Predictions in JAX are float32, which cannot hold all the digits of {name}. Predict "
            "on a NumPy X outside jax.jit, or enable x64.",
            stacklevel=3,
        )


def refuse_rounding(arrays: dict[str, Any], compute: Callable[[dict[str, Any]], Results]) -> None:
    """Raise an error if `compute(arrays)` is wrong because float32 cannot hold one of them."""
    suspects = [name for name, values in arrays.items() if is_at_risk(values)]
    if not suspects:
        return
    label = {name: name if name == "y" else f"extras[{name!r}]" for name in suspects}
    found = compute(arrays)
    with jax.enable_x64(True):
        try:
            exact = compute(arrays)
        except TypeError:
            warnings.warn(
                f"float32 cannot hold all the digits of {' and '.join(label.values())}, and the "
                "loss or a metric does not run in float64 to show whether that matters. Rescale "
                "amounts, take an origin from times, and number ids from 0.",
                stacklevel=2,
            )
            return
        if not _differ(found, exact):  # as when int32 arrays are only compared or subtracted
            return
        rounded = {name: arrays | {name: _rounded(arrays[name])} for name in suspects}
        culprits = [label[name] for name in suspects if _differ(compute(rounded[name]), exact)]
    if culprits:
        raise ValueError(
            f"float32 cannot hold all the digits of {' and '.join(culprits)}, and that changes the "
            "loss or a metric. Number ids from 0, as np.unique(ids, return_inverse=True)[1] does; "
            "take differences of times beforehand; or enable x64 with "
            "jax.config.update('jax_enable_x64', True)."
        )


def _rounded(values: np.ndarray) -> np.ndarray:
    """As float32 holds them. Integers stay integers, as the function may need."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32).astype(values.dtype)


def _differ(found: Results, exact: Results) -> bool:
    for a, b in zip(found, exact, strict=True):
        a, b = a[np.isfinite(b)], b[np.isfinite(b)]
        deviation = np.abs(b - np.median(b)).mean() if b.size else 0
        if not np.allclose(a, b, rtol=_OWN_TOLERANCE, atol=_TOLERANCE * deviation):
            return True
    return False
