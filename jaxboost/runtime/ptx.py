"""Running a Numba function as a CUDA kernel: through llvmlite to PTX, which XLA launches.

This is the only file that knows Numba's calling convention and XLA's PTX custom call. XLA passes
one pointer for each operand and then one for each result, even where the two are the same memory.
It does not clear results, so here every result is an operand that is updated in place.

A kernel is `kernel(thread, threads, block, blocks, barrier, shared, sizes, *reads, *updates)`. It
sees each array as a flat pointer, and waits for the rest of its block with `wait(barrier)`. Numba
compiles it once. The grid and the `sizes` then become constants of the PTX, which saves registers.
"""

import functools
from typing import Any, NamedTuple

import jax
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types

from jaxboost.runtime.ffi import only_on
from jaxboost.runtime.numba_jit import intrinsic

_TRIPLE, _OLDEST_CHIP = "nvptx64-nvidia-cuda", "sm_75"
_ATTRIBUTES = 'convergent "nvvm.maxnreg"="64"'  # so that 1,024 threads fit on a multiprocessor

_needs_cuda = only_on(
    "cuda", "kernels='cuda' needs an NVIDIA GPU, and JAX is not using one. Use kernels='auto'."
)


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_words: int


@intrinsic
def wait(_: Any, barrier: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = builder.bitcast(args[0], ir.FunctionType(ir.VoidType(), []).as_pointer())
        builder.call(function, [], attrs=["convergent"])  # or LLVM may copy it into two branches

    return types.void(barrier), emit


@intrinsic
def add_atomically(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Returns what the element was before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return array.dtype(array, types.int64, array.dtype), emit


@intrinsic
def as_uint64(_: Any, words: Any) -> Any:
    """View pairs of 32-bit words, low one first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.uint64)(words), emit


def launch(kernel: Any, grid: Grid, sizes: tuple[int, ...], reads: tuple, updates: tuple) -> tuple:
    """Run the kernel, and return the new `updates`. The first of the `reads` holds integers."""
    arrays = (_needs_cuda(reads[0]), *reads[1:], *updates)
    ptx = to_ptx(kernel, grid, sizes, tuple(a.dtype for a in arrays), len(updates))
    text = "".join(c if c.isprintable() and c not in '"\\' else f"\\{ord(c):02X}" for c in ptx)
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx",
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in updates],
        input_output_aliases={len(reads) + i: i for i in range(len(updates))},
        vmap_method="sequential",
        custom_call_api_version=2,
        legacy_backend_config=(
            f'{{name="{kernel.__name__}", kernel_type="ptx", kernel_data="{text}", '
            f"grid_x={grid.blocks}, grid_y=1, grid_z=1, block_x={grid.threads}, block_y=1, "
            f"block_z=1, shared_mem_bytes={4 * grid.shared_words}}}"
        ),
    )
    return tuple(call(*arrays))


@functools.cache
def compile_kernel(kernel: Any, dtypes: tuple[np.dtype, ...]) -> Any:
    """As a C function of the host, whose LLVM code is then also the source of the PTX."""
    pointers = map(types.CPointer, (types.uint32, types.int32, *map(numba.from_dtype, dtypes)))
    signature = types.void(*[types.int32] * 4, types.voidptr, *pointers)
    return numba.cfunc(signature, error_model="numpy", _nrt=False)(kernel)


@functools.lru_cache
def to_ptx(
    kernel: Any, grid: Grid, sizes: tuple[int, ...], dtypes: tuple[np.dtype, ...], n_updates: int
) -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(_TRIPLE).create_target_machine(cpu=_OLDEST_CHIP, opt=3)
    compiled = compile_kernel(kernel, dtypes)
    body = compiled.native_name.removeprefix("cfunc.")
    # Only this GPU sees the memory, and it runs an atomic for the whole system more slowly.
    code = compiled.inspect_llvm().replace(" monotonic", ' syncscope("device") monotonic')
    module = binding.parse_assembly(code)
    source = _entry(kernel.__name__, body, grid, sizes, len(dtypes), n_updates)
    entry = binding.parse_assembly(source)
    for part in (module, entry):
        part.triple, part.data_layout = _TRIPLE, str(machine.target_data)
    module.link_in(entry)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != kernel.__name__:
            symbol.linkage = "internal"
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def _entry(
    name: str, body: str, grid: Grid, sizes: tuple[int, ...], n_operands: int, n_updates: int
) -> str:
    """LLVM code for the GPU's entry point. Numba's `body` first takes a result and an error."""
    given = [f"ptr %array{i}" for i in range(n_operands + n_updates)]
    arrays = given[: n_operands - n_updates] + given[n_operands:]
    return f"""
        @sizes = internal constant [{len(sizes)} x i32] [{", ".join(f"i32 {s}" for s in sizes)}]
        @shared_words = external addrspace(3) global [0 x i32], align 16
        declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
        declare void @llvm.nvvm.barrier0()
        declare i32 @"{body}"(ptr, ptr, i32, i32, i32, i32, ptr, ptr, ptr{", ptr" * n_operands})

        define void @barrier() alwaysinline convergent {{
            call void @llvm.nvvm.barrier0()
            ret void
        }}

        define ptx_kernel void @{name}({", ".join(given)}) {_ATTRIBUTES} {{
            %result = alloca ptr
            %error = alloca ptr
            %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
            %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
            %shared = addrspacecast ptr addrspace(3) @shared_words to ptr
            %status = call i32 @"{body}"(
                ptr %result, ptr %error, i32 %thread, i32 {grid.threads}, i32 %block,
                i32 {grid.blocks}, ptr @barrier, ptr %shared, ptr @sizes, {", ".join(arrays)}
            ) alwaysinline convergent
            ret void
        }}
    """
