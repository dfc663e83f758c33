"""All that stays the same from round to round."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from jaxboost.boosting.evaluation import Best, Scorer, Stopping
from jaxboost.config import Params
from jaxboost.objective.derivatives import FEW_OUTPUTS, separable_parts
from jaxboost.objective.loss_params import Learned
from jaxboost.objective.objective import Objective
from jaxboost.objective.safeguards import Safeguards
from jaxboost.runtime.arrays import static
from jaxboost.tree.constraints import Constraints
from jaxboost.tree.forest import Forest


@register_dataclass
@dataclass(frozen=True)
class Problem:
    """The argument of the compiled loop.

    Attributes:
        bins: The training `Bins`, or None for the linear booster.
        eval_features: Each set's `Matrix`, or its `Design` for the linear booster.
        n_rows: The number of training rows of positive weight, as a float.
        group: `(rows,)` int32 ids that sampling draws by, or None to draw by position.
        first_round: The rounds of `init_model`.
        kernels: `Kernels`, or on a mesh `ShardedKernels`.
        n_outputs: 1 for a scalar score.
        columns: The linear booster's `Columns`, or None.
        design: Its training `Design`, or None.
        update: One step on the loss's own parameters, or None.
    """

    bins: Any
    objective: Objective
    n_rows: Any
    group: Any
    constraints: Constraints
    eval_features: tuple[Any, ...]
    scorers: tuple[Scorer, ...]
    stopping: Stopping
    first_round: Any
    params: Params
    kernels: Any = static()
    n_outputs: int = static()
    columns: Any = None
    design: Any = None
    update: Any = None

    def with_loss_params(self, params: Any) -> "Problem":
        scorers = [s._replace(objective=replace(s.objective, params=params)) for s in self.scorers]
        return replace(
            self, objective=replace(self.objective, params=params), scorers=tuple(scorers)
        )

    @property
    def leaf_width(self) -> int:
        return self.n_outputs if self.params.multi_strategy == "multi_output_tree" else 1

    @property
    def trees_per_round(self) -> int:
        return self.params.num_parallel_tree * self.n_outputs // self.leaf_width

    @property
    def full_hessian(self) -> bool:
        params, objective = self.params, self.objective
        possible = self.leaf_width > 1 and objective.has_hessian and not objective.coupled
        wanted = params.hessian == "auto" and self.n_outputs <= FEW_OUTPUTS
        if parts := separable_parts(objective, self.n_outputs):
            possible &= bool(parts.hubs)  # with none, the diagonal is all there is
            # On many rows, refining a diagonal step costs less than a pass for each output.
            wanted &= objective.sample is None or params.step == "newton"
        return possible and (wanted or params.hessian == "full") and params.step != "gradient"


class State(NamedTuple):
    """All that changes from round to round.

    Attributes:
        round: The number of rounds so far, those of `init_model` included.
        peak: See `Derivatives`.
        jitter: The size of the noise that moves the scores off a singular start, in one round.
        descent: The linear booster's `Descent`, or None.
    """

    round: Int[Array, ""]
    scores: Float[Array, "k n"]
    eval_scores: tuple[Float[Array, "k m"], ...]
    guards: Safeguards
    peak: Float[Array, " k"]
    jitter: Float[Array, ""]
    best: Best
    learned: Learned
    descent: Any = None

    def next_round(self) -> "State":
        return self._replace(round=self.round + 1, jitter=0 * self.jitter)


class RoundResult(NamedTuple):
    """A round's padded trees, and each evaluation set's loss and metrics after them.

    The linear booster has no trees, and gives its standardised coefficients as `coef`.
    """

    trees: Forest
    values: Float[Array, "sets m"]
    rate: Any = None
    loss_params: Any = None
    coef: Any = None
