"""LLVM IR that decodes one group of a block type: 32 columns of sixteen rows, as the vectors that isa.dot takes."""

import functools

import numpy as np
from llvmlite import ir

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import BYTES, FLOATS, INTS, Value, ints
from .block_types import WORD_BYTES, BlockType, Field
from .weight_format import GROUP

EACH_BYTE = 0x01010101


def _load(builder: ir.IRBuilder, place: Value, offset: int, kind: ir.Type) -> Value:
    return builder.load(builder.bitcast(builder.gep(place, [isa.I32(offset)]), kind.as_pointer()), align=1)


class PackedGroup:
    """A group within the tiles of a row block, as block_types.py lays them out."""

    def __init__(self, builder: ir.IRBuilder, kind: BlockType, row_block: Value, group: Value) -> None:
        groups = group.type(kind.columns // GROUP)
        self.builder, self.kind = builder, kind
        self.tile = builder.gep(row_block, [builder.mul(builder.udiv(group, groups), group.type(kind.tile_bytes))])
        self.group = builder.trunc(builder.urem(group, groups), isa.I32)  # within the tile
        self._magnitudes = functools.cache(self._look_up)

    def four_columns(self, i: int) -> Value:
        """Columns 4i to 4i + 3, in the form that isa.stored_as gives for the type's values."""
        builder, kind = self.builder, self.kind
        if not kind.grid:
            codes = self._four_codes(i)
        else:  # the index of a magnitude, with the sign as bit 3
            run, half = divmod(i, kind.run // 4)
            mask = ints((7 if kind.run == 4 else 3) * EACH_BYTE)
            magnitudes = builder.and_(builder.lshr(self._magnitudes(run), ints(4 * half)), mask)
            codes = builder.or_(magnitudes, self._four_codes(i, shift=3))
        codes = builder.bitcast(codes, BYTES)
        if not kind.grid and not kind.levels:
            return codes
        return isa.shuffle(builder, [value + isa.stored_as(kind.values).zero for value in kind.values], codes)

    def scale(self, sub_block: int) -> Value:
        builder, kind = self.builder, self.kind
        if not kind.scale_bits:
            return self._unit("units")
        stored = self._entry(kind.fields["scales"], sub_block)
        if kind.scale_form == "e4m3":
            exponent = builder.lshr(stored, ints(3))
            exponent = builder.sub(exponent, builder.zext(builder.icmp_signed(">", exponent, ints(0)), INTS))
            scale = builder.shl(builder.sub(stored, builder.shl(exponent, ints(3))), exponent)
        elif kind.scale_form == "odd":
            scale = builder.or_(builder.shl(stored, ints(1)), ints(1))
        else:
            scale = builder.sub(stored, ints(kind.scale_zero))
        unit = builder.fmul(self._unit("units"), isa.constant(FLOATS, kind.unit_factor))
        return builder.fmul(unit, builder.sitofp(scale, FLOATS))

    def minimum(self, sub_block: int) -> Value:
        stored = self._entry(self.kind.fields["minimums"], sub_block)
        return self.builder.fmul(self._unit("minimum_units"), self.builder.sitofp(stored, FLOATS))

    def _unit(self, name: str) -> Value:
        field = self.kind.fields[name]
        if field.bits == 32:
            return _load(self.builder, self.tile, field.start, FLOATS)
        return isa.from_half(self.builder, _load(self.builder, self.tile, field.start, isa.SHORTS))

    def _four_codes(self, i: int, shift: int = 0) -> Value:
        """The codes of columns 4i to 4i + 3, a byte each, shifted left by `shift`. All shifts are constants."""
        builder, codes = self.builder, ints(0)
        for start, width, lowest in self.kind.fields["codes"].planes():
            words = builder.gep(self.tile, [builder.mul(self.group, isa.I32(width * WORD_BYTES))])
            word, up = _load(builder, words, start + i * width // 8 * WORD_BYTES, INTS), lowest + shift - i * width % 8
            word = builder.shl(word, ints(up)) if up > 0 else builder.lshr(word, ints(-up))
            codes = builder.or_(codes, builder.and_(word, ints(((1 << width) - 1 << lowest + shift) * EACH_BYTE)))
        return codes

    def _entry(self, field: Field, number: int) -> Value:
        """One of this group's scales, minimums or indices, with each row's in its own 32-bit lane."""
        builder, entry, whole = self.builder, ints(0), isa.I32
        k = builder.add(builder.mul(self.group, whole(field.length * GROUP // self.kind.columns)), whole(number))
        for start, width, lowest in field.planes():
            bit = builder.mul(builder.lshr(k, whole(2)), whole(width))
            place = builder.gep(self.tile, [builder.mul(builder.lshr(bit, whole(3)), whole(WORD_BYTES))])
            down = builder.add(builder.shl(builder.and_(k, whole(3)), whole(3)), builder.and_(bit, whole(7)))
            part = builder.lshr(_load(builder, place, start, INTS), isa.splat(builder, down))
            entry = builder.or_(entry, builder.shl(builder.and_(part, ints((1 << width) - 1)), ints(lowest)))
        return entry

    def _look_up(self, run: int) -> Value:
        """Each row's codebook entry, as indices of magnitudes: four in the low nibbles, and any more in the high.

        The indices fill half of a word's bits. If a table of half the length is faster, because it fits the registers
        or a byte can index it, the codebook's second half is packed into the other bits.
        """
        builder, kind, index = self.builder, self.kind, self._entry(self.kind.fields["indices"], run)
        numbers = np.searchsorted(np.unique(kind.codebook), kind.codebook).astype(np.uint8)  # [entries, run]
        table = (numbers if kind.run == 4 else numbers[:, :4] | numbers[:, 4:] << 4).view("<i4").ravel()
        half, shift, field = len(table) // 2, 16 // kind.run, kind.fields["indices"]
        words = field.length * GROUP // kind.columns // 4  # of a group's low bytes
        low_bytes = builder.gep(self.tile, [builder.mul(self.group, isa.I32(words * WORD_BYTES))])
        low_bytes = builder.gep(low_bytes, [isa.I32(field.start + run // 4 * WORD_BYTES + run % 4)])
        if half > isa.REGISTER_TABLE and half != 256:
            return isa.look_up(builder, table, index, low_bytes)
        both = isa.look_up(builder, table[:half] | table[half:] << shift, index, low_bytes)
        return builder.select(isa.has_bit(builder, index, half), builder.lshr(both, ints(shift)), both)


class ExpandedGroup:
    """A group in scratch memory: its eight vectors of bytes, then each sub-block's scale and any minimum, as floats."""

    def __init__(self, builder: ir.IRBuilder, kind: BlockType, scratch: Value, group: Value) -> None:
        self.builder, self.kind = builder, kind
        self.place = builder.gep(scratch, [builder.mul(group, group.type(self.nbytes(kind)))])

    @staticmethod
    def nbytes(kind: BlockType) -> int:
        return WORD_BYTES * (8 + GROUP // kind.sub_block * (2 if kind.minimum_bits else 1))

    def four_columns(self, i: int) -> Value:
        return _load(self.builder, self.place, WORD_BYTES * i, BYTES)

    def scale(self, sub_block: int) -> Value:
        return _load(self.builder, self.place, WORD_BYTES * (8 + sub_block), FLOATS)

    def minimum(self, sub_block: int) -> Value:
        return self.scale(GROUP // self.kind.sub_block + sub_block)

    def fill(self, packed: PackedGroup) -> None:
        builder, sub_blocks = self.builder, range(GROUP // self.kind.sub_block)
        vectors = [*map(packed.four_columns, range(8)), *map(packed.scale, sub_blocks)]
        vectors += map(packed.minimum, sub_blocks) if self.kind.minimum_bits else ()
        for number, value in enumerate(vectors):
            place = builder.gep(self.place, [isa.I32(WORD_BYTES * number)])
            builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)
