"""Integer histograms against boosting in float64, on a table large enough for narrow sums."""

import pytest

from benchmarks import precision


@pytest.mark.parametrize("kernels", ["numba", "xla"])
@pytest.mark.parametrize(
    "make",
    [
        precision.ordinary,
        precision.outlier,
        precision.uneven_weights,
        precision.one_heavy_row,
        precision.heavy_tail,
    ],
)
def test_rounded_sums_cost_no_accuracy(make, kernels):
    case = make(40_000, rounds=6)
    expected = precision.reference_error(case)
    assert precision.our_error(case, kernels) == pytest.approx(expected, rel=1e-3)
