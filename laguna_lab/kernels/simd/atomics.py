"""Atomic operations on the entries of an int64 array, with acquire-release ordering."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laguna_lab.kernels.isa import I64, Value
from .vectors import address


@intrinsic
def load_shared(_: Any, array: Any, index: Any) -> Any:
    """An atomic load of array[index]."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return builder.load_atomic(address(context, builder, signature, args, I64), "acquire", 8)

    return types.int64(array, index), codegen


@intrinsic
def add_to(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Atomic fetch-and-add: add to array[index], and return its previous value."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return builder.atomic_rmw("add", address(context, builder, signature, args, I64), args[2], "acq_rel")

    return types.int64(array, index, types.int64), codegen


@intrinsic
def exchange(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set array[index] atomically, and return its previous value."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return builder.atomic_rmw("xchg", address(context, builder, signature, args, I64), args[2], "acq_rel")

    return types.int64(array, index, types.int64), codegen
