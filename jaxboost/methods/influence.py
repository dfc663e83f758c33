"""How much each training row helps or hurts on other rows."""

import inspect
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.evaluation import read_rows
from jaxboost.boosting.fit import fit
from jaxboost.boosting.init import init
from jaxboost.boosting.inputs import DATA_ARGUMENTS, place_fit
from jaxboost.config import read_params
from jaxboost.losses import as_loss
from jaxboost.runtime.arrays import as_real, is_traced


def influence(loss: Any, train: Any, valid: Any, **params: Any) -> Float[np.ndarray, " n"]:
    """The derivative of the validation loss in the log of each training row's weight.

    A row with a positive value hurts: without it, the validation loss would fall by about that
    much, if the splits stayed as they are.

    Args:
        train: A `Data`, or a pair `(X, y)`.
        valid: The same. With `early_stopping_rounds`, it also chooses the round.
        **params: As in `fit`.
    """
    train, evals = read_rows("train", train).read_again(), {"valid": read_rows("valid", valid)}
    if params.get("n_estimators") == 0:
        raise ValueError("influence needs n_estimators of at least 1.")
    for name in params.keys() & {"evals", *DATA_ARGUMENTS}:
        raise TypeError(f"influence takes no {name}. Give train and valid, each as a jb.Data.")
    loss = as_loss(loss)
    if loss.scope != "row" and "weight" not in inspect.signature(loss.fn).parameters:
        raise ValueError(
            f"influence moves the weights of rows, so a loss with scope={loss.scope!r} must take "
            "a `weight` argument and apply it."
        )
    if not is_traced((vars(train), params)):  # bad input can only be named outside `grad`
        init(loss, train, evals, read_params(params))
    if (mesh := place_fit(train, evals, read_params(params)).mesh) is not None:
        params["mesh"] = mesh  # its axis is automatic, so the gradient needs no `jax.set_mesh`

    def validation_loss(factor: Float[Array, " n"]) -> Float[Array, ""]:
        model = fit(loss, train.scale_weights(factor), evals=evals, **params)
        return model.history["valid"]["loss"][model.best_iteration]

    result = jax.grad(validation_loss)(as_real(np.ones(len(train))))
    return result if is_traced(result) else np.asarray(result)
