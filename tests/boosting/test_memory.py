"""The peak memory of a fit, in a process of its own."""

import sys

import numpy as np
import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

PEAK_MEMORY = """
    import re, numpy as np, jaxboost as jb
    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
    rng, plain = np.random.default_rng(0), dict(step="newton", base_score=0.0, verbose=0)
"""


def test_memory_follows_the_nodes_grown():
    code = """
    import jax
    x, y = rng.normal(size=(30_000, 1)), rng.normal(size=30_000)
    for depth in (6, 16, 30):
        model = jb.fit("squared", x, y, max_depth=depth, n_estimators=200, **plain)
        stored = sum(a.nbytes for a in jax.tree.leaves(model.forest))
        print(model.forest.size.max(), stored / model.forest.size.sum(), peak())
    """
    nodes, node_bytes, mebibytes = np.loadtxt(run_python(PEAK_MEMORY + code).splitlines()).T
    assert nodes[0] < 2**7 < nodes[2] < 2 * 256
    assert node_bytes.max() < 40
    assert mebibytes[2] - mebibytes[0] < 300  # padded to its room, the forest alone takes over 400


def test_a_large_sparse_matrix_trains_in_a_gibibyte():
    code = """
    from scipy import sparse
    X = sparse.random_array((100_000, 50_000), density=1e-3, format="csr", dtype="f", rng=rng)
    y = X[:, :3].sum(axis=1)
    model = jb.fit("squared", X, y, n_estimators=3, learning_rate=1.0, **plain)
    print(np.var(y - model.predict(X)) / np.var(y), peak())
    """
    unexplained, mebibytes = map(float, run_python(PEAK_MEMORY + code).split())
    assert unexplained < 0.1
    assert mebibytes < 1024
