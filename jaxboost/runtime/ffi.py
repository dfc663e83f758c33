"""Running Numba tasks on XLA's own buffers, from inside a compiled program.

One handler serves every task: its first operand holds the task's key and thread count. No Python
runs in a call, and no address is compiled in, so JAX's persistent compilation cache works.
"""

import ctypes
import functools
import hashlib
import importlib
import threading
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numba
import numpy as np
from jax.extend.backend import backends
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from llvmlite import binding, ir
from numba import types
from numba.np.arrayobj import populate_array

from jaxboost.runtime import call_frame
from jaxboost.runtime.arrays import read_only
from jaxboost.runtime.call_frame import offset
from jaxboost.runtime.numba_jit import SOURCES, callback, intrinsic
from jaxboost.runtime.threads import run_parts, start_workers
from jaxboost.runtime.wide import Wide

_TARGET = "jaxboost_task"
_WORD = ir.IntType(64)


# A hash table from a task's key to its address. One more row has that of the workers' board,
# and the version of XLA's interface that the handler is to state.
_SLOTS = 4096
_TABLE, _TABLE_SYMBOL = np.zeros((_SLOTS + 1, 2), np.int64), "jaxboost_tasks"
_TASKS: dict[int, tuple] = {}
_COMPILING = threading.Lock()

_EXTENSION, _REQUEST = offset("Frame.extension"), offset("MetadataRequest.metadata")
_OPERANDS, _RESULTS = offset("Frame.operands.items"), offset("Frame.results.items")
_DATA, _SHAPE = offset("Buffer.data"), offset("Buffer.shape")
_VERSION_SIZE, _VERSION = offset("Metadata.version.size"), offset("Metadata.version.major")
_TRAITS, _VERSION_BYTES = offset("Metadata.traits"), ctypes.sizeof(call_frame.Version)


def only_on(platform: str, message: str) -> Callable[[Any], Any]:
    """An identity function on an array of integers. Lowering it for another platform fails.

    The platform is not known any earlier: a program can be traced on one and lowered for another.
    """

    def refuse(*_: Any) -> Any:
        raise ValueError(message)

    guard = Primitive(f"only_on_{platform}")
    guard.def_impl(lambda array: array)
    guard.def_abstract_eval(lambda array: array)
    batching.defvectorized(guard)
    mlir.register_lowering(guard, refuse)
    mlir.register_lowering(guard, lambda _, array: [array], platform=platform)
    return guard.bind


_needs_cpu = only_on(
    "cpu",
    "This program was traced with the Numba kernels, which run only on a CPU, and is being "
    "compiled for another platform. Pass kernels='xla' to fit, or trace it on that platform.",
)


def empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """Describe a result of a task. It starts out uninitialised."""
    words: Any = jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    return (
        Wide(words, dtype) if dtype in ("int64", "float64") else jax.ShapeDtypeStruct(shape, dtype)
    )


def run(task: Any, threads: Any, reads: tuple, updates: tuple = (), writes: tuple = ()) -> tuple:
    """Call `task(thread, threads, *reads, *updates, *writes)` on each thread.

    Arguments are arrays, None or named tuples of them. A task sees a `Wide` as a 64-bit array, and
    a 0-d array that it reads as a scalar. `threads` may be traced; if it is negative, that many
    take turns on the calling thread. Returns the new `updates` followed by the `writes`.
    """
    results = (*updates, *writes)
    signature = [numba.typeof(_example(a, writable=False)) for a in reads]
    signature += [numba.typeof(_example(a, writable=True)) for a in results]
    n_reads, updated = len(jax.tree.leaves(reads)), jax.tree.leaves(updates)
    key = _register(task, tuple(signature), n_reads)
    header = np.array([key, 0], np.int64).view(np.int32) + np.array([0, 0, 1, 0]) * threads
    shapes, structure = jax.tree.flatten(results)
    call = jax.ffi.ffi_call(
        _TARGET,
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in shapes],
        input_output_aliases={1 + n_reads + i: i for i in range(len(updated))},
        vmap_method="sequential",
    )
    header = _needs_cpu(header.astype(np.int32))
    operands = map(jax.numpy.asarray, [header, *jax.tree.leaves(reads), *updated])
    return jax.tree.unflatten(structure, call(*operands, task=key))


def task_key(call: dict[str, Any]) -> int | None:
    """The task of an `ffi_call` equation with these parameters, if `run` made it."""
    return dict(call["attributes"])["task"] if call["target_name"] == _TARGET else None


def describe_task(key: int) -> tuple:
    """What `restore_task` needs, in a form that can be pickled."""
    task, *rest = _TASKS[key]
    return key, task.__module__, task.__name__, *rest


def restore_task(description: tuple) -> None:
    """Make a task callable by a program that was traced in another process."""
    key, module, name, *rest = description
    if _register(getattr(importlib.import_module(module), name), *rest) != key:
        raise LookupError(f"The task {name} has changed.")


def _register(task: Any, signature: tuple, n_reads: int) -> int:
    if problem := why_unusable():
        raise RuntimeError(problem)
    with _COMPILING:
        key, _ = _compile(task, signature, n_reads)
    _TASKS[key] = task, signature, n_reads
    return key


