"""What a round takes and gives: the fixed `Problem`, the changing `State`, and its result."""

from dataclasses import dataclass
from typing import NamedTuple

from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int, PyTree

from jaxboost.boosting.contract import Record
from jaxboost.boosting.evaluation import Scorer, Stopping
from jaxboost.boosting.linear import Descent, DesignMatrix
from jaxboost.config import Params
from jaxboost.data.bins import Bins, Matrix
from jaxboost.objective.loss_params import Learned
from jaxboost.objective.objective import Objective
from jaxboost.runtime.arrays import AnyArray, static
from jaxboost.runtime.jaxprs import Traced
from jaxboost.tree.constraints import Constraints
from jaxboost.tree.forest import Forest
from jaxboost.tree.protocol import Kernels
from jaxboost.tree.regularisation import Weights
from jaxboost.tree.structure import FixedSplits


@register_dataclass
@dataclass(frozen=True)
class Problem:
    """All that stays the same from round to round."""

    objective: Objective
    # Bins to grow trees on; the splits that `refit` keeps; or the linear booster's matrix.
    features: Bins | FixedSplits | DesignMatrix
    weights: Weights
    group: Int[AnyArray, " n"] | None  # the ids that sampling draws by, if not by position
    constraints: Constraints
    params: Params
    kernels: Kernels = static()
    eval_features: tuple[Matrix | DesignMatrix, ...] = ()
    scorers: tuple[Scorer, ...] = ()
    update_loss_params: Traced | None = None


class State(NamedTuple):
    """All that changes from round to round."""

    round: Int[AnyArray, ""]  # the number so far, those of `init_model` included
    scores: Float[Array, "k n"]
    eval_scores: tuple[Float[Array, "k m"], ...]
    record: Record
    perturbation: Float[AnyArray, ""]  # noise that moves the scores off a singular start, once
    stopping: Stopping
    learned: Learned
    descent: Descent | None  # the linear booster's

    @property
    def parameters(self) -> tuple[PyTree, Float[AnyArray, "k f+1"] | None]:
        """What is learned besides trees: the loss's own parameters, and linear coefficients."""
        return self.learned.params, None if self.descent is None else self.descent.coef


class RoundResult(NamedTuple):
    """What a round adds to the model. Several rounds are stacked, with their trees end to end."""

    trees: Forest
    values: Float[AnyArray, "*rounds sets m"]  # each evaluation set's loss and metrics
    rate: Float[AnyArray, "*rounds k"]
    parameters: PyTree  # see `State.parameters`
    best_round: Int[AnyArray, "*rounds"] | int  # so far, by early stopping's measure
    record: Float[AnyArray, "*rounds m"] | None = None  # see `Record.flatten`
