"""Most of the suite's time is compilation, so its processes share what they compile."""

import os

import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs(request):
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(request.config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


# Workers that each fill the machine with spinning threads would only slow each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
