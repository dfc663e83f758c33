"""A classifier's labels, and making sure that its loss leads to their probabilities."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import special
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from jaxboost.boosting.validation import count_outputs
from jaxboost.data.dataset import Data
from jaxboost.data.tables import is_missing
from jaxboost.losses import Loss
from jaxboost.model.predict import apply_link_on_host
from jaxboost.objective.bind import bind
from jaxboost.objective.checks import evaluate_rows
from jaxboost.runtime.arrays import as_real, pad_rows

Classes = Shaped[np.ndarray, " classes"]

_TOLERANCE = 1e-4


def find_classes(y: Any) -> Classes:
    """The sorted labels. They are checked in place of `y`, which may be long."""
    y = np.ravel(y)
    if y.dtype == object:  # hashing objects is far quicker than sorting them
        distinct = np.fromiter(set(y), object)
        if any(map(is_missing, distinct)):
            raise ValueError("y has missing labels. Drop those rows, or give them a class.")
    else:
        distinct = np.unique(y)
    assert_all_finite(distinct, input_name="y")
    # scikit-learn warns if most of the labels that it sees are unique.
    check_classification_targets(y if 2 * len(distinct) > len(y) else np.tile(distinct, 2))
    return np.sort(distinct)


def encode_labels(y: Any, classes: Classes) -> Int[np.ndarray, "n ..."]:
    y = np.asarray(y)
    if y.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        codes = np.searchsorted(classes[:-1], y)
        unknown = classes[codes] != y
    else:
        index = {label: i for i, label in enumerate(classes.tolist())}
        codes = np.array([index.get(label, -1) for label in y.ravel().tolist()]).reshape(y.shape)
        unknown = codes < 0
    if unknown.any():
        raise ValueError(
            f"y has the label {y[unknown].tolist()[0]!r}, and no training row has it. Drop those "
            "rows, or split with stratify=y."
        )
    return codes.astype(np.int32)


def most_probable(p: Float[np.ndarray, "n classes"], classes: Classes) -> Shaped[np.ndarray, " n"]:
    # `argmax` is slow on short rows.
    return classes.take(p[:, 1] > p[:, 0] if p.shape[1] == 2 else p.argmax(axis=1))


def with_probabilities(loss: Loss, data: Data, n_classes: int) -> Loss:
    """Fill in the outputs and the link that the loss leaves open, and check the result."""
    if loss.n_outputs is not None or loss.check is not None:  # it has stated what it takes
        return _with_link(loss, data, n_classes)
    errors = []
    for n_outputs in [None, 2] if n_classes == 2 else [n_classes]:
        try:
            candidate = replace(loss, n_outputs=n_outputs)
            bind(candidate, data, n_outputs, data.padded_rows)
            return _with_link(candidate, data, n_classes)
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
    if n_classes > 2:
        errors[0].add_note(f"y has {n_classes} classes, so pred has a score for each of them.")
    elif str(errors[1]) != str(errors[0]):
        errors[0].add_note(f"That was with a scalar pred. With a score for each class: {errors[1]}")
    raise errors[0]


def _with_link(loss: Loss, data: Data, n_classes: int) -> Loss:
    n_outputs = count_outputs(loss, data)
    if loss.link is None:
        _require_log_odds(loss, data, n_outputs, n_classes)
        return replace(loss, link=jax.nn.softmax if n_outputs else jax.nn.sigmoid)
    n = min(len(data), 16)
    raw = np.random.default_rng(0).normal(0, 3, (n, n_outputs) if n_outputs else n)
    extras = {name: values[:n] for name, values in data.extras.items()}
    probabilities(loss.link, raw, extras, None, n_classes)
    return loss


def probabilities(
    link: Any, raw: Float[np.ndarray, "n ..."], extras: dict[str, Any], params: Any, n_classes: int
) -> Float[np.ndarray, "n classes"]:
    """The two usual links need no check, which would cost more than they do."""
    raw = np.asarray(raw, np.float64)  # float32 would tie all scores above 17
    if link is jax.nn.softmax and raw.shape[1:] == (n_classes,):
        return special.softmax(raw, axis=1)
    if link is jax.nn.sigmoid and raw.ndim == 1 and n_classes == 2:
        return _with_complement(special.expit(raw))
    with jax.enable_x64(True):
        linked = apply_link_on_host(link, raw, extras, params)
    p = np.asarray(linked, np.float64).reshape(len(raw), -1)
    if p.shape[1] == 1 and n_classes == 2:
        p = _with_complement(p[:, 0])
    if p.shape[1] != n_classes:
        problem = f"y has {n_classes} classes, and it gives {p.shape[1]} a row"
    elif not (p >= -_TOLERANCE).all() or np.abs(p.sum(axis=1) - 1).max() > _TOLERANCE:
        problem = "its values do not lie from 0 to 1, or do not sum to 1"
    else:
        p = np.maximum(p, 0)
        return p / p.sum(axis=1, keepdims=True)
    raise ValueError(
        f"The objective's link does not give probabilities: {problem}. Use a link such as "
        "jax.nn.sigmoid for two classes or jax.nn.softmax for more, or use jb.Regressor."
    )


def _with_complement(p: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 2"]:
    return np.array([1 - p, p]).T


def _require_log_odds(loss: Loss, data: Data, n_outputs: int | None, n_classes: int) -> None:
    """Near zero, each class's loss must fall as its own score rises."""
    y: Any = data.y
    if (n_outputs or 2) == n_classes:
        own = y == np.arange(n_classes)[:, None] if n_outputs else 2 * y[None] - 1
        scores = as_real(pad_rows(own.T / 4, data.padded_rows).T)
        objective = bind(loss, data, n_outputs, data.padded_rows)
        gradient = np.asarray(evaluate_rows(*jax.device_put((objective, scores)))[1])[:, : len(y)]
        slopes = np.bincount(y, (gradient * own).sum(axis=0))
        counted = np.bincount(y, data.weight) > 0
        if not (slopes[counted] >= 0).any():
            return
    raise ValueError(
        "The objective has no link, and its scores are not the log-odds of the classes, which it "
        "gets as y = 0, 1, 2, ... For labels of -1 and 1, write 2 * y - 1. Otherwise say how "
        "scores become probabilities, with jb.Loss(fn, link=...)."
    )
