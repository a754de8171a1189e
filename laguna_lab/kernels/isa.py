"""The choice of SIMD instructions: all that differs from one CPU to another is in this file.

These functions write LLVM IR. `dot` is the heart of the engine. Its weights are eight vectors of 64 bytes; each holds
four columns of sixteen rows. An instruction multiplies those by four activations and adds the products into the row's
own 32-bit lane, so nothing is ever summed across lanes. The sums are integers, and so the same in every form.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

LANES = 16
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
BYTES, INTS, FLOATS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
SHORTS = ir.VectorType(I16, LANES)

Value = Any  # an LLVM value


def choose(triple: str, cpu: str, features: str) -> str:
    """Name the best instruction set (ISA) for the machine that numba compiles for."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM may list no features on Apple silicon, all of which has sdot.
        if has >= {"dotprod", "i8mm"} and not cpu.startswith("apple"):
            return "i8mm"
        return "sdot" if "dotprod" in has or cpu.startswith("apple-m") else "portable"
    if not has >= {"avx2", "fma", "f16c"}:
        return "portable"
    if has >= {"avx512f", "avx512bw", "avx512vnni"}:
        return "vnni"
    return "avxvnni" if "avxvnni" in has else "avx2"


_TARGET = cpu_target.target_context.codegen().magic_tuple()
ISA = choose(*_TARGET)
BASE_ISA = {"avxvnni": "avx2", "i8mm": "sdot"}.get(ISA, ISA)  # the ISA that every function except `dot` uses
WIDE_REGISTERS = ISA == "vnni"  # 32 of 512 bits: room for the sums of two row blocks and four tokens
PERMUTES_BYTES = ISA == "vnni" and "+avx512vbmi" in _TARGET[2].split(",")  # all but Cascade Lake and Cooper Lake


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def constant(vector: ir.VectorType, value: float) -> Value:
    return ir.Constant(vector, [value] * vector.count)


def ints(value: int) -> Value:
    return constant(INTS, value)


def pick(builder: ir.IRBuilder, vector: Value, lanes: Iterable[int], more: Value = None) -> Value:
    """A shufflevector: the given lanes of `vector` followed by `more`."""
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
    return _join(builder, parts)


def _join(builder: ir.IRBuilder, parts: list) -> Value:
    """Vectors of one length, end to end."""
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [pick(builder, parts[i], both, parts[i + 1]) for i in range(0, len(parts), 2)]
    return parts[0]


class Stored(NamedTuple):
    """How weights are encoded in the bytes that `dot` takes."""

    zero: int  # byte = weight + zero
    top: int  # the largest byte, up to 127; or 0 if the bytes are signed


SIGNED = Stored(0, 0)


def stored_as(values: Sequence[int]) -> Stored:
    """The encoding for these weight values. x86 multiplies unsigned weights, so a narrow range is shifted to 0."""
    low, high = min(values), max(values)
    return Stored(-low, high - low) if high - low <= 127 else SIGNED


def _step_vnni(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, signed: bool) -> Value:
    if signed:  # the instruction wants unsigned weights, so add 128
        w = builder.xor(w, constant(BYTES, -128))
    w, x = builder.bitcast(w, INTS), builder.bitcast(x, INTS)
    register = INTS if ISA == "vnni" else ir.VectorType(I32, 8)  # LLVM gives AVX-VNNI's instruction the same name
    return _by_register(builder, f"llvm.x86.avx512.vpdpbusd.{32 * register.count}", register, sums, w, x)


def _step_avx2(builder: ir.IRBuilder, pairs: Value, w: Value, x: Value, signed: bool) -> Value:
    """AVX2 accumulates in int16, with two sums for each row."""
    if signed:  # unsigned weights again, but 2 x 255 x 127 would saturate int16: move w's sign over to x
        w, x = (_by_register(builder, "llvm.x86.avx2.psign.b", ir.VectorType(I8, 32), v, w) for v in (w, x))
    return builder.add(pairs, _by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, w, x))


def _step_sdot(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, signed: bool) -> Value:
    return _by_register(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(I32, 4), sums, w, x)


