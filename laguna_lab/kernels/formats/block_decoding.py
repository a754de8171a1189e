"""LLVM IR that decodes one group of a block type: 32 columns of sixteen rows, as the vectors that isa.dot takes."""

import functools

import numpy as np
from llvmlite import ir

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import BYTES, FLOATS, INTS, Value, ints
from .block_types import WORD_BYTES, BlockType, Field
from .codebook import Vectors, look_up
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
        self._runs = functools.cache(self._four_runs)

    def four_columns(self, i: int) -> Value:
        """Columns 4i to 4i + 3, in the form that isa.stored_as gives for the type's values."""
        builder, kind, zero = self.builder, self.kind, isa.stored_as(self.kind.values).zero
        if not kind.grid:
            codes = builder.bitcast(self._four_codes(i), BYTES)
            return isa.shuffle(builder, [level + zero for level in kind.levels], codes) if kind.levels else codes
        values = self._runs(i // kind.run)(i % kind.run)
        if kind.delta:
            return values
        signs = self._word(kind.fields["codes"].start, self.group)
        negatives = builder.sub(isa.constant(BYTES, 2 * zero), values)
        return builder.select(isa.byte_has_bit(builder, signs, i), negatives, values)

    def scale(self, sub_block: int) -> Value:
        builder, kind = self.builder, self.kind
        if not kind.scale_bits:
            return self._unit("units")
        stored = builder.and_(self._entry(kind.fields["scales"], sub_block), ints(7 if kind.delta else 255))
        unit = builder.fmul(self._unit("units"), isa.constant(FLOATS, kind.unit_factor))
        if kind.scale_form == "e8m0":
            return builder.fmul(unit, builder.bitcast(builder.shl(stored, ints(23)), FLOATS))
        if kind.scale_form == "e4m3":
            exponent = builder.lshr(stored, ints(3))
            exponent = builder.sub(exponent, builder.zext(builder.icmp_signed(">", exponent, ints(0)), INTS))
            scale = builder.shl(builder.sub(stored, builder.shl(exponent, ints(3))), exponent)
        elif kind.scale_form == "odd":
            scale = builder.or_(builder.shl(stored, ints(1)), ints(1))
        else:
            scale = builder.sub(stored, ints(kind.scale_zero))
        return builder.fmul(unit, builder.sitofp(scale, FLOATS))

    def minimum(self, sub_block: int) -> Value:
        if not self.kind.scale_bits:
            return self._unit("minimum_units")
        stored = self._entry(self.kind.fields["minimums"], sub_block)
        return self.builder.fmul(self._unit("minimum_units"), self.builder.sitofp(stored, FLOATS))

    def _unit(self, name: str) -> Value:
        field = self.kind.fields[name]
        if field.bits == 32:
            return _load(self.builder, self.tile, field.start, FLOATS)
        return isa.from_half(self.builder, _load(self.builder, self.tile, field.start, isa.SHORTS))

    def _place(self, start: int, number: Value) -> Value:
        """The address of a plane's word: four bytes of each row."""
        offset = self.builder.add(self.builder.mul(number, isa.I32(WORD_BYTES)), isa.I32(start))
        return self.builder.gep(self.tile, [offset])

    def _word(self, start: int, number: Value) -> Value:
        return _load(self.builder, self._place(start, number), 0, INTS)

    def _number(self, field: Field, within_group: int, together: int = 1) -> Value:
        """From the number of an entry within this group, that within the tile. Both count `together` entries as one."""
        in_group = isa.I32(field.length * GROUP // self.kind.columns // together)
        return self.builder.add(self.builder.mul(self.group, in_group), isa.I32(within_group))

    def _four_codes(self, i: int) -> Value:
        """The codes of columns 4i to 4i + 3, a byte each. A group has whole words of them, so shifts are constants."""
        builder, codes = self.builder, ints(0)
        for start, width, lowest in self.kind.fields["codes"].planes():
            word = self._word(start + i * width // 8 * WORD_BYTES, builder.mul(self.group, isa.I32(width)))
            up = lowest - i * width % 8
            word = builder.shl(word, ints(up)) if up > 0 else builder.lshr(word, ints(-up))
            codes = builder.or_(codes, builder.and_(word, ints(((1 << width) - 1 << lowest) * EACH_BYTE)))
        return codes

    def _shifted(self, start: int, width: int, four: Value, byte: Value) -> Value:
        """A plane's word, shifted so that entry 4 * four + byte of each row lies in the lowest bits of its lane."""
        builder, bit = self.builder, self.builder.mul(four, isa.I32(width))
        down = builder.add(builder.shl(byte, isa.I32(3)), builder.and_(bit, isa.I32(7)))
        return builder.lshr(self._word(start, builder.lshr(bit, isa.I32(3))), isa.splat(builder, down))

    def _entry(self, field: Field, sub_block: int) -> Value:
        """One of this group's scales or minimums, with each row's in its own 32-bit lane."""
        builder, entry, number = self.builder, ints(0), self._number(field, sub_block)
        for start, width, lowest in field.planes():
            part = self._shifted(start, width, builder.lshr(number, isa.I32(2)), builder.and_(number, isa.I32(3)))
            entry = builder.or_(entry, builder.shl(builder.and_(part, ints((1 << width) - 1)), ints(lowest)))
        return entry

    def _four_runs(self, number: int) -> Vectors:
        """Look up this group's indices 4 * number to 4 * number + 3."""
        builder, kind, field = self.builder, self.kind, self.kind.fields["indices"]
        four, high = self._number(field, number, together=4), ints(0)
        low = builder.bitcast(self._place(field.start, four), BYTES.as_pointer())
        for start, width, lowest in list(field.planes())[1:]:
            part = builder.and_(self._shifted(start, width, four, isa.I32(0)), ints(((1 << width) - 1) * EACH_BYTE))
            high = builder.or_(high, builder.shl(part, ints(lowest - 8)))
        found = look_up(builder, (kind.codebook + isa.stored_as(kind.values).zero).astype(np.uint8), low, high)
        if not kind.delta:
            return found
        # The codebook includes a delta of 1. Where bit 3 is set, in `high` or in the scale, 2 is taken off.
        minus = high if kind.delta == "index" else self._entry(kind.fields["scales"], 0)
        twos = builder.bitcast(builder.and_(builder.lshr(minus, ints(2)), ints(2 * EACH_BYTE)), BYTES)

        def four_columns(i: int) -> Value:
            own = i // 2 if kind.delta == "index" else 0  # the byte of each row's lane
            return builder.sub(found(i), isa.pick(builder, twos, [byte // 4 * 4 + own for byte in range(BYTES.count)]))

        return four_columns


class ExpandedGroup:
    """A group in scratch memory: its eight vectors of bytes, then each sub-block's scale and any minimum, as floats."""

    def __init__(self, builder: ir.IRBuilder, kind: BlockType, scratch: Value, group: Value) -> None:
        self.builder, self.kind = builder, kind
        self.place = builder.gep(scratch, [builder.mul(group, group.type(self.nbytes(kind)))])

    @staticmethod
    def nbytes(kind: BlockType) -> int:
        return WORD_BYTES * (8 + GROUP // kind.sub_block * (2 if kind.has_minimums else 1))

    def four_columns(self, i: int) -> Value:
        return _load(self.builder, self.place, WORD_BYTES * i, BYTES)

    def scale(self, sub_block: int) -> Value:
        return _load(self.builder, self.place, WORD_BYTES * (8 + sub_block), FLOATS)

    def minimum(self, sub_block: int) -> Value:
        return self.scale(GROUP // self.kind.sub_block + sub_block)

    def fill(self, packed: PackedGroup) -> None:
        builder, sub_blocks = self.builder, range(GROUP // self.kind.sub_block)
        vectors = [*map(packed.four_columns, range(8)), *map(packed.scale, sub_blocks)]
        vectors += map(packed.minimum, sub_blocks) if self.kind.has_minimums else ()
        for number, value in enumerate(vectors):
            place = builder.gep(self.place, [isa.I32(WORD_BYTES * number)])
            builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)
