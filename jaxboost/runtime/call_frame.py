"""What XLA passes to a handler (`xla/ffi/api/c_api.h` in jaxlib), and a check that it still does.

Compiled code reads these fields by position, so a trial call from Python goes first. It follows a
pointer only once the sizes and counts around it have been found where they should be.
"""

from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_int64, c_size_t, c_void_p, sizeof
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxboost.runtime import files
from jaxboost.runtime.numba_jit import SOURCES

MAJOR, NEWEST_MINOR = 0, 6  # of XLA's interface. XLA refuses a handler that states too old a one.
METADATA_REQUEST = 1
_TRIAL = np.arange(6, dtype=np.int32).reshape(2, 3)
_HANDLERS: list[Any] = []  # XLA never lets go of one


def _struct(**fields: Any) -> type[Any]:
    """Each starts with its own size, and may have more fields at its end."""
    return type("Struct", (Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})


Version = _struct(extension=c_void_p, major=c_int, minor=c_int)
Api = _struct(extension=c_void_p, version=Version)
Metadata = _struct(version=Version, traits=c_int)
MetadataRequest = _struct(kind=c_int, next=c_void_p, metadata=POINTER(Metadata))
Buffer = _struct(
    extension=c_void_p, dtype=c_int, data=POINTER(c_int), rank=c_int64, shape=POINTER(c_int64)
)
Buffers = _struct(extension=c_void_p, count=c_int64, kinds=c_void_p, items=POINTER(POINTER(Buffer)))
Frame = _struct(
    extension=POINTER(MetadataRequest),
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
)


def offset(path: str) -> int:
    """The position, in 8-byte words, of a field such as "Frame.operands.items"."""
    name, *fields = path.split(".")
    kind, total = globals()[name], 0
    for field in fields:
        kind, total = dict(kind._fields_)[field], total + getattr(kind, field).offset
    return total // 8


def check() -> tuple[int, int]:
    """The version for a handler to state. It raises an error if XLA's frame is not as above."""
    # The trial compiles a program, which a process with all others on disk would have to wait for.
    path = files.program_path(repr((jaxlib.__version__, jaxlib.__file__, SOURCES)))
    if not (version := files.read_program(path) if path else None):
        with ThreadPoolExecutor(1) as thread:  # which is outside any transformation or mesh
            version = bytes(thread.submit(_make_trial_call).result())
        if path:
            files.write_program(path, version)
    return version[0], version[1]


def _make_trial_call() -> tuple[int, int]:
    name, found = f"jaxboost_trial_{len(_HANDLERS)}", []

    @CFUNCTYPE(c_void_p, POINTER(Frame))
    def handler(frame: Any) -> None:
        try:
            found.append(_answer(frame[0]))
        except ValueError as error:
            found.append(error)

    _HANDLERS.append(handler)
    trial = jax.device_put(_TRIAL, jax.local_devices(backend="cpu")[0])
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        _require(found and isinstance(found[0], tuple), "way to register a handler")
        result = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((2, 3), np.int32))(trial, trial)
        _require(np.array_equal(result, -_TRIAL), "way to return a result")
    finally:  # the handler's own finding says more than XLA's error that follows from it
        for error in found:
            if isinstance(error, ValueError):
                raise error
    return found[0]


def _answer(frame: Any) -> tuple[int, int] | None:
    _require(frame.size >= sizeof(Frame), "call frame")
    _require(frame.operands.size == frame.results.size == sizeof(Buffers), "call frame")
    if not frame.operands.items:
        return _state_version(frame)
    _require((frame.operands.count, frame.results.count) == (2, 1), "call frame")
    *operands, result = (items[0] for items in (*frame.operands.items[:2], frame.results.items[0]))
    for buffer in (*operands, result):
        _require(buffer.size >= sizeof(Buffer) and buffer.rank == 2, "buffer")
        _require(buffer.shape[:2] == [2, 3], "buffer")
    for i, value in enumerate(operands[1].data[:6]):
        result.data[i] = -value
    return None


def _state_version(frame: Any) -> tuple[int, int]:
    theirs, request = frame.api[0].version, frame.extension[0]
    _require(theirs.size == sizeof(Version), "call frame")
    _require(theirs.major == MAJOR, f"version of its interface, {theirs.major}.{theirs.minor}")
    _require(request.size >= sizeof(MetadataRequest), "request")
    _require(request.kind == METADATA_REQUEST, "request")
    metadata, ours = request.metadata[0], (MAJOR, min(theirs.minor, NEWEST_MINOR))
    _require(metadata.size > Metadata.traits.offset, "request")
    metadata.version, metadata.traits = Version(sizeof(Version), None, *ours), 0
    return ours


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"XLA has an unknown {what}")
