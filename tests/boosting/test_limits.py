"""Past a stated limit, the refusal comes before the memory or the time is spent."""

import json
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxboost as jb
from tests.support.plain import cross_entropy, squared
from tests.support.processes import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_DATA"),
]

MOST_BYTES, MOST_CPU_SECONDS = 4 << 30, 300  # a first run compiles the kernels


def rows(n):
    return np.arange(n, dtype=np.float32)[:, None], np.arange(n) % 2


def with_categories(n_rows, n_categories):
    return pd.DataFrame({"id": pd.Categorical(np.arange(n_rows) % n_categories)}), np.zeros(n_rows)


def classes(k):
    return jb.Loss(cross_entropy, k)


def all_pairs(pred, y, mask=True):
    return jnp.sum(jnp.logaddexp(0, pred - pred[:, None]), where=(y[:, None] > y) & mask)


def endless(n):
    return np.broadcast_to(np.float32(0), (n, 1)), np.broadcast_to(np.float32(0), n)


CASES = {
    "bins": (lambda: jb.fit(squared, *rows(9), max_bin=65_537), "max_bin .* 2 to 65,536"),
    "categories": (
        lambda: jb.fit(squared, *with_categories(65_536, 65_536)),
        "'id'.* limit is 65,535",
    ),
    "outputs": (lambda: jb.fit("softmax", rows(2)[0], [0, 10**9]), "limit is 10,000"),
    "columns": (
        lambda: jb.fit(squared, sparse.csr_array((2, 2**31 - 1)), [0, 1]),
        "columns, and the limit is 100,000,000",
    ),
    "rows": (lambda: jb.fit(squared, *endless(2**31)), "limit is 2,147,483,647"),
    "rows of many outputs": (lambda: jb.fit(classes(10_000), *rows(250_000)), "Rows times outputs"),
    "deep trees of many outputs": (
        lambda: jb.fit(classes(1000), *rows(200_000), max_depth=30),
        "GiB.*max_leaves",
    ),
    "deep trees of many categories": (
        lambda: jb.fit(squared, *with_categories(200_000, 65_535), max_depth=0),
        "GiB.*max_leaves.*rare categories",
    ),
    "many outputs of many categories": (
        lambda: jb.fit(classes(5000), *with_categories(65_535, 65_535)),
        "GiB.*one_output_per_tree",
    ),
    "full Hessians": (lambda: jb.fit(classes(5000), *rows(99), hessian="full"), "GiB.*'diagonal'"),
    "parallel trees": (
        lambda: jb.fit(squared, *rows(9999), max_depth=12, num_parallel_tree=100_000),
        "GiB.*num_parallel_tree",
    ),
    "all pairs of a group": (
        lambda: jb.fit(jb.Loss(all_pairs, scope="group"), *rows(200_000), group=rows(200_000)[1]),
        r"shape \(2, 100000, 100000\).*GiB",
    ),
    "all pairs of rows": (
        lambda: jb.fit(jb.Loss(all_pairs, scope="all"), *rows(100_000)),
        r"shape \(100000, 100000\).*GiB",
    ),
}
WITHIN = {
    "a billion rounds": lambda: jb.fit(
        squared,
        *rows(250),
        evals={"valid": (rows(250)[0], -rows(250)[1])},
        n_estimators=10**9,
        early_stopping_rounds=1,
        max_depth=10**9,
        verbose=0,
    ),
    "a huge group": lambda: jb.fit(
        "pairwise", *rows(100_000), group=np.zeros(100_000), n_estimators=0, base_score=0, verbose=0
    ),
}


def try_all():
    """Runs in a process of its own, and prints what came of each case."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    for name, attempt in ({name: case[0] for name, case in CASES.items()} | WITHIN).items():
        try:
            outcome = repr(attempt())
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        print(json.dumps([name, outcome]), flush=True)


def test_limits_hold_under_a_cap_on_memory_and_time():
    command = [sys.executable, "-c", "from tests.boosting.test_limits import try_all; try_all()"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
    outcomes = dict(map(json.loads, done.stdout.splitlines()))
    for name, (_, message) in CASES.items():
        assert re.match(f"ValueError: .*{message}", outcomes[name]), (name, outcomes[name])
    for name in WITHIN:
        assert outcomes[name].startswith("Model("), (name, outcomes[name])
