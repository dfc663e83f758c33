"""Fits that run at the same time give the models that they give alone."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np

from tests.support.naive import assert_same_trees
from tests.support.plain import fit, squared
from tests.support.processes import run_python


def threaded_fit(seed):
    """Large enough for the kernels to use both their threads."""
    x = np.random.default_rng(seed).normal(size=(10_000, 2))
    options = {"learning_rate": 0.5, "n_estimators": 30, "step": "newton", "base_score": 0.0}
    return fit(squared, x, np.sin(x).prod(axis=1), n_jobs=2, **options)


def test_fits_in_threads_equal_fits_alone():
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(threaded_fit, range(6)))
    for seed, model in enumerate(models):
        assert_same_trees(model, threaded_fit(seed))


def test_more_jobs_than_workers():
    code = """
    import threading
    from tests.runtime.test_concurrent_fits import test_fits_in_threads_equal_fits_alone as check
    check()
    print(sum(thread.name == "jaxboost" for thread in threading.enumerate()))
    """
    assert run_python(code, NUMBA_NUM_THREADS="1").strip() == "0"


def test_fits_under_joblib_equal_fits_alone():
    alone = [threaded_fit(seed) for seed in range(2)]
    models = joblib.Parallel(2)(joblib.delayed(threaded_fit)(seed) for seed in range(2))
    for model, expected in zip(models, alone, strict=True):
        assert_same_trees(model, expected)
