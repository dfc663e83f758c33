"""Kernels for NVIDIA GPUs: the portable ones, with their two passes over a node's rows replaced."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array, Int

from jaxboost.data.bins import Bins
from jaxboost.kernels.cuda import bridge, histograms, routing
from jaxboost.kernels.cuda.bridge import Grid
from jaxboost.kernels.interface import Splits
from jaxboost.kernels.xla import XlaKernels
from jaxboost.kernels.xla.histograms import Table
from jaxboost.kernels.xla.integers import Int64
from jaxboost.kernels.xla.partition import Spans


@dataclass(frozen=True)
class CudaKernels(XlaKernels):
    """A sparse table, or one with over 1,024 bins in a feature, is left to the portable passes.

    Attributes:
        limit: The grid to aim for. Every GPU can launch 256 threads with 48 KiB, whatever their
            registers, and an H100 holds half of these blocks at once.
        launch: What runs a kernel.
    """

    method: str | None = "scatter"
    limit: Grid = Grid(blocks=1056, threads=256, shared_words=12_288)
    launch: Callable[..., tuple] = bridge.launch

    def build(self, bins: Bins, table: Table, rows: Int[Array, "2 n"], spans: Spans) -> Int64:
        if not histograms.words_per_group(bins, self.limit):
            return super().build(bins, table, rows, spans)
        return histograms.build(self.launch, self.limit, bins, table, rows, spans)

    def separate(
        self, bins: Bins, rows: Int[Array, "2 n"], spans: Spans, splits: Splits
    ) -> tuple[Int[Array, "2 n"], Int[Array, " w"]]:
        if not histograms.words_per_group(bins, self.limit):
            return super().separate(bins, rows, spans, splits)
        return routing.separate(self.launch, self.limit, bins, rows, spans, splits)
