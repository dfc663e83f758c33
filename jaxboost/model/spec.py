"""The part of a model that is not arrays."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float

from jaxboost.data.schema import Schema
from jaxboost.losses.links import PicklesLinkByName


@dataclass(frozen=True)
class UnsavedLink:
    """Stands for a custom link that was not passed to `load`."""

    name: str


@dataclass(frozen=True)
class Spec(PicklesLinkByName):
    """What a model takes and gives.

    Attributes:
        n_outputs: None if the raw score is a scalar.
        offset: For each output, a float64 part of the raw score that training left out.
        n_jobs: Threads for prediction. It is not saved.
        choices: The names and values of the parameters that chose how leaves were solved.
    """

    schema: Schema
    link: Any
    n_outputs: int | None
    offset: tuple[float, ...]
    needs_margin: bool
    trees_per_round: int
    n_jobs: int | None = None
    choices: tuple[tuple[str, str], ...] = ()


def margin_rows(margin: Any, k: int) -> Float[Array, "k n"]:
    if margin.shape[1:] != ((k,) if k > 1 else ()):
        expected = f"(n, {k}), a column for each output" if k > 1 else "(n,)"
        raise ValueError(f"base_margin has shape {margin.shape}, but this loss needs {expected}.")
    return margin.T if k > 1 else margin[None]
