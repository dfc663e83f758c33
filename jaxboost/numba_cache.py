"""Numba's cache on disk, made safe for processes that start together, and quicker to load.

Numba 0.68 numbers a function's files through an index that it rewrites without a lock. Two
processes that compile different signatures can take the same number, and a later one then runs the
wrong machine code. Here a file is named after all that it depends on, so there is no index.
"""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from jaxboost.cache import read_sealed, write_sealed


class _Cache(caching.FunctionCache):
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
