"""Checks of targets and settings that the built-in losses share."""

import math

import jax
import numpy as np

from jaxboost.runtime.arrays import is_traced


def require(y: np.ndarray, ok: np.ndarray, cure: str) -> None:
    """Raise an error that names the first row where `ok` is false."""
    if not ok.all():
        row = int(np.argwhere(~ok)[0, 0])
        raise ValueError(f"Row {row} of y is {y[row].tolist()}. {cure}")


def one_column(y: np.ndarray) -> None:
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"This loss takes one target a row, but y has shape {y.shape}. Pass one column."
        )


def columns(y: np.ndarray, *names: str) -> np.ndarray:
    """The columns of `y`, which must be as many as their names."""
    if y.shape[1:] != (len(names),):
        listed = ", ".join(names)
        raise ValueError(
            f"This loss takes y with columns ({listed}), but y has shape {y.shape}. "
            f"Pass np.column_stack([{listed}])."
        )
    return y.T


def finite(y: np.ndarray) -> None:
    require(y, np.isfinite(y), "Targets must be finite: drop the row or fill it in.")


def finite_column(y: np.ndarray) -> None:
    one_column(y)
    finite(y)


def non_negative(y: np.ndarray) -> None:
    finite_column(y)
    require(y, y >= 0, "Counts and amounts cannot be negative: drop the row, or use squared loss.")


def count_columns(y: np.ndarray) -> int | None:
    """One output for each column of `y`, or a scalar for a single column."""
    return y.shape[1] if y.ndim > 1 and y.shape[1] > 1 else None


def between(
    name: str, value: float, low: float, high: float = math.inf, *, or_low: bool = False
) -> None:
    """Check that a setting lies between two limits. A traced one cannot be checked."""
    if isinstance(value, jax.Array) and is_traced(value):
        return
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (is_number and (low < value < high or (or_low and value == low))):
        lower = f"at least {low}" if or_low else f"above {low}"
        upper = "finite" if high == math.inf else f"below {high}"
        raise ValueError(f"{name} must be a number that is {lower} and {upper}, not {value!r}.")


def whole(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
