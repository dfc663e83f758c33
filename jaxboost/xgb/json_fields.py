"""Reading the plain fields of XGBoost's JSON model, none of which can be trusted."""

from typing import Any

import numpy as np

from jaxboost.model.validation import require


def read_count(block: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    """XGBoost writes its parameters as text."""
    text = block[name]
    fits = isinstance(text, str) and text.isdecimal() and least <= int(text) <= most
    require(fits, f"its {name!r} is {text!r}, not a number from {least} to {most} as text")
    return int(text)


def read_array(block: Any, name: str, dtype: Any, length: int | None = None) -> np.ndarray:
    """A list of numbers as `np.int64` or `np.float32`."""
    array = np.asarray(block[name])
    kinds = "bi" if dtype == np.int64 else "if"
    numbers = array.ndim == 1 and (array.dtype.kind in kinds + "u" or not array.size)
    require(numbers, f"its {name!r} is not a list of the right kind of number")
    require(length in (None, len(array)), f"its {name!r} has {len(array)} entries, not {length}")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def write_floats(values: Any) -> list[float]:
    """Numbers as XGBoost will hold them, flattened."""
    if not np.all(np.abs(values) <= np.finfo(np.float32).max):
        raise ValueError(
            "The model has a value beyond float32, in which XGBoost stores them all. "
            "Rescale y or the weights, and train again."
        )
    return np.asarray(values, np.float32).ravel().tolist()
