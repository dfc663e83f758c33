"""Metrics that are weighted means over rows. Several columns are averaged."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.runtime.arrays import Column, Scalar

Rows = Float[Array, "n *m"]


def _mean(values: Rows, weight: Column) -> Scalar:
    per_row = values.reshape(len(weight), -1).mean(axis=1, dtype=weight.dtype)
    return jnp.sum(weight * per_row, where=weight > 0) / jnp.sum(weight)


def _same_shape(name: str, prediction: Rows, y: Rows) -> None:
    if prediction.shape != y.shape:
        raise ValueError(
            f"{name} needs one prediction for each target, but a row has predictions of shape "
            f"{prediction.shape[1:]} and targets of shape {y.shape[1:]}. For several classes use "
            "mlogloss or merror; otherwise pick the column in a jb.Metric of your own."
        )


def _one_per_class(name: str, prediction: Rows, y: Rows) -> None:
    if prediction.ndim != 2 or y.ndim != 1:
        raise ValueError(
            f"{name} needs a probability for each class and one label a row. "
            f"For binary labels use {name[1:]}."
        )


def _log(probability: Rows) -> Rows:
    # A probability that rounded to 0 or 1 must not make the mean infinite.
    return jnp.log(jnp.maximum(probability, 1e-16))


def rmse(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    _same_shape("rmse", prediction, y)
    return jnp.sqrt(_mean((prediction - y) ** 2, weight))


def mae(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    _same_shape("mae", prediction, y)
    return _mean(jnp.abs(prediction - y), weight)


def logloss(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    _same_shape("logloss", prediction, y)
    return _mean(-y * _log(prediction) - (1 - y) * _log(1 - prediction), weight)


def error(prediction: Rows, y: Rows, weight: Column) -> Scalar:
    _same_shape("error", prediction, y)
    return _mean(jnp.where(prediction > 0.5, 1 - y, y), weight)


def mlogloss(prediction: Float[Array, "n k"], y: Column, weight: Column) -> Scalar:
    _one_per_class("mlogloss", prediction, y)
    is_label = jnp.arange(prediction.shape[1]) == y[:, None]
    return _mean(-_log(jnp.sum(prediction, axis=1, where=is_label)), weight)


def merror(prediction: Float[Array, "n k"], y: Column, weight: Column) -> Scalar:
    _one_per_class("merror", prediction, y)
    return _mean(jnp.argmax(prediction, axis=1) != y, weight)