def _example(argument: Any, writable: bool) -> Any:
    """A small host value with the Numba type that the task is to see."""

    def example(a: Any) -> Any:
        if isinstance(a, Wide):
            ndim, dtype = a.words.ndim - 1, a.dtype
        else:
            ndim, dtype = len(np.shape(a)), jax.numpy.result_type(a)
        array = np.empty((2,) * ndim, dtype)
        return array if writable else read_only(array)[()]

    return jax.tree.map(example, argument, is_leaf=lambda a: isinstance(a, Wide))


def _load(builder: Any, address: Any, word: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(word)]))


def _unpacker(signature: tuple, n_reads: int) -> Any:
    """An intrinsic that builds a task's arguments from a call frame."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        operands = _load(builder, args[0], _OPERANDS)
        results = _load(builder, args[0], _RESULTS)
        position = 0

        def build(kind: Any) -> Any:
            nonlocal position
            if kind == types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [build(part) for part in kind])
            is_read = position < n_reads
            place = (operands, 1 + position) if is_read else (results, position - n_reads)
            position += 1
            return _view(context, builder, _load(builder, *place), kind)

        return build(types.Tuple(signature))

    return intrinsic(lambda _, frame: (types.Tuple(signature)(frame), emit))


def _view(context: Any, builder: Any, buffer: Any, kind: Any) -> Any:
    item = context.get_data_type(getattr(kind, "dtype", kind))
    data = builder.inttoptr(_load(builder, buffer, _DATA), item.as_pointer())
    if not isinstance(kind, types.Array):
        return context.unpack_value(builder, kind, data)
    shape = [_load(builder, _load(builder, buffer, _SHAPE), i) for i in range(kind.ndim)]
    strides = [_WORD(context.get_abi_sizeof(item))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, strides[1:], context.get_abi_sizeof(item), meminfo=None)
    return array._getvalue()


def _task_template(frame: int, thread: int, threads: int) -> None:
    task(thread, threads, *unpack(frame))  # ty: ignore[unresolved-reference]


@functools.cache
def _compile(task: Any, signature: tuple, n_reads: int) -> tuple[int, Any]:
    """The task's key, and the code that must stay alive while the table lists it."""
    # The template gets its task through globals, because Numba cannot cache a closure over one.
    names = {"__name__": __name__, "task": task, "unpack": _unpacker(signature, n_reads)}
    fn = FunctionType(_task_template.__code__, names)
    name = f"{SOURCES}{task.__module__}{task.__name__}{signature}"
    digest = hashlib.sha256(name.encode()).hexdigest()[:15]
    fn.__qualname__ = f"{task.__name__}_{digest}"
    compiled = callback(fn, types.void(*[types.int64] * 3))
    key = int(digest, 16)
    slot = next(i % _SLOTS for i in range(key, key + _SLOTS) if not _TABLE[i % _SLOTS, 0])
    _TABLE[slot] = key, compiled.address
    return key, compiled


@intrinsic
def _table(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.GlobalVariable(builder.module, _WORD, _TABLE_SYMBOL)

    return types.CPointer(types.int64)(), emit


@intrinsic
def _words(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


def _handle(frame: int) -> int:
    fields, table = _words(frame), _table()
    if fields[_EXTENSION] and not fields[_OPERANDS]:  # XLA asks when it registers the handler
        metadata = _words(_words(fields[_EXTENSION])[_REQUEST])
        metadata[_VERSION_SIZE], metadata[_VERSION] = _VERSION_BYTES, table[2 * _SLOTS + 1]
        metadata[_TRAITS] = 0
        return 0
    header = _words(_words(_words(fields[_OPERANDS])[0])[_DATA])
    slot, threads = header[0] % _SLOTS, header[1] << 32 >> 32
    while table[2 * slot] != header[0]:
        slot = (slot + 1) % _SLOTS
    run_parts(table[2 * _SLOTS], table[2 * slot + 1], frame, threads)
    return 0


_handle.__qualname__ += f"_{SOURCES}"


@functools.cache
def _register_handler() -> tuple[str | None, Any]:
    """What went wrong, if anything; and what must stay alive while XLA may call the handler."""
    try:
        major, minor = call_frame.check()
        board = start_workers()
        _TABLE[_SLOTS] = board.ctypes.data, minor << 32 | major
        binding.add_symbol(_TABLE_SYMBOL, _TABLE.ctypes.data)
        handler = callback(_handle, types.int64(types.int64))
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    except Exception as error:  # a new version of either library can fail in any way
        versions = f"jaxlib {jaxlib.__version__} and Numba {numba.__version__}"
        return f"This jaxboost cannot run its Numba kernels with {versions}: {error}", None
    return None, (handler, board)


def why_unusable() -> str | None:
    """None if tasks can run here."""
    with _COMPILING:
        return _register_handler()[0]


def is_usable() -> bool:
    """Whether tasks can run here. If a CPU's cannot, it warns that portable code takes over."""
    if "cpu" not in backends():
        return False
    if problem := why_unusable():
        cure = "It uses the portable kernels, which are many times slower. Upgrade jaxboost."
        warnings.warn(f"{problem}. {cure}", RuntimeWarning, stacklevel=1)
    return not problem
