"""numba's compiler, without the work that it would do more than once.

numba makes machine code of every helper by itself, and again within each caller. Here all are optimized as usual, but
only a whole kernel becomes machine code. These classes extend numba's internals, so pyproject.toml allows only one
minor version of it.
"""

import copy
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher, cpu_target

from .code_cache import CodeCache


class _Part(JITCodeLibrary):
    """LLVM code that is only ever linked into a kernel: a helper."""

    def _finalize_final_module(self) -> None:
        self._finalized = True  # numba would hand it to LLVM's code generator here

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0  # numba's own answer for a function that Python cannot call


_CODEGEN = cpu_target.target_context.codegen()
_PARTS = copy.copy(_CODEGEN)
_PARTS._library_class = _Part
_PARTS.set_env = lambda name, environment: None  # a part has no memory in which to keep Python objects


class _HelperCompiler(Compiler):
    """Compiles a function, and all that numba makes for it on the way, to parts."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.targetctx._internal_codegen = _PARTS  # this context is a copy, for one compilation


class _KernelCompiler(_HelperCompiler):
    """Links the helpers' LLVM code, and makes machine code of the whole."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _CODEGEN.create_library(function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _Function(CPUDispatcher):
    """A compiled function with one version for each set of argument types. numba would add one for each constant."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class Helper(_Function):
    """A function that is compiled into its callers. It has no machine code of its own, so Python runs its source."""

    def __init__(self, function: Callable[..., Any], allocates: bool = False) -> None:
        options = _OPTIONS | {"forceinline": True, "_nrt": allocates, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=_HelperCompiler)

    def __call__(self, *args: Any) -> Any:
        return self.py_func(*args)


class Kernel(_Function):
    """A function with machine code of its own, which is kept on disk."""

    signature, announce = "", False  # as declared with `jit.kernel`

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, targetoptions=_OPTIONS | {"nogil": True}, pipeline_class=_KernelCompiler)
        self.code_cache = self._cache = CodeCache(function)
