"""The choice of instructions: all that differs from one CPU to another is in this file.

These functions write LLVM IR. `dot` is the heart of the engine. Its weights are eight vectors of 64 bytes; each holds
four columns of sixteen rows. An instruction multiplies those by four activations and adds the products into the row's
own 32-bit lane, so nothing is ever summed across lanes. The sums are integers, and so the same in every form.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

LANES = 16
I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
BYTES, INTS, FLOATS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)

Value = Any  # an LLVM value


def choose(triple: str, cpu: str, features: str) -> str:
    """Name the best form for the machine that numba compiles for."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM may list no features on Apple silicon, all of which has sdot.
        return "sdot" if "dotprod" in has or cpu.startswith("apple-m") else "portable"
    if not has >= {"avx2", "fma", "f16c"}:
        return "portable"
    return "vnni" if has >= {"avx512f", "avx512bw", "avx512vnni"} else "avx2"


ISA = choose(*cpu_target.target_context.codegen().magic_tuple())


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def constant(vector: ir.VectorType, value: float) -> Value:
    return ir.Constant(vector, [value] * vector.count)


def pick(builder: ir.IRBuilder, vector: Value, lanes: Iterable[int], more: Value = None) -> Value:
    """The given lanes of `vector`, which continues into `more`."""
    lanes = list(lanes)
    return builder.shuffle_vector(vector, more or vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: ir.IRBuilder, value: Value, count: int = LANES) -> Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return pick(builder, single, [0] * count)


def _by_register(builder: ir.IRBuilder, name: str, result: ir.VectorType, *args: Value) -> Value:
    """Apply a narrow instruction to each register's worth of 512-bit arguments, and join the results."""
    registers = 512 // (result.count * result.element.width)
    parts = []
    for i in range(registers):
        sizes = [arg.type.count // registers for arg in args]
        pieces = [pick(builder, arg, range(i * n, (i + 1) * n)) for arg, n in zip(args, sizes, strict=True)]
        parts.append(call(builder, name, result, *pieces))
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [pick(builder, parts[i], both, parts[i + 1]) for i in range(0, len(parts), 2)]
    return parts[0]


def _step_vnni(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, bits: int) -> Value:
    if bits == 8:  # the instruction wants unsigned weights, so add 128
        w = builder.xor(w, constant(BYTES, -128))
    w, x = builder.bitcast(w, INTS), builder.bitcast(x, INTS)
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, w, x)


def _widen_avx2(builder: ir.IRBuilder, pairs: Value) -> Value:
    return _by_register(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, constant(pairs.type, 1))


def _step_avx2(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, bits: int) -> Value:
    if bits == 8:  # unsigned weights again, but 2 x 255 x 127 would saturate int16: move w's sign over to x
        w, x = (_by_register(builder, "llvm.x86.avx2.psign.b", ir.VectorType(I8, 32), v, w) for v in (w, x))
    pairs = _by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), w, x)
    return builder.add(sums, _widen_avx2(builder, pairs) if bits == 8 else pairs)


def _step_sdot(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, bits: int) -> Value:
    return _by_register(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(I32, 4), sums, w, x)


def _step_portable(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, bits: int) -> Value:
    shorts = ir.VectorType(I16, BYTES.count)
    products = builder.mul(builder.sext(w, shorts), builder.sext(x, shorts))
    for column in range(4):
        sums = builder.add(sums, builder.sext(pick(builder, products, range(column, BYTES.count, 4)), INTS))
    return sums


STEPS = {"vnni": _step_vnni, "avx2": _step_avx2, "sdot": _step_sdot, "portable": _step_portable}


def dot(
    builder: ir.IRBuilder, bits: int, weights: Callable[[int], Value], x: Callable[[int, int], Value], x_sums: list
) -> list:
    """For each token, sixteen rows' exact sums over one group of 32 columns.

    `weights(i)` loads columns 4i to 4i + 3, `x(token, i)` loads their activations as one int32, and `x_sums[token]`
    is the sum of the token's 32 activations. Weights that are stored or used with an offset need it:
    sum((w - offset) * x) = sum(w * x) - offset * sum(x).
    """
    offset = 8 if bits == 4 else 128 if ISA == "vnni" else 0
    in_int16 = ISA == "avx2" and bits == 4  # 8 x (2 x 15 x 127) < 2**15, so the whole group is widened only once
    sums = [constant(ir.VectorType(I16, 2 * LANES) if in_int16 else INTS, 0)] * len(x_sums)
    for i in range(8):
        w = weights(i)
        for token in range(len(sums)):
            spread = builder.bitcast(splat(builder, x(token, i)), BYTES)
            sums[token] = STEPS[ISA](builder, sums[token], w, spread, bits)
    if in_int16:
        sums = [_widen_avx2(builder, pairs) for pairs in sums]
    return [
        builder.sub(total, builder.mul(splat(builder, x_sum), constant(INTS, offset)))
        for total, x_sum in zip(sums, x_sums, strict=True)
    ]


def multiply_add(builder: ir.IRBuilder, a: Value, b: Value, c: Value) -> Value:
    if ISA == "portable":  # without the instruction, a fused multiply-add is a slow library call
        return builder.fadd(builder.fmul(a, b), c)
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS = ir.VectorType(I16, LANES)


def _ints(value: int) -> Value:
    return constant(INTS, value)


def from_half(builder: ir.IRBuilder, halves: Value) -> Value:
    """float16 bits to float32. The portable form is integer arithmetic, as numba links no routine for it."""
    if ISA != "portable":
        return builder.fpext(builder.bitcast(halves, _HALVES), FLOATS)
    bits = builder.zext(halves, INTS)
    size = builder.shl(builder.and_(bits, _ints(0x7FFF)), _ints(13))
    finite = builder.fmul(builder.bitcast(size, FLOATS), constant(FLOATS, 2.0**112))  # exponent bias 15 -> 127
    special = builder.icmp_unsigned(">=", size, _ints(0x7C00 << 13))
    size = builder.select(special, builder.or_(size, _ints(0x7F800000)), builder.bitcast(finite, INTS))
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, _ints(0x8000)), _ints(16))), FLOATS)


def to_half(builder: ir.IRBuilder, floats: Value) -> Value:
    """float32 to float16 bits, rounding to nearest, ties to even."""
    if ISA != "portable":
        return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)
    bits = builder.bitcast(floats, INTS)
    size = builder.and_(bits, _ints(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, _ints(13)), _ints(1))
    half = builder.lshr(builder.add(builder.add(size, odd), _ints(0xFFF - (112 << 23))), _ints(13))
    # Below 2**-14 a half is a multiple of 2**-24, which is the last bit of 0.5: adding 0.5 rounds to it.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, FLOATS), constant(FLOATS, 0.5)), INTS)
    half = builder.select(builder.icmp_unsigned("<", size, _ints(113 << 23)), builder.and_(tiny, _ints(0x7FF)), half)
    half = builder.select(builder.icmp_unsigned(">=", size, _ints(143 << 23)), _ints(0x7C00), half)  # infinity
    half = builder.select(builder.icmp_unsigned(">", size, _ints(0x7F800000)), _ints(0x7E00), half)  # NaN
    return builder.trunc(builder.or_(half, builder.and_(builder.lshr(bits, _ints(16)), _ints(0x8000))), _SHORTS)
