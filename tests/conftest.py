"""Most of the suite's time is compilation, so by default make that cheap and share its results.

Files that ask for `as_users_run` get neither shortcut.
"""

import gc
import os
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxboost.runtime import cached_jit

# Nothing goes to the home folder.
os.environ["JAXBOOST_CACHE_DIR"] = ""


def skip_optimisations(skip):
    """Child processes follow, as optimised code can round differently."""
    jax.config.update("jax_disable_most_optimizations", skip)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(skip)


def use_jaxs_cache(use):
    jax.config.update("jax_enable_compilation_cache", use)
    compilation_cache.reset_cache()  # or JAX would go by what it found at its first compilation


@pytest.fixture(scope="session", autouse=True)
def compile_cheaply(request):
    # The tables are too small for optimised machine code to pay for itself.
    skip_optimisations(True)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(request.config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Tracing makes millions of long-lived objects, which the collector would keep walking through.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def room_to_compile():
    """Sooner than a fit would, so that programs are not dropped while a test counts them."""
    with mock.patch.object(cached_jit, "_CROWDED", 0.5):
        cached_jit.guard_memory_maps()


@pytest.fixture
def monkeypatch(monkeypatch):
    """A program's key on disk misses a patched constant, so a test that patches gets no disk."""
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")
    return monkeypatch


@pytest.fixture(scope="module")
def optimised():
    """Compile as a user's program does. JAX's caches in memory ignore this flag."""
    jax.clear_caches()
    skip_optimisations(False)
    yield
    skip_optimisations(True)


@pytest.fixture(scope="module")
def as_users_run(optimised, tmp_path_factory):
    """XLA optimises, and jaxboost keeps its programs in a new folder, which this yields."""
    folder = tmp_path_factory.mktemp("cache")
    # jaxboost writes nothing once JAX's own cache has served a program. `optimised` dropped those.
    earlier = jax.config.jax_enable_compilation_cache
    use_jaxs_cache(False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXBOOST_CACHE_DIR", str(folder))
        patch.setattr(cached_jit, "_JAX_CACHE_HITS", set())
        yield folder / "programs"
        still_on = writes_a_program(folder / "programs")
    use_jaxs_cache(earlier)
    jax.clear_caches()
    if jax.default_backend() == "cpu" and jax.device_count() == 1:  # others never use the disk
        assert still_on, "This file ran without jaxboost's disk cache."


def writes_a_program(folder):
    """One of its own, as a worker's share of a file may have compiled none."""
    before = set(folder.glob("*"))
    cached_jit.cached_jit()(lambda x: -x)(np.zeros(1, np.float32))
    return bool(set(folder.glob("*")) - before)
