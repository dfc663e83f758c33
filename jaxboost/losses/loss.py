"""A loss function with what training needs to know about it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike

from jaxboost.losses.links import PicklesLinkByName
from jaxboost.metrics import Metric
from jaxboost.metrics.argument_order import refuse_targets_first
from jaxboost.pickles import PicklesByPublicName

Scope = Literal["row", "group", "all"]


@dataclass(frozen=True)
class Loss(PicklesByPublicName, PicklesLinkByName):
    """A loss written in JAX.

    Attributes:
        fn: Returns one number. With `scope="row"`, `fn(pred, y)` sees one row. With `"group"`,
            `fn(pred, y, mask)` sees one group, padded with copies of a real row where `mask` is
            false. With `"all"`, `fn(pred, y)` sees every row in input order. It also gets the
            extras that it names and, in the last two scopes, `weight` if it names it.
        n_outputs: The length of one row's `pred`, or a function of the targets that gives it.
            With `None`, `pred` is a scalar.
        link: Maps one row's raw score to its prediction. It gets the extras that it names.
        init: The starting raw score, or a function of the targets that gives it. By default
            training starts from the constant that minimises the loss.
        scope: The rows that one call of `fn` sees.
        curvature: A function like `fn` whose Hessian is used in place of that of `fn`.
        check: Gets the targets as a NumPy array and raises `ValueError` if they do not suit.
        metric: Recorded beside the loss on evaluation sets when no `eval_metric` is given.
    """

    fn: Callable[..., Any]
    n_outputs: int | Callable[[np.ndarray], int | None] | None = None
    link: Callable[..., Any] | None = None
    init: ArrayLike | Sequence[float] | Callable[..., Any] | None = None
    scope: Scope = "row"
    _: KW_ONLY
    curvature: Callable[..., Any] | None = None
    check: Callable[[np.ndarray], None] | None = None
    metric: str | Metric | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"A loss must be a function of (pred, y), not {self.fn!r}.")
        refuse_targets_first(self.fn, "loss")
        if self.curvature is not None:
            refuse_targets_first(self.curvature, "curvature")
        if self.link is not None and not callable(self.link):
            raise TypeError(f"link must be a function, such as jnp.exp, not {self.link!r}.")
        if self.scope not in ("row", "group", "all"):
            raise ValueError(f"scope must be 'row', 'group' or 'all', not {self.scope!r}.")
        count = self.n_outputs
        if not (
            count is None or callable(count) or (isinstance(count, int | np.integer) and count > 0)
        ):
            raise ValueError(f"n_outputs must be a positive integer or None, not {count!r}.")

    def __deepcopy__(self, memo: dict) -> "Loss":
        """It is immutable."""
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate `fn`, so that one loss can be built from another."""
        return self.fn(*args, **kwargs)
