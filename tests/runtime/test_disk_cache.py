"""Programs kept on disk are the right ones, hold no data, and are never a cause of failure."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from numpy.testing import assert_array_equal

from jaxboost.runtime import cached_jit, files
from jaxboost.runtime.jaxprs import trace
from jaxboost.runtime.numba_jit import keep_on_disk

X = np.arange(3, dtype=np.float32)

pytestmark = pytest.mark.skipif(jax.device_count() > 1, reason="only a lone device uses the disk")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cached_jit, "_JAX_CACHE_HITS", set())
    earlier = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)  # JAX's cache keeps none
    yield tmp_path / "programs"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", earlier)


def call_anew(fn, x=X, power=1):
    """As a new process would. Returns the result, and whether it had to trace."""
    traces = []

    @cached_jit.cached_jit(static_argnums=(1,))
    def power_of(fn, power, x):
        traces.append(power)
        return {"result": fn(x) ** power}

    return power_of(trace(fn, x), power, x)["result"], bool(traces)


def test_a_program_is_found_again_only_for_the_same_call(folder, monkeypatch):
    def check(expected, scale=2.0, x=X, power=1):
        for first in (True, False):
            result, traced = call_anew(lambda x: scale * x, x, power)
            assert_array_equal(result, expected, strict=True)
            assert traced == first

    check(2 * X)
    check(np.float32(2.0000005) * X, scale=2.0000005)
    check(4 * X**2, power=2)
    check(2 * X[:2], x=X[:2])
    with jax.enable_x64(True):
        check(2 * X)
    with jax.default_matmul_precision("highest"):
        check(2 * X)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false ")
    check(2 * X)
    monkeypatch.setattr(cached_jit, "_SOURCES", "edited")
    check(2 * X)
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}


def test_arrays_of_a_loss_are_arguments_and_never_written(folder):
    for secret in np.float32([[123.456, 7.89, 1.23], [4.56, 78.9, 0.12]]):
        assert_array_equal(call_anew(lambda x, s=secret: x + s)[0], X + secret)
        assert_array_equal(call_anew(jax.jit(lambda x, s=secret: x + s))[0], X + secret)
        assert not any(secret.tobytes() in path.read_bytes() for path in folder.iterdir())


def test_code_that_the_key_cannot_see_is_not_kept(folder):
    own = Primitive("own")
    own.def_abstract_eval(lambda x: x)
    mlir.register_lowering(own, mlir.lower_fun(jnp.negative, multiple_results=False))
    for fn in (own.bind, lambda x: jax.pure_callback(np.negative, x, x)):
        assert_array_equal(call_anew(fn)[0], -X)
    assert not list(folder.glob("*"))


def test_jaxs_own_array_functions_are_kept(folder):
    assert [call_anew(lambda x: jnp.searchsorted(x, x))[1] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("damage", ["cut", "flip", "swap", "nonsense", "shared", "file", "off"])
def test_a_useless_cache_only_costs_a_compile(folder, damage, monkeypatch):
    call_anew(jnp.square)
    (other,) = folder.iterdir()
    call_anew(jnp.negative)
    (path,) = set(folder.iterdir()) - {other}
    content = path.read_bytes()
    match damage:
        case "cut":
            path.write_bytes(content[:-9])
        case "flip":
            path.write_bytes(content[:900] + bytes([content[900] ^ 1]) + content[901:])
        case "swap":
            other.replace(path)
        case "nonsense":
            files.write_program(path, b"no pickle")
        case "shared":
            folder.chmod(0o777)
        case "file" | "off":
            monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(path) if damage == "file" else "")
    result, traced = call_anew(jnp.negative)
    assert_array_equal(result, -X)
    assert traced


def test_a_program_from_jaxs_own_cache_is_not_written(folder, monkeypatch):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for place in ("", folder.parent, folder.parent):
        monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(place))
        assert_array_equal(call_anew(lambda x: x * 7 - 1)[0], X * 7 - 1)


def test_the_programs_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2500)
    used, unused, new = map(files.program_path, "abc")
    for age, path in enumerate([used, unused]):
        files.write_program(path, bytes(1000))
        os.utime(path, (age, age))
    files.read_program(used)
    files.write_program(new, bytes(1000))
    assert set(folder.iterdir()) == {used, new}


def halve(x):
    return x / 2


def test_numba_keeps_each_signature_apart_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def hits(value):
        compiled = keep_on_disk(numba.njit(halve), halve)
        assert compiled(value) == value / 2
        return sum(compiled.stats.cache_hits.values())

    assert [hits(3), hits(2.5), hits(3), hits(2.5)] == [0, 0, 1, 1]
    first, second = (path for path in tmp_path.rglob("*") if path.is_file())
    first.replace(second)
    assert [hits(3), hits(2.5), hits(3)] == [0, 0, 1]


FIT = """
import jax, numpy as np, jaxboost as jb
from jaxboost.boosting.fit import _run_chunk
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, fun_name="", **_: compiled.append(fun_name)
)
X = np.random.default_rng(0).normal(size=(300, 4))
model = jb.fit("normal", X, X[:, 0] + X[:, 1] ** 2, n_estimators=3, hessian="full", verbose=0)
assert _run_chunk.programs.cache_info().misses == 1, "each chunk looked for its own program"
scores = jb.init("normal", X, X[:, 0]).state.scores
assert jax.typeof(scores) == jax.typeof(jax.numpy.zeros(scores.shape)), "jit would refuse these"
print(any("_run_chunk" in name for name in compiled), model.predict(X).tolist())
"""


def test_a_second_process_neither_traces_nor_compiles_the_loop(folder):
    """This fit calls Numba's tasks and LAPACK, and only tracing would link them."""
    environment = os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", FIT], env=environment).split(b" ", 1)
        for _ in range(2)
    )
    assert (first[0], second[0]) == (b"True", b"False")
    assert first[1] == second[1]
