"""Running a model's trees on the host's cores."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxboost.data.matrix import Matrix, count_rows
from jaxboost.data.padding import aligned_zeros
from jaxboost.kernels.cpu.sweep import BLOCK, sweep
from jaxboost.kernels.cpu.sweep_plan import Plan, plan_sweep
from jaxboost.kernels.cpu.traversal import host_forest, walk_on_host
from jaxboost.kernels.forest import Forest
from jaxboost.native import in_threads

_ROWS_WORTH_A_PLAN = 4096  # in one batch or in many
_ROWS_WORTH_A_SWEEP = BLOCK // 2
# Ranking a value costs about one step down a tree, so a walk wins if columns outnumber its steps.
_COLUMNS_PER_TREE = 5
_BATCH_VISITS = 1 << 22
_BATCH_CELLS = 1 << 18  # of a plain pass over scores
_NO_SCORES, _NO_LEAVES = np.empty((0, 0)), np.empty((0, 0), np.int32)


class HostTrees:
    """A forest, with what is worth deriving from it once for all predictions."""

    def __init__(self, forest: Forest) -> None:
        self.forest, self._rows_in_batches = host_forest(forest), 0

    def leaves(self, matrix: Matrix, n_trees: int, threads: int) -> Int[np.ndarray, "trees n"]:
        leaves = np.empty((min(n_trees, len(self.forest.root)), count_rows(matrix)), np.int32)
        walk_on_host(self.forest, matrix, len(leaves), _NO_SCORES, leaves, threads)
        return leaves

    def scores(
        self, matrix: Matrix, n_trees: int, k: int, threads: int
    ) -> Float[np.ndarray, "k n"]:
        n, n_trees = count_rows(matrix), min(n_trees, len(self.forest.root))
        scores = np.empty((k, n))
        if n < _ROWS_WORTH_A_SWEEP or not self._sweep_suits(matrix, n_trees):
            walk_on_host(self.forest, matrix, n_trees, scores, _NO_LEAVES, threads)
            return scores
        plan, column_of = self._plan, self._column_of

        def work(begin: int, end: int) -> None:
            lanes = aligned_zeros((plan.first_lane[-1], BLOCK), np.uint8)
            sweep(plan, column_of, self.forest, matrix, n_trees, begin, end, lanes, scores)

        blocks = min(_BATCH_VISITS // n_trees, n // (4 * threads)) // BLOCK
        in_threads(work, n, BLOCK * max(blocks, 4), threads)
        return scores

    def _sweep_suits(self, matrix: Matrix, n_trees: int) -> bool:
        self._rows_in_batches += count_rows(matrix)
        if not n_trees or self._rows_in_batches < _ROWS_WORTH_A_PLAN:
            return False
        if len(matrix.row_start):
            return not len(self._plan.answers)
        return len(self._plan.feature) <= _COLUMNS_PER_TREE * n_trees

    @cached_property
    def _plan(self) -> Plan:
        return plan_sweep(self.forest)

    @cached_property
    def _column_of(self) -> Int[np.ndarray, " features"]:
        features = self._plan.feature
        column_of = np.zeros(int(features.max(initial=0)) + 2, np.int32)
        column_of[features] = np.arange(1, len(features) + 1)
        return column_of


def add_up(
    scores: Float[np.ndarray, "k n"], terms: list[Float[np.ndarray, "k #n"]], threads: int
) -> Float[np.ndarray, "k n"]:
    """Add each term in turn, in place if the scores are float64."""
    scores = scores.astype(np.float64, copy=False)

    def add(begin: int, end: int) -> None:
        for term in terms:
            scores[:, begin:end] += term if term.shape[1] == 1 else term[:, begin:end]

    in_threads(add, scores.shape[1], _BATCH_CELLS // len(scores), threads)
    return scores


def copy_rows(source: np.ndarray, target: np.ndarray, threads: int) -> np.ndarray:
    """Copy the rows that both have, and return the target."""

    def copy(begin: int, end: int) -> None:
        with np.errstate(over="ignore"):
            target[begin:end] = source[begin:end]

    batch = max(1, _BATCH_CELLS // max(1, source[0].size))
    in_threads(copy, min(len(source), len(target)), batch, threads)
    return target
