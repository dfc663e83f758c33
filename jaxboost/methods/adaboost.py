"""Discrete AdaBoost.

Least squares on one-hot labels splits as Gini impurity does, so the usual grower makes the trees.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.boosting.fit import run_in_chunks
from jaxboost.boosting.init import init
from jaxboost.boosting.training import Training
from jaxboost.boosting.validation import count_outputs
from jaxboost.config import read_params
from jaxboost.data.dataset import Data, as_training_data
from jaxboost.losses import Loss, softmax
from jaxboost.model.model import Model
from jaxboost.pickles import PicklesByPublicName
from jaxboost.runtime.arrays import as_real, is_traced, pad_rows
from jaxboost.runtime.devices import choose_placement
from jaxboost.tree.forest import Forest, concatenate
from jaxboost.tree.regularisation import summarise_weights

_DEFAULTS = {"n_estimators": 50, "learning_rate": 1, "max_depth": 1}
# With these, a leaf holds the weighted share of each class among its rows.
_CLASS_SHARES = {
    "step": "newton",
    "hessian": "diagonal",
    "base_score": 0,
    "reg_lambda": 0,
    "min_child_weight": 0,
}
_ALLOWED = """
    n_estimators learning_rate max_depth max_leaves grow_policy tree_method max_bin
    min_child_samples subsample colsample_bytree colsample_bylevel colsample_bynode
    interaction_constraints random_state n_jobs kernels device
"""


@dataclass(frozen=True, eq=False)
class AdaBoost(PicklesByPublicName):
    """What `adaboost` returns.

    Attributes:
        model: The learners. It predicts each class's total vote, `(n, classes)`, and can be saved.
        weights: Each learner's vote.
        errors: The weighted share of the training rows that each learner got wrong.
    """

    model: Model
    weights: Float[np.ndarray, " learners"]
    errors: Float[np.ndarray, " learners"]

    def predict(self, X: Any, *, n_rounds: int | None = None) -> Int[np.ndarray | Array, " n"]:
        """The class with the largest vote, from all the learners or the first `n_rounds`."""
        return self.model.predict(X, n_rounds=n_rounds).argmax(axis=1)


def adaboost(
    X: Any,
    y: Any = None,
    *,
    weight: Any = None,
    missing: float | None = None,
    algorithm: str = "M1",
    **params: Any,
) -> AdaBoost:
    """Fit trees in turn, each with more weight on the rows that the last one got wrong.

    It stops at a learner that is perfect, which gets a vote of 1, or one that is too weak.

    Args:
        y: Classes 0, 1, 2 and so on.
        algorithm: `"M1"` needs an error below 1/2. `"SAMME"` adds log(classes - 1) to each vote,
            and only needs to beat guessing. With two classes they are the same.
        **params: Those of `fit` that shape a tree, `n_estimators=50` and `learning_rate=1`.
            Learners are stumps, unless `max_depth` says otherwise.
    """
    options = read_params(_DEFAULTS | params | _CLASS_SHARES)
    data = as_training_data(X, y, weight=weight, missing=missing)
    _check(algorithm, params, data)
    options = replace(options, device=choose_placement([data.X], options.device).device)
    k = count_outputs(softmax, data) or 2
    training = init(Loss(_distance_to_one_hot, k), data, {}, options)
    rivals = k - 1 if algorithm == "SAMME" else 1
    share = np.ones(len(data)) if data.weight is None else data.weight.astype(np.float64)

    learners, votes, errors = [], [], []
    for index, rate in enumerate(training.rates[:, 0].tolist()):
        share /= share.sum()
        tree, guess = _grow(training, data, share, index)
        wrong = guess != data.y
        error = share[wrong].sum()
        if error >= rivals / (rivals + 1) - 1e-12:  # a repeated learner is at the limit itself
            break
        vote = rate * np.log(rivals * (1 - error) / error) if error else 1.0
        learners.append(_voting(tree, vote))
        votes.append(vote)
        errors.append(error)
        if not error:
            break
        share[~wrong] *= np.exp(-vote)
    if not learners:
        raise ValueError(
            f"The first learner's error is {error:.3g}, and {algorithm} needs one below "
            f"{rivals / (rivals + 1):.3g}. Raise max_depth"
            + (", or use algorithm='SAMME'." if rivals < k - 1 else ".")
        )
    forest, spec = concatenate(learners), training.setup.spec
    model = Model(forest, training.intercept, len(learners) - 1, {}, None, spec)
    return AdaBoost(model, np.array(votes), np.array(errors))


def _check(algorithm: str, params: dict[str, Any], data: Any) -> None:
    if algorithm not in ("M1", "SAMME"):
        raise ValueError(f"algorithm must be 'M1' or 'SAMME', not {algorithm!r}.")
    for name in params.keys() - {*_ALLOWED.split(), "verbose"}:
        raise ValueError(f"adaboost has no use for {name}. It takes {', '.join(_ALLOWED.split())}.")
    if params.get("n_estimators") == 0:
        raise ValueError("adaboost needs n_estimators of at least 1.")
    if data.base_margin is not None:
        raise ValueError("adaboost counts votes, so it has no use for a base_margin. Drop it.")
    if is_traced((vars(data), params)):
        raise TypeError("adaboost cannot run inside a JAX transformation. Use fit('exponential').")


def _distance_to_one_hot(pred: Float[Array, " k"], y: Array) -> Array:
    return ((pred - (jnp.arange(len(pred)) == y)) ** 2).sum() / 2


def _grow(
    training: Training, data: Data, share: Float[np.ndarray, " n"], index: int
) -> tuple[Forest, Int[np.ndarray, " n"]]:
    """One round from the start, on rows of these weights: its tree, and each row's class."""
    problem, n, put = training.problem, len(share), training.setup.placement.put
    weight = pad_rows(as_real(share * n), data.padded_rows, 0)
    objective = replace(problem.objective, weight=weight)
    problem = put(replace(problem, objective=objective, weights=summarise_weights(weight, n)))
    state = training.state._replace(round=put(np.int32(index)))  # the round seeds the sampling
    rates = np.ones_like(training.rates[:1])
    training = replace(training, problem=problem, state=state, rates=rates)
    ((state, result),) = run_in_chunks(training, data)
    return result.trees, np.asarray(state.scores)[:, :n].argmax(axis=0)


def _voting(tree: Forest, vote: float) -> Forest:
    """The tree with the whole vote, in each leaf, for the class of the largest share."""
    shares = tree.nodes.value
    chosen = np.arange(shares.shape[1]) == shares.argmax(axis=1, keepdims=True)
    value = (vote * (chosen & (tree.nodes.left == 0)[:, None])).astype(shares.dtype)
    return tree._replace(nodes=tree.nodes._replace(value=value))
