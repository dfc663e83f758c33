"""`jax.jit`, with the compiled programs kept on disk, so that a later process need not trace.

JAX's own persistent cache is keyed on the lowered program, and tracing and lowering a fit take
longer than training a small one. Here the key is what decides the trace: see `_describe`.
"""

import copyreg
import ctypes
import functools
import os
import pickle
import platform
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.extend import backend, core
from llvmlite import binding

from jaxboost.runtime import ffi, files
from jaxboost.runtime.arrays import is_traced, is_transforming
from jaxboost.runtime.forks import refuse_after_fork
from jaxboost.runtime.jaxprs import equations
from jaxboost.runtime.threads import thread_count

_SOURCES = files.digest_of_sources("**/*.py")  # now, as the files may change while this runs

# In jaxlib 0.12, a program that came from JAX's own persistent cache is serialized without
# its machine code. So once that cache has served this process, nothing more is written.
_JAX_CACHE_HITS: set[str] = set()

# Measured on jax 0.12. These are no stable API, so later versions do not get them.
TUNING = {
    "xla_cpu_experimental_ynn_fusion_type": "",  # that library is slow to sum over a few outputs
    "xla_cpu_prefer_vector_width": 512,
    # These two keep a third fewer arrays of rows in memory.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
}

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_CROWDED = 0.6
_SECONDS_BETWEEN_COUNTS = 1.0  # counting takes milliseconds, and compiling a loop takes longer
_last_count = time.monotonic()


def _note_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _JAX_CACHE_HITS.add(event)


jax.monitoring.register_event_listener(_note_hit)

# In jax 0.12 this singleton is part of an array's type, and would unpickle as an unequal copy.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class CachedJit:
    """Calls with concrete arguments on a lone CPU device use the disk. Others are left to `jit`.

    The function's trace must depend on nothing but its arguments' types and static parts, and the
    `repr` of each static part must tell it from any other. A part whose `keepable` is false keeps
    the program off the disk.
    """

    def __init__(self, fn: Any, static_argnums: tuple[int, ...]) -> None:
        functools.update_wrapper(self, fn)
        self._name, self._static = f"{fn.__module__}.{fn.__qualname__}", static_argnums
        self._jitted = jax.jit(fn, static_argnums=static_argnums)
        self.programs = functools.lru_cache(4096)(self._find_program)
        backend.register_backend_cache(self.programs, self._name)  # for `jax.clear_caches`

    def __call__(self, *args: Any) -> Any:
        refuse_after_fork()
        if not _runs_plainly():
            return self._jitted(*args)
        dynamic = tuple(a for i, a in enumerate(args) if i not in self._static)
        leaves, structure = jax.tree.flatten(dynamic)
        if is_traced(leaves):
            return self._jitted(*args)
        statics, avals = tuple(args[i] for i in self._static), tuple(map(jax.typeof, leaves))
        if not all(a.sharding.mesh.empty for a in avals):  # a mesh of the one device
            return self._jitted(*args)
        # Not JAX's types themselves: those of a loaded program's results equal no others.
        types = tuple((a.shape, a.dtype, a.weak_type) for a in avals)
        return self.programs(statics, structure, types, *jax.config.values.values())(*dynamic)

    def _find_program(self, statics: tuple, structure: Any, types: tuple, *settings: Any) -> Any:
        guard_memory_maps()
        key = _describe(self._name, statics, structure, types)
        path = files.program_path(key) if _is_keepable(structure) and " at 0x" not in key else None
        shapes = [jax.ShapeDtypeStruct(*shape, weak_type=weak) for *shape, weak in types]
        args = list(jax.tree.unflatten(structure, shapes))
        if path and (payload := files.read_program(path)):
            with suppress(Exception):  # whatever is wrong with it, compiling is the cure
                return _load(payload, jax.tree.structure((tuple(args), {})))
        for position, value in sorted(zip(self._static, statics, strict=True)):
            args.insert(position, value)
        traced = self._jitted.trace(*args)
        compiled = traced.lower().compile(TUNING if jax.__version_info__ < (0, 13) else None)
        if path and not _JAX_CACHE_HITS:
            with suppress(Exception):  # as for a pytree of a local class, which cannot be pickled
                if (tasks := _tasks_of(traced.jaxpr)) is not None:
                    executable, _, results = serialize_executable.serialize(compiled)
                    files.write_program(path, pickle.dumps((executable, results, tasks)))
        _return_freed_memory()
        return compiled


def cached_jit(static_argnums: tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], CachedJit]:
    """A decorator like `jax.jit(...)`, for a function of positional arguments."""
    return lambda fn: CachedJit(fn, static_argnums)


def _return_freed_memory() -> None:
    """glibc would keep the 200 MiB that compiling a fit has used."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _runs_plainly() -> bool:
    config: Any = jax.config
    return (
        not is_transforming()
        and not (config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs)
        and jax.device_count() == 1
        and jax.default_backend() == "cpu"
        and jax.sharding.get_abstract_mesh().empty
    )


def _describe(*call: Any) -> str:
    """The call, and all else that shapes its program."""
    harmless, values = {"cache", "log", "logging"}, jax.config.values
    settings = {name: values[name] for name in values if harmless.isdisjoint(name.split("_"))}
    versions = _SOURCES, sys.version, jax.__version__, jaxlib.__version__, np.__version__
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), thread_count(None)
    system = sys.platform, platform.machine(), os.environ.get("XLA_FLAGS")
    return repr((call, sorted(settings.items()), versions, cpu, system))


def _is_keepable(structure: Any) -> bool:
    _, static = structure.node_data() or (None, ())
    parts = static if isinstance(static, tuple) else ()
    own = all(getattr(part, "keepable", True) for part in parts)
    return own and all(map(_is_keepable, structure.children()))


def _tasks_of(jaxpr: Any) -> list[Any] | None:
    """The Numba tasks that a program calls, or None if it has other code that the key misses."""
    own, keys = _known_primitives(), set()
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if equation.primitive not in own and not name.startswith("only_on_"):
            return None
        if "callback" in name or name == "debug_print":
            return None
        if name == "ffi_call":
            keys.add(ffi.task_key(equation.params))
    return None if None in keys else list(map(ffi.describe_task, keys))


def _known_primitives() -> set[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src")]
    return {v for m in modules for v in vars(m).values() if issubclass(type(v), core.Primitive)}


def _load(payload: bytes, arguments: Any) -> Any:
    executable, results, tasks = pickle.loads(payload)
    for task in tasks:
        ffi.restore_task(task)
    if b"lapack_" in executable:  # JAX links LAPACK only when it first lowers a call to it
        jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))
    return serialize_executable.deserialize_and_load(executable, arguments, results)


def guard_memory_maps() -> None:
    """Drop JAX's compiled programs if they crowd the process. They compile again when needed.

    In jax 0.12 a training loop takes up to a thousand memory maps, Linux allows a process
    65,530, and XLA crashes at that limit.
    """
    global _last_count
    if time.monotonic() - _last_count < _SECONDS_BETWEEN_COUNTS or not _LIMIT.exists():
        return
    _last_count = time.monotonic()
    if _MAPS.read_bytes().count(b"\n") > _CROWDED * int(_LIMIT.read_text()):
        jax.clear_caches()
