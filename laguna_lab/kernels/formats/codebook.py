"""LLVM IR that looks up 64 indices in a codebook: four neighbouring indices of each of sixteen rows.

An entry is a run of four or eight values, and there are few distinct values. So an entry packs into four nibbles:
nibble c names the value of column c, and in a run of eight, also that of column 4 + c. A lookup finds those nibbles,
one in each byte of the row's 32-bit lane, and a byte shuffle turns them into values.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import BYTES, I32, INTS, LANES, Value, ints

Vectors = Callable[[int], Value]  # writes the IR for the ith vector, when that is needed


def look_up(builder: ir.IRBuilder, codebook: np.ndarray, low: Value, high: Value) -> Vectors:
    """The four runs' columns 4i to 4i + 3, as bytes. `codebook` is uint8 [entries, run].

    `low` points to the indices' low bytes, [16 rows, 4]. The lowest bits of each byte of `high` are their other bits.
    """
    values = np.unique(codebook)
    per_nibble = codebook.shape[1] // 4  # how many columns one nibble names
    width = 4 // per_nibble  # the bits for each
    numbers = np.searchsorted(values, codebook).reshape(-1, per_nibble, 4)
    nibbles = (numbers << width * np.arange(per_nibble)[:, None]).sum(axis=1)  # [entries, 4]
    entries = functools.cache((_by_bytes if isa.PERMUTES_BYTES else _by_words)(builder, nibbles, low, high))

    def four_columns(i: int) -> Value:
        run, part = divmod(i, per_nibble)
        number_in = np.arange(16) >> width * part & (1 << width) - 1  # for each possible nibble
        return isa.shuffle(builder, values.take(number_in, mode="wrap").tolist(), entries(run))

    return four_columns


def _by_bytes(builder: ir.IRBuilder, nibbles: np.ndarray, low: Value, high: Value) -> Vectors:
    """One instruction looks up a byte for all 64 indices, among 128 entries. An entry has two bytes."""
    low, high, halves = builder.load(low, align=1), builder.bitcast(high, BYTES), []
    for table in (nibbles[:, ::2] | nibbles[:, 1::2] << 4).T:
        found = [isa.permute(builder, part.tolist(), low) for part in table.reshape(-1, 128)]
        found = [isa.select_by(builder, pair, low, 128) for pair in zip(found[::2], found[1::2], strict=True)]
        halves.append(isa.select_by(builder, found, high, 1))

    def entry(j: int) -> Value:
        first = j // 2 * 2  # entries j and its neighbour share this shuffle
        lanes = [4 * row + first + byte // 2 + byte % 2 * BYTES.count for row in range(LANES) for byte in range(4)]
        both = isa.pick(builder, halves[0], lanes, halves[1])
        spread = isa.bytes_at_bits(builder, both, [16 * (j % 2) + 4 * column for column in range(4)])
        return builder.and_(spread, isa.constant(BYTES, 15))

    return entry


def _by_words(builder: ir.IRBuilder, nibbles: np.ndarray, low: Value, high: Value) -> Vectors:
    """Only an index's low byte is looked up, since it can be loaded straight from the weights.

    That finds every entry with this low byte, two in each 32-bit word, and the high bits then choose among them.
    """
    candidates = nibbles.reshape(-1, 256, 4).astype(np.uint8)
    if isa.WIDE_REGISTERS and len(candidates) == 1:  # in registers, a table of half the length is twice as fast
        candidates = candidates.reshape(2, 128, 4)
        high = builder.lshr(builder.bitcast(builder.load(low, align=1), INTS), ints(7))
    pairs = candidates[::2] | candidates[1::2] << 4 if len(candidates) > 1 else candidates
    table = np.ascontiguousarray(pairs.view("<i4")[:, :, 0].T)  # [low bytes, words]

    def entry(j: int) -> Value:
        words = isa.gather(builder, table, builder.gep(builder.bitcast(low, isa.I8.as_pointer()), [I32(j)]))
        if len(candidates) == 1:
            return builder.bitcast(words[0], BYTES)
        word = isa.select_by(builder, words, high, 2 << 8 * j)
        down = builder.shl(builder.and_(builder.lshr(high, ints(8 * j)), ints(1)), ints(2))
        return builder.bitcast(builder.and_(builder.lshr(word, down), ints(0x0F0F0F0F)), BYTES)

    return entry
