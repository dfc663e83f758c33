"""Sparing Numba the machine code of functions that only other compiled functions call.

Each caller links in such a function's LLVM code and makes its own machine code of it. Numba 0.68
also makes a copy that never runs, which takes an eighth of the first fit after installing.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, compiler

_ENVIRONMENT = "_ZN08NumbaEnv"  # a global that Numba writes to as soon as a function is compiled
_POINTER = ir.IntType(8).as_pointer()


class _Library(codegen.JITCodeLibrary):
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
        return super().compile_extra(func)
