"""Sixteen float32 lanes as a numba value, so that SIMD kernels are ordinary Python loops.

    a = load(x, (row, column))          # x[row, column : column + 16]
    store(y, (row, column), a * a + 1)

LLVM maps a vector onto one AVX-512 register, two of AVX2 or four of NEON. A scalar beside a vector stands for sixteen
copies of itself. Arrays must be contiguous, and no index is checked. A uint16 array holds float16 values.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import FLOATS, I8, I32, INTS, LANES, Value
from laguna_lab.kernels.jit import inline


class Vector(types.Type):
    """numba's type for a SIMD vector of float32."""

    def __init__(self) -> None:
        super().__init__("laguna_lab.Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells numba which LLVM type a Vector has."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = Vector()


def _as_vector(context: Any, builder: ir.IRBuilder, kind: Any, value: Value) -> Value:
    return value if kind == vector else isa.splat(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Value], function: Any, arity: int, result: Any = vector) -> Any:
    """Teach numba that `function`, on vectors and scalars, is the IR that `emit(builder, *vectors)` writes."""

    def accept(*kinds: Any) -> Any:
        return result if vector in kinds and all(k == vector or isinstance(k, types.Number) for k in kinds) else None

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return emit(builder, *(_as_vector(context, builder, *arg) for arg in zip(signature.args, args, strict=True)))

    typers = {1: lambda a: accept(a), 2: lambda a, b: accept(a, b), 3: lambda a, b, c: accept(a, b, c)}
    type_callable(function)(lambda _: typers[arity])
    for place in range(arity):  # the first vector may stand at any place
        lower_builtin(function, *[types.Number] * place, Vector, *[types.Any] * (arity - place - 1))(codegen)
    return function


def _operation(emit: Callable[..., Value]) -> Any:
    """A new function on vectors, defined by the IR that it writes."""
    return _lanewise(emit, emit, emit.__code__.co_argcount - 1)


def _reduction(emit: Callable[..., Value]) -> Any:
    return _lanewise(emit, emit, 1, types.float32)


_lanewise(ir.IRBuilder.fadd, operator.add, 2)
_lanewise(ir.IRBuilder.fadd, operator.iadd, 2)
_lanewise(ir.IRBuilder.fsub, operator.sub, 2)
_lanewise(ir.IRBuilder.fmul, operator.mul, 2)
_lanewise(ir.IRBuilder.fdiv, operator.truediv, 2)
_lanewise(lambda builder, a: isa.call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, a), abs, 1)
multiply_add = _operation(lambda builder, a, b, c: isa.multiply_add(builder, a, b, c))


