"""Most of the suite's time is compilation, so its processes share what they compile."""

import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs(request):
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(request.config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
