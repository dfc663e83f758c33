"""Compiling more quickly the functions that only other compiled functions call.

Each caller links in such a function's LLVM code, optimises it and makes machine code of it. Numba
0.68 does the same to a copy that never runs, which takes a quarter of the first fit after
installing.
"""

import gc
from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, compiler

_ENVIRONMENT = "_ZN08NumbaEnv"  # a global that Numba writes to as soon as a function is compiled
_POINTER = ir.IntType(8).as_pointer()


class _Library(codegen.JITCodeLibrary):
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


class ForLinking(compiler.Compiler):
    """A `pipeline_class` for `numba.njit`."""

    def compile_extra(self, func: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), func.__qualname__)
        collecting = gc.isenabled()
        gc.disable()  # Numba's many objects set off collections, and each walks all of JAX's
        try:
            return super().compile_extra(func)
        finally:
            if collecting:
                gc.enable()
