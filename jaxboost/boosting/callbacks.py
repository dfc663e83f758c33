"""What users see of a fit while it runs: a bar, log lines and callbacks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxboost.boosting.training import Setup
from jaxboost.model.model import Model
from jaxboost.runtime.arrays import AnyArray

_BAR_DELAY_SECONDS = 2.0


@dataclass(frozen=True)
class Progress:
    """What a callback gets after each round.

    Attributes:
        iteration: The round that has just ended, counted from 0.
        values: `values[set][name]` is the loss or a metric after it.
    """

    iteration: int
    values: dict[str, dict[str, float]]
    _model_after: Callable[[int], Model]

    @cached_property
    def model(self) -> Model:
        """The model so far."""
        return self._model_after(self.iteration + 1)


class Reporter:
    """Rounds arrive a chunk at a time, and are reported one by one."""

    def __init__(self, setup: Setup, model_after: Callable[[int], Model]) -> None:
        self.setup, self.model_after, params = setup, model_after, setup.params
        self.n_rounds = setup.first_round
        self.period = 0 if params.verbose == "auto" else int(params.verbose)
        self.unprinted: Progress | None = None
        self.bar = tqdm(
            total=params.n_estimators,
            unit="round",
            delay=_BAR_DELAY_SECONDS,
            disable=params.verbose != "auto",
        )

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.bar.close()
        if self.period:
            self._print()

    def report(self, values: AnyArray) -> bool:
        """Returns whether a callback asked to stop."""
        callbacks, first = self.setup.params.callbacks, self.n_rounds
        for row in values if callbacks or self.period else ():
            progress = Progress(self.n_rounds, self._named(row), self.model_after)
            self.n_rounds, self.unprinted = self.n_rounds + 1, progress
            if self.period and progress.iteration % self.period == 0:
                self._print()
            answers = [callback(progress) for callback in callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                return True
        self.n_rounds = first + len(values)
        if len(values):
            self.bar.set_postfix_str(_describe(self._named(values[-1])), refresh=False)
        if first == self.setup.first_round:  # compiling says nothing of the time that is left
            self.bar.n = self.bar.last_print_n = self.bar.initial = len(values)
            self.bar.start_t = self.bar.last_print_t = time.time()
        else:
            self.bar.update(len(values))
        return False

    def _print(self) -> None:
        if progress := self.unprinted:
            print(f"[{progress.iteration}]\t{_describe(progress.values)}", flush=True)
        self.unprinted = None

    def _named(self, values: AnyArray) -> dict[str, dict[str, float]]:
        sets = zip(self.setup.sets, values.tolist(), strict=True)
        return {name: dict(zip(self.setup.labels, row, strict=True)) for name, row in sets}


def _describe(values: dict[str, dict[str, float]]) -> str:
    parts = (f"{name} {key} {v:.5g}" for name, row in values.items() for key, v in row.items())
    return "  ".join(parts)
