"""A score reported on evaluation sets."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    """A JAX function of a whole evaluation set, for `eval_metric=`.

    Attributes:
        fn: `fn(prediction, y)` returns one number. `prediction` has been through the link. It
            also gets the extras that it names, `weight` (ones if there are none) and `group`
            (int32 ids from 0 to below the number of rows, in any order) if it names them.
        maximize: Whether a larger value is better.
        name: The key in `Model.history`. Defaults to the function's name.
        ignores_zero_weight: A promise that rows of weight zero never change the value. The set may
            then be padded, so that one of a slightly different size does not recompile.
        check: `check(y, n_outputs)` raises an error for targets that the metric cannot score. It
            gets each set's as a NumPy array before training, unless they are traced.
    """

    fn: Callable[..., Any]
    maximize: bool = False
    _: KW_ONLY
    name: str | None = None
    ignores_zero_weight: bool = False
    check: Callable[[Any, int | None], None] | None = None

    @property
    def label(self) -> str:
        return self.name or getattr(self.fn, "__name__", "metric")