@_operation
def where_negative(builder: ir.IRBuilder, test: Value, yes: Value, no: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", test, isa.constant(FLOATS, 0)), yes, no)


def _maximum(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


# Where `a` is NaN, so is the result.
maximum = _operation(lambda builder, a, b: _maximum(builder, a, b))
minimum = _operation(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
round_to_half = _operation(lambda builder, a: isa.from_half(builder, isa.to_half(builder, a)))


@_operation
def _power_of_two(builder: ir.IRBuilder, n: Value) -> Value:
    """2**n for whole n from -126 to 127: n + 127 lands in the low bits, and is shifted up to be the exponent."""
    low_bits = builder.bitcast(builder.fadd(n, isa.constant(FLOATS, _ROUNDER + 127)), INTS)
    return builder.bitcast(builder.shl(low_bits, isa.constant(INTS, 23)), FLOATS)


def _fold(builder: ir.IRBuilder, combine: Callable[..., Value], a: Value) -> Value:
    """Combine the lanes as a fixed tree of halves."""
    while (n := a.type.count) > 1:
        a = combine(builder, isa.pick(builder, a, range(n // 2)), isa.pick(builder, a, range(n // 2, n)))
    return builder.extract_element(a, I32(0))


sum_lanes = _reduction(lambda builder, a: _fold(builder, ir.IRBuilder.fadd, a))
max_lane = _reduction(lambda builder, a: _fold(builder, _maximum, a))


@intrinsic
def full(_: Any, value: Any) -> Any:
    return vector(value), lambda context, builder, signature, args: _as_vector(context, builder, value, args[0])


@intrinsic
def lane_of(_: Any, value: Any, lane: Any) -> Any:
    return types.float32(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return vector(), lambda *_: ir.Constant(FLOATS, list(range(LANES)))


def address(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, pointee: ir.Type, first: int = 0) -> Value:
    """A pointer to args[first][args[first + 1]]. The index is an integer or a tuple of integers."""
    (array_type, index_type), (array, index) = signature.args[first : first + 2], args[first : first + 2]
    assert array_type.layout == "C"
    is_tuple = isinstance(index_type, types.BaseTuple)
    pairs = zip(index_type, cgutils.unpack_tuple(builder, index), strict=True) if is_tuple else [(index_type, index)]
    indices = [context.cast(builder, value, kind, types.intp) for kind, value in pairs]
    assert len(indices) == array_type.ndim
    array = context.make_array(array_type)(context, builder, array)
    return builder.bitcast(cgutils.get_item_pointer(context, builder, array_type, array, indices), pointee.as_pointer())


def decode(context: Any, builder: ir.IRBuilder, place: Value, dtype: Any) -> Value:
    """The sixteen values at `place`, as float32."""
    kind = ir.VectorType(context.get_value_type(dtype), LANES)
    value = builder.load(builder.bitcast(place, kind.as_pointer()), align=1)
    if dtype == types.int8:
        return builder.sitofp(value, FLOATS)
    return isa.from_half(builder, value) if dtype == types.uint16 else value


def _loader(stored: Callable[[Any], Any]) -> Any:
    def typer(_: Any, array: Any, index: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            return decode(context, builder, address(context, builder, signature, args, I8), stored(array))

        return vector(array, index), codegen

    return intrinsic(typer)


load = _loader(lambda array: array.dtype)
load_halves = _loader(lambda _: types.uint16)  # these two read from raw bytes
load_floats = _loader(lambda _: types.float32)


@intrinsic
def element(_: Any, array: Any, index: Any) -> Any:
    """array[index] for float32, without the test for a negative index that slows an inner loop."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return builder.load(address(context, builder, signature, args, isa.F32))

    return types.float32(array, index), codegen


def _encode(builder: ir.IRBuilder, value: Value, dtype: Any) -> Value:
    if dtype == types.uint16:
        return isa.to_half(builder, value)
    if dtype in (types.int8, types.uint8):  # unlike a cast, this is defined for NaN too
        low_bits = builder.bitcast(builder.fadd(value, isa.constant(FLOATS, _ROUNDER)), INTS)
        return builder.trunc(low_bits, ir.VectorType(I8, LANES))
    assert dtype == types.float32
    return value


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write sixteen values, rounded to the array's type."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        encoded = _encode(builder, args[2], array.dtype)
        builder.store(encoded, address(context, builder, signature, args, encoded.type), align=1)

    return types.void(array, index, vector), codegen


@intrinsic
def store_strided(_: Any, array: Any, index: Any, value: Any, stride: Any, count: Any) -> Any:
    """Write at most `count` values, with `stride` elements from one to the next."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        encoded = _encode(builder, args[2], array.dtype)
        first = address(context, builder, signature, args, encoded.type.element)
        for lane in range(LANES):
            with builder.if_then(builder.icmp_signed(">", args[4], args[4].type(lane)), likely=True):
                place = builder.gep(first, [builder.mul(args[3], args[3].type(lane))])
                builder.store(builder.extract_element(encoded, I32(lane)), place)

    return types.void(array, index, vector, types.intp, types.intp), codegen


def _first_lanes(builder: ir.IRBuilder, count: Value) -> Value:
    numbers = ir.Constant(INTS, list(range(LANES)))
    return builder.icmp_signed("<", numbers, isa.splat(builder, builder.trunc(count, I32)))


@intrinsic
def _load_masked(_: Any, array: Any, index: Any, count: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        place, mask = address(context, builder, signature, args, FLOATS), _first_lanes(builder, args[2])
        return isa.call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, place, I32(4), mask, FLOATS(None))

    return vector(array, index, types.intp), codegen


@intrinsic
def _store_masked(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        place, mask = address(context, builder, signature, args, FLOATS), _first_lanes(builder, args[3])
        isa.call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), args[2], place, I32(4), mask)

    return types.void(array, index, vector, types.intp), codegen


@inline
def load_upto(array: np.ndarray, index: Any, count: int) -> Vector:
    """At most `count` float32 values, then zeros: for rows whose length is not a multiple of sixteen."""
    return load(array, index) if count >= LANES else _load_masked(array, index, count)


@inline
def store_upto(array: np.ndarray, index: Any, value: Vector, count: int) -> None:
    if count >= LANES:
        store(array, index, value)
    else:
        _store_masked(array, index, value, count)


def request_line(builder: ir.IRBuilder, place: Value) -> None:
    line = builder.bitcast(place, I8.as_pointer())
    isa.call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))  # a read of data, into L1


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch a cache line. An address beyond the array is harmless."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        request_line(builder, address(context, builder, signature, args, I8))

    return types.void(array, index), codegen


def prefetcher(nbytes: int) -> Any:
    """Make a prefetch(memory, at) that covers `nbytes`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for line in range(0, nbytes, 64):
            request_line(builder, builder.gep(address(context, builder, signature, args, I8), [I32(line)]))

    return intrinsic(lambda _, memory, at: (types.void(memory, at), codegen))


_ROUNDER = 1.5 * 2**23  # floats of this size have no fraction, so adding it rounds to a whole number


@inline
def rint(a: Any) -> Any:
    return (a + _ROUNDER) - _ROUNDER


@inline
def exp(x: Vector) -> Vector:
    """e**x = 2**n * e**r, with |r| <= ln(2) / 2. Exactly 1 at 0, exactly 0 below -87, and constant above 88."""
    clamped = minimum(maximum(x, -87), 88)
    n = rint(clamped * 1.4426950408889634)
    r = multiply_add(n, -0.693359375, clamped)  # ln(2) in two parts; n times the first is exact
    r = multiply_add(n, 2.1219444005469057e-4, r)
    series = full(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, r, coefficient)
    return where_negative(x + 87, 0, series * _power_of_two(n))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (exp(x * -1) + 1)


@inline
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)."""
    return (sigmoid(x * (2 / cap)) * 2 - 1) * cap
