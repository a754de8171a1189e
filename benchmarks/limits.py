"""The most that this CPU can multiply: its instructions on registers alone, with nothing to load or scale."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.spec import ModelSpec

CHAINS = 16 if isa.ISA == "vnni" else 6  # enough to hide an instruction's latency, and few enough for the registers
ROUNDS = 20_000_000


def _loop(integers: bool) -> Any:
    def step(builder: ir.IRBuilder, sums: isa.Value) -> isa.Value:  # it feeds on itself, so nothing can be hoisted
        if integers:
            operand = builder.bitcast(sums, isa.BYTES)
            return isa.STEPS[isa.ISA](builder, sums, operand, operand, False)
        return isa.multiply_add(builder, sums, sums, sums)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> isa.Value:
        kind = isa.FLOATS if not integers else ir.VectorType(isa.I16, 32) if isa.ISA == "avx2" else isa.INTS
        starts = [isa.splat(builder, builder.mul(args[1], isa.I32(n + 1))) for n in range(CHAINS)]
        chains = [cgutils.alloca_once_value(builder, builder.bitcast(start, kind)) for start in starts]
        with cgutils.for_range(builder, args[0]):
            for chain in chains:
                builder.store(step(builder, builder.load(chain)), chain)
        total = isa.constant(isa.INTS, 0)
        for chain in chains:
            total = builder.add(total, builder.bitcast(builder.load(chain), isa.INTS))
        return isa.call(builder, f"llvm.vector.reduce.add.v{isa.LANES}i32", isa.I32, total)

    loop = intrinsic(lambda _, rounds, zero: (types.int32(types.int64, types.int32), codegen))
    return numba.njit("i4(i8, i4)", nogil=True)(lambda rounds, zero: loop(rounds, zero))


def peak_speed(integers: bool, threads: int) -> float:
    """Multiply-adds per second, of bytes or of float32."""
    loop, seconds = _loop(integers), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(lambda _: loop(ROUNDS, 0), range(threads)))
            seconds.append(time.perf_counter() - began)
    return threads * ROUNDS * CHAINS * isa.LANES * (4 if integers else 1) / min(seconds)


def multiply_adds(spec: ModelSpec, depth: int, tokens: int) -> tuple[float, float]:
    """Of bytes and of float32, for one token of a prompt that starts at `depth`, on average."""
    spec = replace(spec, mtp=None)
    sizes = {name: shape[0] * shape[1] for name, shape in spec.dense_shapes() if "." in name and len(shape) == 2}
    floats: float = sum(size for name, size in sizes.items() if name.endswith("router"))
    integers = sum(sizes.values()) - floats
    for index, layer in enumerate(spec.layers):
        integers += sum(r * c for r, c in spec.expert_shapes(index).values()) * layer.moe.top_k if layer.moe else 0
        floats += layer.attention.multiply_adds(depth + tokens / 2)
    return integers, floats
