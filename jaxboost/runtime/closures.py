"""Making JAX forget what it remembers of a user's function, so that a trace shows it as it stands.

JAX takes functions to be pure, and arrays to be immutable. In jax 0.12 it keeps two things by an
object's identity: the 32-bit copy of a 64-bit NumPy array, and the trace of a function that went to
`jit`, `scan` or the like. Both are stale once the user has edited the array or rebound a global.
"""

import gc
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax._src import dtypes, util
from jax.extend.core import Jaxpr, Primitive

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_OBJECTS, _MOST_ITEMS = (
    20_000,
    1000,
)  # in all, and of one container: the rest is taken for data
_JITTED: Any = type(jax.jit(abs))
_OPAQUE = np.ndarray, jax.Array, Jaxpr, Primitive, ModuleType, FrameType, str, bytes, int, float


def refresh(fn: Callable[..., Any]) -> None:
    """Update JAX's copies of the arrays that `fn` can read, and drop its traces of the functions.

    What the user's own calls of a jitted function have compiled is left alone.
    """
    caches = [cache for cache in list(util._caches) if hasattr(cache, "evict_weakref")]
    for found in islice(_reachable(fn), _MOST_OBJECTS):
        if isinstance(found, np.ndarray):
            _update_copy(found)
        elif callable(found) and weakref.getweakrefcount(found) and _may_be_the_users(found):
            with suppress(TypeError):  # it has no hash, and so is in no cache
                for cache in caches:
                    cache.evict_weakref(found)


def _update_copy(array: np.ndarray) -> None:
    has_copy = array.dtype.kind in "iufc" and weakref.getweakrefcount(array)
    if has_copy and type(array) in (np.ndarray, np.memmap):
        copy = np.asarray(dtypes.canonicalize_value(array))
        if copy.dtype != array.dtype:
            with np.errstate(over="ignore"):
                copy[...] = array


def _is_library(fn: FunctionType) -> bool:
    ours = (fn.__module__ or "").startswith("jaxboost.")
    return ours or fn.__code__.co_filename.startswith(_LIBRARIES)


def _may_be_the_users(fn: Any) -> bool:
    """A library's function is pure, unless it wraps something, as what `jax.vmap` returns does."""
    if isinstance(fn, FunctionType):
        return bool(fn.__closure__) or not _is_library(fn)
    return not isinstance(fn, type)


def _reachable(fn: Callable[..., Any]) -> Iterator[Any]:
    """Breadth first: closures, defaults, the globals that code names, attributes and items."""
    queue, seen = deque([fn]), {id(fn)}
    while queue:
        yield (found := queue.popleft())
        for part in _parts(found):
            if id(part) not in seen:
                seen.add(id(part))
                queue.append(part)


def _parts(found: Any) -> list[Any]:
    if isinstance(found, FunctionType):
        held = [found.__closure__, found.__defaults__, found.__kwdefaults__, vars(found)]
        return held if _is_library(found) else held + _named_globals(found)
    if type(found) is _JITTED:  # it also refers to JAX's own caches
        return [found.__wrapped__]
    if isinstance(found, type):
        methods = [v for v in vars(found).values() if isinstance(v, FunctionType)]
        is_users = found.__module__ == "__main__" or not all(map(_is_library, methods))
        return [*vars(found).values(), *found.__bases__] if is_users else []
    if issubclass(type(found), _OPAQUE):
        return []
    if isinstance(found, dict | list | tuple | set) and len(found) > _MOST_ITEMS:
        return []
    return gc.get_referents(found)


def _named_globals(fn: FunctionType) -> list[Any]:
    """With those of the modules among them, as in `settings.scale`."""
    names, scopes, found = _names(fn.__code__), [fn.__globals__], []
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                found.append(value)
            elif not str(vars(value).get("__file__")).startswith(_LIBRARIES):
                scopes += [vars(value)] * all(vars(value) is not known for known in scopes)
    return found


def _names(code: CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)
