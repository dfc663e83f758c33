"""Every training parameter, once: its default, its range and its meaning; and the size limits."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float, PyTree, UInt32

from jaxboost.runtime.arrays import AnyArray, as_real, is_traced, require

MAX_OUTPUTS = 10_000
MAX_FEATURES = 100_000_000
MAX_SCORES = 2**31 - 1  # rows times outputs, as JAX and the kernels index with int32
MAX_WORKING_BYTES = 16 << 30  # for the trees of one round, or for one array inside a loss

if TYPE_CHECKING:
    from optax import GradientTransformation

    from jaxboost.model.model import Model

Number = Float[AnyArray, ""]


@dataclass(frozen=True)
class Range:
    """`convert` gives the form that training uses, and raises ValueError outside the range."""

    text: str
    convert: Callable[[Any], Any]


def _real(text: str, test: Callable[[float], bool], off: tuple = ()) -> Range:
    """A number. The values in `off` become None, which compiles the feature out."""

    def convert(value: Any) -> Any:
        require(np.ndim(value) == 0 and not isinstance(value, bool))
        if is_traced(value):
            return as_real(value)
        if value in off:
            return None
        require(not isinstance(value, str) and test(float(value)))
        return as_real(float(value))

    return Range(text, convert)


def _integer(low: int, high: int = 2**31 - 1, optional: bool = False) -> Range:
    def convert(value: Any) -> Any:
        if value is None and optional:
            return None
        require(not isinstance(value, str | bool) and value == int(value) and low <= value <= high)
        return int(value)

    limits = f"at least {low}" if high == 2**31 - 1 else f"from {low} to {high:,}"
    return Range(f"an integer {limits}" + ", or None" * optional, convert)


def _choice(*options: str) -> Range:
    def convert(value: Any) -> str:
        require(isinstance(value, str) and value in options)
        return value

    return Range(" or ".join(map(repr, options)), convert)


def _seed(value: Any) -> Any:
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if is_key or value.shape == (2,):
            return jax.random.bits(value, dtype=np.uint32)
        require(value.shape == () and value.dtype.kind in "iu")
        return value.astype(np.uint32)
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return np.frombuffer(value.bytes(4), np.uint32)[0]
    require(value is None or isinstance(value, numbers.Integral))
    return np.uint32(int(value or 0) % 2**32)


def _verbosity(value: Any) -> Any:
    require(value == "auto" or (isinstance(value, numbers.Integral) and value >= 0))
    return value


def _mesh(value: Any) -> Any:
    require(value is None or (isinstance(value, jax.sharding.Mesh) and not value.empty))
    return value


def _callbacks(value: Any) -> tuple:
    functions = (value,) if callable(value) else tuple(value or ())
    require(all(map(callable, functions)))
    return functions


def _checked_in_use(text: str, traceable: bool = True) -> Range:
    """For values whose range depends on the data or the loss."""

    def convert(value: Any) -> Any:
        require(traceable or not is_traced(value))
        return value

    return Range(text, convert)


def _is_amount(x: float) -> bool:
    return 0 <= x < math.inf


_AMOUNT = _real("a number, at least 0", _is_amount)

_AMOUNT_OR_AUTO = _real("'auto' or a number, at least 0", _is_amount, off=("auto",))

_FRACTION = _real("a number above 0, at most 1", lambda x: 0 < x <= 1, off=(1,))


# A *traced* value is an argument of the compiled loop, a *static* one shapes it, and a *host* one
# never reaches it.
TRACED, STATIC, HOST = "traced", "static", "host"


def _parameter(kind: str, default: Any, values: Range, meaning: str) -> Any:
    return field(default=default, metadata={"kind": kind, "range": values, "meaning": meaning})


_traced, _static, _host = (partial(_parameter, kind) for kind in (TRACED, STATIC, HOST))


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Params:
    """Checked parameters. As a pytree it keeps the traced and static ones, and drops the rest."""

    n_estimators: int = _host(100, _integer(0), "The number of rounds.")
    learning_rate: ArrayLike | Callable[[int], ArrayLike] = _host(
        0.1,
        _checked_in_use(
            "a number, a list, an array `(rounds, outputs)` or a function of the round"
        ),
        "The share of each step that is taken, below 2. A list has one a round, or one an output.",
    )
    booster: str = _static("gbtree", _choice("gbtree", "gblinear"), "Trees, or a linear model.")
    step: str = _static(
        "auto",
        _choice("auto", "newton", "gradient"),
        "Safeguarded Newton steps, plain ones, or gradient steps with a line search.",
    )
    hessian: str = _static(
        "auto",
        _choice("auto", "diagonal", "full"),
        "What solves a leaf of several outputs. `'auto'` is full for up to 8.",
    )
    multi_strategy: str = _static(
        "multi_output_tree",
        _choice("multi_output_tree", "one_output_per_tree"),
        "One tree with a vector in each leaf, or a tree for each output.",
    )
    base_score: ArrayLike | None = _host(
        None,
        _checked_in_use("None, a number or one for each output"),
        "The raw score to start from. By default, the constant that minimises the loss.",
    )
    max_depth: int = _static(6, _integer(0), "The depth limit, or 0 for none.")
    max_leaves: int = _static(0, _integer(0), "The most leaves in a tree, or 0 for no limit.")
    grow_policy: str = _static(
        "depthwise",
        _choice("depthwise", "lossguide"),
        "Split the shallowest leaf next, or the one with the largest gain.",
    )
    tree_method: str = _static(
        "hist",
        _choice("hist", "approx", "exact"),
        "Candidate splits: fixed quantiles, curvature-weighted ones for each tree, or every value.",
    )
    max_bin: int = _static(
        256, _integer(2, 65_536), "The most bins of a numeric feature, missing included."
    )
    reg_lambda: Number | None = _traced(
        "auto", _AMOUNT_OR_AUTO, "The L2 penalty on leaves. `'auto'` follows the curvature."
    )
    reg_alpha: Number = _traced(0.0, _AMOUNT, "The L1 penalty on leaves.")
    gamma: Number = _traced(0.0, _AMOUNT, "The least gain of a split, in G²/(H+λ).")
    min_child_weight: Number | None = _traced(
        "auto",
        _AMOUNT_OR_AUTO,
        "The least curvature in a child, summed over outputs. `'auto'` follows the curvature.",
    )
    path_smooth: Number | None = _traced(
        "auto",
        _AMOUNT_OR_AUTO,
        "Shrinks a split's effect as if this many rows, times the unexplained share, showed none.",
    )
    random_strength: Number | None = _traced(
        "auto",
        _AMOUNT_OR_AUTO,
        "Noise in the choice among one feature's thresholds, in units of a chance gain.",
    )
    min_child_samples: Number | None = _traced(
        1,
        _real("an integer, at least 0", lambda x: x >= 0 and x == int(x), off=(0, 1)),
        "The fewest sampled rows of positive weight in a child.",
    )
    max_delta_step: Number = _traced(
        0.0, _AMOUNT, "The largest leaf value before the learning rate, or 0 for no limit."
    )
    scale_pos_weight: Number | None = _host(
        1.0,
        _real("a number above 0", lambda x: 0 < x < math.inf, off=(1,)),
        "Multiplies the training weight of rows whose label is 1.",
    )
    subsample: Number | None = _traced(1.0, _FRACTION, "The share of rows, or groups, in a tree.")
    sampling_method: str = _static(
        "uniform",
        _choice("uniform", "gradient_based"),
        "Draw rows evenly, or favour large gradients and weight the draws to match.",
    )
    colsample_bytree: Number | None = _traced(1.0, _FRACTION, "The share of features in a tree.")
    colsample_bylevel: Number | None = _traced(1.0, _FRACTION, "The share of those at a depth.")
    colsample_bynode: Number | None = _traced(1.0, _FRACTION, "The share of those in a node.")
    num_parallel_tree: int = _static(
        1, _integer(1, 100_000), "The trees that are grown side by side and averaged."
    )
    monotone_constraints: Mapping | Sequence | None = _host(
        None,
        _checked_in_use("None, a dict by column or a list", traceable=False),
        "1, -1 or 0 for a raw score that rises, falls or is free; or a list of them by output.",
    )
    interaction_constraints: Sequence | None = _host(
        None,
        _checked_in_use("None or lists of columns", traceable=False),
        "The features on a path from the root must all be in one list.",
    )
    eval_metric: Sequence | Callable | str | None = _host(
        None,
        _checked_in_use("None, a name, a function, a `Metric` or a list of them"),
        "Recorded on each evaluation set. The last one, or else the loss, drives early stopping.",
    )
    early_stopping_rounds: int | None = _host(
        None,
        _integer(1, optional=True),
        "Stop after this many rounds with no improvement on the last evaluation set.",
    )
    loss_params: PyTree = _host(
        None,
        _checked_in_use("None or a pytree of arrays"),
        "Where the loss's own parameters start. The loss and the link get them as `params`.",
    )
    optimizer: "GradientTransformation | None" = _host(
        None,
        _checked_in_use("None or an optax optimiser"),
        "Moves `loss_params` once a round. By default, `optax.adam(0.05)`.",
    )
    init_model: "Model | None" = _host(
        None, _checked_in_use("None or a `Model`"), "A model to add `n_estimators` rounds to."
    )
    callbacks: tuple[Callable, ...] = _host(
        None,
        Range("None or a list of functions", _callbacks),
        "Each gets a `Progress` for every round, and returns True to stop.",
    )
    random_state: UInt32[AnyArray, ""] = _traced(
        0, Range("an integer or a JAX key", _seed), "Seeds all sampling. None means 0."
    )
    n_jobs: int | None = _host(
        None,
        _integer(-1024, 1024, optional=True),
        "Threads for the CPU kernels: all by default. The model does not depend on it.",
    )
    kernels: str = _host(
        "auto",
        _choice("auto", "numba", "xla", "xla-scatter", "xla-matmul", "cuda"),
        "`'auto'` is Numba on a CPU, and the portable XLA kernels elsewhere. `'cuda'` is opt-in.",
    )
    device: jax.Device | str | None = _host(
        None,
        _checked_in_use("None, a `jax.Device` or a name such as 'cpu' or 'cuda:1'", False),
        "Where to train. By default where JAX has put X, or else on its default device.",
    )
    mesh: Mesh | None = _host(
        None,
        Range("None or a `jax.sharding.Mesh`", _mesh),
        "Devices that share out the rows. By default those of X, if it is sharded.",
    )
    verbose: int | str = _host(
        "auto",
        Range("'auto' or an integer, at least 0", _verbosity),
        "`'auto'` shows a bar after two seconds, `n` every nth round and the last, 0 nothing.",
    )

    def leaf_width(self, n_outputs: int) -> int:
        return n_outputs if self.multi_strategy == "multi_output_tree" else 1

    def trees_per_round(self, n_outputs: int) -> int:
        return self.num_parallel_tree * n_outputs // self.leaf_width(n_outputs)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        leaves = tuple(getattr(self, name) for name in _NAMES[TRACED])
        return leaves, tuple(getattr(self, name) for name in _NAMES[STATIC])

    @classmethod
    def tree_unflatten(cls, statics: tuple, leaves: tuple) -> "Params":
        names = _NAMES[TRACED] + _NAMES[STATIC] + _NAMES[HOST]
        values = (*leaves, *statics, *[None] * len(_NAMES[HOST]))
        given: dict[str, Any] = dict(zip(names, values, strict=True))
        return cls(**given)


PARAMETERS = {entry.name: entry for entry in fields(Params)}

_NAMES = {
    kind: [name for name, entry in PARAMETERS.items() if entry.metadata["kind"] == kind]
    for kind in (TRACED, STATIC, HOST)
}

# What a model remembers, so that `refit` can solve its leaves as they were solved.
LEAF_NUMBERS = ("reg_lambda", "reg_alpha", "max_delta_step", "path_smooth")

LEAF_CHOICES = ("step", "hessian", "tree_method")

# Other libraries' names that look nothing like ours.
_SYNONYMS = {
    "eta": "learning_rate",
    "seed": "random_state",
    "nthread": "n_jobs",
    "num_threads": "n_jobs",
    "num_boost_round": "n_estimators",
    "iterations": "n_estimators",
    "num_leaves": "max_leaves",
    "sample_weight": "weight",
    "eval_set": "evals",
    "objective": "loss",
    "loss": "objective",
    "qid": "group",
}


def describe_unknown(name: str, known: list[str]) -> str:
    nearest = _SYNONYMS.get(name)
    if nearest not in known:
        nearest = difflib.get_close_matches(name, known, 1, 0)[0]
    return f"Unknown parameter {name!r}. Did you mean {nearest!r}?"


def read_params(given: dict[str, Any]) -> Params:
    for name in given.keys() - PARAMETERS.keys():
        known = [*PARAMETERS, "weight", "base_margin", "extras", "group", "evals", "missing"]
        raise TypeError(describe_unknown(name, [*known, "loss"]))
    values = {}
    for name, entry in PARAMETERS.items():
        value, allowed = given.get(name, entry.default), entry.metadata["range"]
        try:
            values[name] = allowed.convert(value)
        except (ValueError, TypeError, OverflowError):
            if is_traced(value) and entry.metadata["kind"] != TRACED:
                raise TypeError(
                    f"{name} cannot be traced: it sets the shape of the program. Pass a Python "
                    "value, and loop over it or mark it static."
                ) from None
            raise ValueError(f"{name} must be {allowed.text}, not {value!r}.") from None
    return Params(**values)


def require_at_most(count: int, limit: int, what: str, cure: str) -> None:
    """`what` has a `{}` for the count."""
    if count > limit:
        raise ValueError(f"{what.format(f'{count:,}')}, and the limit is {limit:,}. {cure}")
