"""Most of the suite's time is compilation, so make that cheap and share what is compiled."""

import gc
import os
from unittest import mock

import jax
import pytest

from jaxboost.runtime import cached_jit

# The files that compile the most programs for each check, or start processes of their own.
SLOW = {
    "built_ins",
    "classical",
    "docs",
    "large_tables",
    "limits",
    "mesh",
    "objectives",
    "own_loops",
}

# Nothing goes to the home folder, and a test that patches a constant gets no earlier program.
os.environ["JAXBOOST_CACHE_DIR"] = ""
if jax.__version_info__[:2] == (0, 10):  # it still has XLA's older code generator, which is quicker
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def skip_optimisations(skip):
    """Child processes follow, as optimised code can round differently."""
    jax.config.update("jax_disable_most_optimizations", skip)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(skip)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW:
            item.add_marker(pytest.mark.slow)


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


@pytest.fixture(scope="module")
def optimised():
    """Compile as a user's program does. JAX's caches in memory ignore this flag."""
    jax.clear_caches()
    skip_optimisations(False)
    yield
    skip_optimisations(True)
