"""The fixture `as_users_run` does what the files that ask for it rely on."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxboost.runtime.cached_jit import cached_jit
from tests.support.plain import X, fit, squared
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.usefixtures("as_users_run"),
    pytest.mark.skipif(
        jax.device_count() > 1 or jax.default_backend() != "cpu",
        reason="only a lone CPU device uses the disk",
    ),
]

FACTOR = 2


def test_xla_optimises_here_and_in_child_processes():
    assert not jax.config.values["jax_disable_most_optimizations"]
    code = "import jax; print(jax.config.values['jax_disable_most_optimizations'])"
    assert run_python(code).strip() == "False"


def test_a_fit_is_written_to_the_folder_and_read_from_it(as_users_run):
    def files():
        return {path: path.stat().st_ino for path in as_users_run.glob("*")}

    before, first = files(), fit(squared, X, X[:, 0])
    written = files()
    assert written.keys() > before.keys()
    jax.clear_caches()
    assert_array_equal(fit(squared, X, X[:, 0]).predict(X), first.predict(X))
    assert files() == written  # a program that was compiled again would be a new file


def scaled_one():
    return cached_jit()(lambda x: FACTOR * x)(np.float32(1))


def test_a_patched_constant_gets_no_program_from_the_disk(request):
    assert scaled_one() == 2
    request.getfixturevalue("monkeypatch").setitem(globals(), "FACTOR", 3)
    assert scaled_one() == 3
