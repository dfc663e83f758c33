"""Compiling with Numba, and keeping the result on disk."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np
from llvmlite import binding, ir
from numba.core import caching, codegen, compiler, serialize
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

from jaxboost.runtime.files import digest_of_sources, read_sealed, write_sealed

_ENVIRONMENT = "_ZN08NumbaEnv"  # a global that Numba writes to as soon as a function is compiled
_POINTER = ir.IntType(8).as_pointer()

# Indexing with an unsigned number spares Numba's check for a negative one.
U: Any = np.uint64
# Callers leave out the first argument, which a type checker cannot know.
intrinsic: Any = numba.extending.intrinsic

_COMPILED = "runtime/*.py", "kernels/cpu/*.py", "tree/gain.py", "tree/protocol.py", "data/bins.py"
# Numba's cache notices a change only in a function's own file, so names carry this digest.
SOURCES = digest_of_sources(*_COMPILED)[:12]


class _Cache(caching.FunctionCache):
    """Names each file after all that it depends on.

    Numba 0.68 numbers them through an index that it rewrites without a lock, so two processes can
    take the same number, and a later one then runs the wrong machine code.
    """

    def _path(self, signature: Any, codegen: Any) -> Path:
        stamp = self._impl.locator.get_source_stamp()
        compiler = numba.__version__, vars(numba.config)["BOUNDSCHECK"]
        key = repr((self._index_key(signature, codegen), stamp, compiler))
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"
        return Path(self.cache_path, name)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        payload = read_sealed(self._path(sig, target_context.codegen()))
        if payload is None:
            return None
        # Numba's own first imports all that it needs to compile, which takes longer than a fit.
        rtsys.initialize(target_context)
        return self._impl.rebuild(target_context, pickle.loads(payload))

    def save_overload(self, sig: Any, data: Any) -> None:
        if self._impl.check_cachable(data):
            payload = serialize.dumps(self._impl.reduce(data))
            write_sealed(self._path(sig, data.codegen), payload, 0o644)


def keep_on_disk(compiled: Any, fn: Any) -> Any:
    """What `cache=True` does, in the same folder. With none that is writable, nothing is kept."""
    with suppress(RuntimeError):
        compiled._cache = _Cache(fn)
    return compiled


class _Library(codegen.JITCodeLibrary):
    """For a function that only other compiled functions call, each of which links in its LLVM code.

    Numba 0.68 would also optimise a copy that never runs, and make machine code of it. Without that
    the first fit after installing takes 17 seconds, not 25.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        whole, stub = self._final_module, self._codegen._create_empty_module(self.name)
        for variable in whole.global_variables:
            if variable.name.startswith(_ENVIRONMENT):
                copy = ir.GlobalVariable(stub, _POINTER, variable.name)
                copy.linkage, copy.initializer = "common", _POINTER(None)
        self._final_module = binding.parse_assembly(str(stub))
        super()._finalize_final_module()
        self._final_module = whole


class _ForLinking(compiler.Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


_FOR_KERNELS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": _ForLinking,
}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile a function for other kernels. It cannot allocate, so it counts no references."""
    return numba.njit(**_FOR_KERNELS)(fn)


def inline(fn: Callable[..., Any]) -> Any:
    """Compile a kernel into the bodies of its callers."""
    return numba.njit(**_FOR_KERNELS, forceinline=True)(fn)


def entry(fn: Any) -> Any:
    """Compile a function that may allocate and that Python may call. It is cached on disk."""
    fn.__qualname__ += f"_{SOURCES}"
    return keep_on_disk(numba.njit(_nrt=True, error_model="numpy", nogil=True)(fn), fn)


def callback(fn: Any, signature: Any) -> Any:
    """Compile a function for C to call, as `numba.cfunc` does. It is cached on disk."""
    compiled = CFunc(fn, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    keep_on_disk(compiled, fn).compile()
    return compiled
