"""The JIT decorators, which release the GIL and cache on disk, and helpers for writing LLVM intrinsics."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from tinychess.utils.jit_cache import FunctionCache

Function = TypeVar("Function", bound=Callable[..., object])

# numba and llvmlite have no usable annotations, so these aliases only document what an intrinsic receives.
IRBuilder: TypeAlias = Any
IRValue: TypeAlias = Any
IRType: TypeAlias = Any
NumbaType: TypeAlias = Any
NumbaContext: TypeAlias = Any
Intrinsic: TypeAlias = tuple[NumbaType, Callable[..., IRValue]]  # the signature, and its code generator


def _compile_function(function: Function, *, is_cached: bool = True, **options: bool) -> Function:
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    if is_cached:
        dispatcher._cache = FunctionCache(function)
    return dispatcher


def jit(function: Function) -> Function:
    """Compile a module-level function. It may use the compiled code and constants of any module that it imports."""
    return _compile_function(function)


def jit_loop(function: Function) -> Function:
    """Compile a hot function that allocates no array, without reference counting for its array arguments."""
    return _compile_function(function, _nrt=False)


def jit_inner(function: Function) -> Function:
    """Compile as `jit_loop` does, and inline. Only compiled code can call it: omitting the wrapper compiles faster."""
    return _compile_function(function, _nrt=False, forceinline=True, no_cpython_wrapper=True, is_cached=False)


def has_cpu_feature(feature: str) -> bool:
    """Return whether compiled code may use the LLVM CPU feature `feature`. NUMBA_CPU_FEATURES overrides the host's."""
    features = numba.config.CPU_FEATURES
    return f"+{feature}" in (get_host_cpu_features() if features is None else features).split(",")


def call_llvm_function(builder: IRBuilder, name: str, return_type: IRType, *arguments: IRValue) -> IRValue:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def get_element_pointer(
    context: NumbaContext, builder: IRBuilder, array_type: NumbaType, array: IRValue, index: IRValue, pointee: IRType
) -> IRValue:
    """Emit the address of element `index` of `array`, as a pointer to `pointee`."""
    data_pointer = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data_pointer, [index]), pointee.as_pointer())


def broadcast_scalar(builder: IRBuilder, value: IRValue, vector_type: IRType) -> IRValue:
    """Emit a vector of `vector_type` with `value` in every lane."""
    vector = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), vector_type.count)(None))
