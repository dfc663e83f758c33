"""Learning rates, for each round and output."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.pytrees import as_real, is_traced


def read_rates(given: Any, first_round: int, n_rounds: int, k: int) -> Float[Any, "rounds k"]:
    """A schedule counts the rounds of `init_model`; a list covers the new rounds alone."""
    if callable(given):
        rates = as_real([given(first_round + i) for i in range(n_rounds)]).reshape(
            n_rounds, -1 if n_rounds else 1
        )
    else:
        try:
            rates = as_real(None if isinstance(given, str) else given)
        except (TypeError, ValueError):
            rates = as_real(np.nan)
    if rates.ndim == 1 and len(rates) == n_rounds == k > 1:
        raise ValueError(
            f"learning_rate lists {k} rates, which could be for the rounds or for the outputs. "
            f"Give it the shape ({k}, 1) for rounds, or (1, {k}) for outputs."
        )
    if rates.ndim == 0 or (rates.ndim == 1 and len(rates) == n_rounds):
        rates = rates[..., None]
    if (
        rates.ndim > 2
        or rates.shape[-1] not in (1, k)
        or rates.shape[:-1] not in ((), (1,), (n_rounds,))
    ):
        raise ValueError(
            f"learning_rate has shape {rates.shape}. Give one number, one for each of the "
            f"{n_rounds} rounds, one for each of the {k} outputs, or an array ({n_rounds}, {k})."
        )
    if is_traced(rates):
        return rates * np.ones((n_rounds, k), rates.dtype)
    if not np.all(np.isfinite(rates) & (rates >= 0)):
        raise ValueError(f"learning_rate must be finite numbers, at least 0, not {given!r}.")
    return np.broadcast_to(rates, (n_rounds, k))