def _step_portable(builder: ir.IRBuilder, sums: Value, w: Value, x: Value, signed: bool) -> Value:
    shorts = ir.VectorType(I16, BYTES.count)
    products = builder.mul(builder.sext(w, shorts), builder.sext(x, shorts))
    for column in range(4):
        sums = builder.add(sums, builder.sext(pick(builder, products, range(column, BYTES.count, 4)), INTS))
    return sums


STEPS = {"vnni": _step_vnni, "avxvnni": _step_vnni, "avx2": _step_avx2}
STEPS |= {"sdot": _step_sdot, "i8mm": _step_sdot, "portable": _step_portable}


def _dot_i8mm(
    builder: ir.IRBuilder, totals: list, weights: Callable[[int], Value], x: Callable[[int, int], Value], steps: range
) -> list:
    """`dot` for pairs of tokens. An instruction multiplies eight columns of two rows by those of two tokens.

    So two vectors of weights are interleaved first, and the 2 x 2 sums are sorted by token at the end.
    """

    def lanes_of(a: Value, b: Value, lanes: tuple[int, ...]) -> Value:
        """In each register, these lanes of a's four and b's four."""
        return pick(builder, a, [r + lane % 4 + lane // 4 * LANES for r in range(0, LANES, 4) for lane in lanes], b)

    sums = [[ints(0), ints(0)] for _ in totals[::2]]  # for each pair: of a register's first two rows, and its last two
    for i in steps[::2]:
        a, b = (builder.bitcast(weights(each), INTS) for each in (i, i + 1))
        halves = [builder.bitcast(lanes_of(a, b, lanes), BYTES) for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))]
        for pair, both in enumerate(sums):
            codes = ir.Constant(ir.VectorType(I32, 4), None)
            for lane in range(4):
                codes = builder.insert_element(codes, x(2 * pair + lane // 2, i + lane % 2), I32(lane))
            codes = builder.bitcast(pick(builder, codes, [0, 1, 2, 3] * 4), BYTES)
            name, register = "llvm.aarch64.neon.smmla.v4i32.v16i8", ir.VectorType(I32, 4)
            both[:] = [_by_register(builder, name, register, s, codes, w) for s, w in zip(both, halves, strict=True)]
    by_token = [lanes_of(low, high, lanes) for low, high in sums for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return list(map(builder.add, totals, by_token))


def dot(
    builder: ir.IRBuilder,
    stored: Stored,
    blocks: Sequence[Callable[[int], Value]],
    x: Callable[[int, int], Value],
    x_sums: list,
    columns: range,
) -> list:
    """For each row block and each token, sixteen rows' exact sums over some of a group's 32 columns.

    `blocks[b](i)` loads columns 4i to 4i + 3, `x(token, i)` loads their activations as one int32, and `x_sums[token]`
    is the sum of the token's activations in `columns`. Weights that are stored or used with an offset need it:
    sum((w - offset) * x) = sum(w * x) - offset * sum(x).
    """
    signed, steps = stored == SIGNED, range(columns.start // 4, columns.stop // 4)
    offset = 128 if signed and ISA.endswith("vnni") else stored.zero
    totals = [splat(builder, builder.mul(x_sum, I32(-offset))) for x_sum in x_sums] * len(blocks)

    def add(sums: list, some_steps: range) -> list:
        for i in some_steps:
            spread = [builder.bitcast(splat(builder, x(t, i)), BYTES) for t in range(len(x_sums))]
            pairs = itertools.product([weights(i) for weights in blocks], spread)
            sums = [STEPS[ISA](builder, each, w, four, signed) for each, (w, four) in zip(sums, pairs, strict=True)]
        return sums

    if ISA == "i8mm" and len(totals) == len(x_sums) == 4:  # fewer tokens would not repay the interleaving
        return _dot_i8mm(builder, totals, blocks[0], x, steps)
    if ISA != "avx2":
        return add(totals, steps)
    pairs, fit = ir.VectorType(I16, 2 * LANES), 32767 // (2 * (stored.top or 128) * 127)  # steps before int16 is full
    for first in range(0, len(steps), fit):
        for token, sums in enumerate(add([constant(pairs, 0)] * len(totals), steps[first : first + fit])):
            wide = _by_register(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), sums, constant(pairs, 1))
            totals[token] = builder.add(totals[token], wide)
    return totals


def one_row_of(builder: ir.IRBuilder, weights: Callable[[int], Value], zero: int, lane: Value) -> list[Value]:
    """One row's 32 weights, out of the vectors that `dot` takes, as two vectors of floats."""
    halves = []
    for first in (0, 4):
        words = ir.Constant(ir.VectorType(I32, 4), None)
        for i in range(4):
            word = builder.extract_element(builder.bitcast(weights(first + i), INTS), lane)
            words = builder.insert_element(words, word, I32(i))
        values = builder.sext(builder.bitcast(words, ir.VectorType(I8, LANES)), INTS)
        halves.append(builder.sitofp(builder.sub(values, ints(zero)), FLOATS))
    return halves


def has_bit(builder: ir.IRBuilder, vector: Value, bit: int) -> Value:
    return builder.icmp_unsigned("!=", builder.and_(vector, constant(vector.type, bit)), constant(vector.type, 0))


def select_by(builder: ir.IRBuilder, choices: Sequence[Value], numbers: Value, bit: int) -> Value:
    """In each lane, choices[number // bit % len(choices)]: a tree that halves them, one bit at a time."""
    while len(choices) > 1:
        is_set, bit = has_bit(builder, numbers, bit), 2 * bit
        choices = [builder.select(is_set, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def shuffle(builder: ir.IRBuilder, table: Sequence[int], codes: Value) -> Value:
    """table[code] for 64 bytes, from a table of sixteen bytes."""
    if ISA == "portable":
        return select_by(builder, [constant(BYTES, value) for value in table], codes, 1)
    name, width = {
        "vnni": ("llvm.x86.avx512.pshuf.b.512", 64),
        "avx2": ("llvm.x86.avx2.pshuf.b", 32),
        "sdot": ("llvm.aarch64.neon.tbl1.v16i8", 16),
    }[BASE_ISA]
    return _by_register(builder, name, ir.VectorType(I8, width), ir.Constant(BYTES, [*table] * 4), codes)


def permute(builder: ir.IRBuilder, table: list[int], indices: Value) -> Value:
    """table[index % len(table)], from a table that fills two registers of AVX-512. For bytes, needs PERMUTES_BYTES."""
    kind, name = indices.type, "qi" if indices.type == BYTES else "d"
    first, second = ir.Constant(kind, table[: kind.count]), ir.Constant(kind, table[kind.count :])
    return call(builder, f"llvm.x86.avx512.vpermi2var.{name}.512", kind, first, indices, second)


def gather(builder: ir.IRBuilder, table: np.ndarray, indices: Value) -> list[Value]:
    """Sixteen entries of an int32 table [entries, words], as a vector for each of its 1, 2 or 4 words.

    The indices are bytes in memory, four apart. There are 256 entries, or with WIDE_REGISTERS perhaps 128, which
    ignore an index's top bit. Where we could measure a gather instruction, separate loads were as fast or faster.
    """
    words = table.shape[1]
    if WIDE_REGISTERS and words == 1:
        lanes = builder.load(builder.bitcast(indices, INTS.as_pointer()), align=1)
        found = [permute(builder, part, lanes) for part in table.reshape(-1, 2 * LANES).tolist()]
        return [select_by(builder, found, lanes, 2 * LANES)]
    name, entry = f"table_{zlib.crc32(table.tobytes())}", ir.VectorType(I32, words)
    contents = ir.Constant(ir.ArrayType(entry, len(table)), table.tolist())
    in_memory = builder.module.globals.get(name) or cgutils.global_constant(builder.module, name, contents)

    def load(row: int) -> Value:
        index = builder.zext(builder.load(builder.gep(indices, [I32(4 * row)])), I32)
        return builder.load(builder.gep(in_memory, [I32(0), index]))

    # Rows 4n to 4n + 3 go to the nth 128-bit lane of each vector, because shuffles within those lanes are cheap.
    vectors = [_join(builder, [load(row) for row in range(LANES) if row % 4 * words // 4 == v]) for v in range(words)]
    for _ in range(words // 2):  # a transposition: each pass takes the even and the odd words of two vectors
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        even = [row // 4 * 4 + row % 2 * 2 + row % 4 // 2 * LANES for row in range(LANES)]
        vectors = [pick(builder, a, [lane + odd for lane in even], b) for odd in (0, 1) for a, b in pairs]
    return vectors


def bytes_at_bits(builder: ir.IRBuilder, vector: Value, starts: Sequence[int]) -> Value:
    """From each 32-bit lane, the four bytes that begin at those bits. Needs PERMUTES_BYTES."""
    control = ir.Constant(BYTES, [32 * (lane % 2) + start for lane in range(LANES) for start in starts])
    return call(builder, "llvm.x86.avx512.pmultishift.qb.512", BYTES, control, vector)


def byte_has_bit(builder: ir.IRBuilder, words: Value, bit: int) -> Value:
    """A mask of the 64 bytes in which bit number `bit` is set."""
    if BASE_ISA == "avx2":  # its blend reads each byte's top bit
        return builder.icmp_signed("<", builder.bitcast(builder.shl(words, ints(7 - bit)), BYTES), constant(BYTES, 0))
    return has_bit(builder, builder.bitcast(words, BYTES), 1 << bit)


def relax(builder: ir.IRBuilder) -> None:
    """The spin-wait hint: PAUSE on x86."""
    if _TARGET[0].startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def multiply_add(builder: ir.IRBuilder, a: Value, b: Value, c: Value) -> Value:
    if ISA == "portable":  # without the instruction, a fused multiply-add is a slow library call
        return builder.fadd(builder.fmul(a, b), c)
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


_HALVES = ir.VectorType(ir.HalfType(), LANES)


def from_half(builder: ir.IRBuilder, halves: Value) -> Value:
    """float16 bits to float32. The portable version is integer arithmetic, as numba links no routine for it."""
    if ISA != "portable":
        return builder.fpext(builder.bitcast(halves, _HALVES), FLOATS)
    bits = builder.zext(halves, INTS)
    size = builder.shl(builder.and_(bits, ints(0x7FFF)), ints(13))
    finite = builder.fmul(builder.bitcast(size, FLOATS), constant(FLOATS, 2.0**112))  # exponent bias 15 -> 127
    special = builder.icmp_unsigned(">=", size, ints(0x7C00 << 13))
    size = builder.select(special, builder.or_(size, ints(0x7F800000)), builder.bitcast(finite, INTS))
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, ints(0x8000)), ints(16))), FLOATS)


def to_half(builder: ir.IRBuilder, floats: Value) -> Value:
    """float32 to float16 bits, rounding to nearest, ties to even."""
    if ISA != "portable":
        return builder.bitcast(builder.fptrunc(floats, _HALVES), SHORTS)
    bits = builder.bitcast(floats, INTS)
    size = builder.and_(bits, ints(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, ints(13)), ints(1))
    half = builder.lshr(builder.add(builder.add(size, odd), ints(0xFFF - (112 << 23))), ints(13))
    # Below 2**-14 a half is a multiple of 2**-24, which is the last bit of 0.5: adding 0.5 rounds to it.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, FLOATS), constant(FLOATS, 0.5)), INTS)
    half = builder.select(builder.icmp_unsigned("<", size, ints(113 << 23)), builder.and_(tiny, ints(0x7FF)), half)
    half = builder.select(builder.icmp_unsigned(">=", size, ints(143 << 23)), ints(0x7C00), half)  # infinity
    half = builder.select(builder.icmp_unsigned(">", size, ints(0x7F800000)), ints(0x7E00), half)  # NaN
    return builder.trunc(builder.or_(half, builder.and_(builder.lshr(bits, ints(16)), ints(0x8000))), SHORTS)
