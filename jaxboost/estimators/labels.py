"""Between a classifier's labels and their positions in `classes_`."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from jaxboost.data.objects import is_missing

Classes = Shaped[np.ndarray, " classes"]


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
