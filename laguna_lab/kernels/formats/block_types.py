"""Block types: weights whose scales are themselves small integers, as in llama.cpp's K and IQ types and in NVFP4.

    weight = unit * scale * value - minimum_unit * minimum

A row has a float `unit` for each block, and an integer `scale` for each sub-block of 16 or 32 columns. Few types have
minimums. The `value` comes from a weight's code in one of three ways, each with its own decoding in the kernels:

    linear   code - zero
    shuffle  levels[code], from a table of sixteen
    grid     an index into a codebook gives four or eight values. The code is only a sign. IQ1 has no
             codes, and adds a delta of 1 or -1 to the values instead

A tile is one block of 16 rows: the units of those rows, and then each integer field as `to_planes` packs it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES
from .repack import Codes
from .weight_format import Rounded, pad_to

WORD_BYTES = 4 * LANES  # four bytes of each row: one vector


class Field(NamedTuple):
    """One kind of number in a tile."""

    start: int  # bytes from the start of the tile
    length: int  # entries in one row
    bits: int  # of an entry

    @property
    def stop(self) -> int:
        return self.start + LANES * self.length * self.bits // 8

    def planes(self) -> Iterator[tuple[int, int, int]]:
        """An entry is cut into parts of 8, 4, 2 and 1 bits, lowest first. Each plane's start, width and lowest bit."""
        start, lowest = self.start, 0
        for width in (8, 4, 2, 1):
            if self.bits & width:
                yield start, width, lowest
                start, lowest = start + LANES * self.length * width // 8, lowest + width


@dataclass(frozen=True)
class BlockType:
    """The numbers that make one block type differ from another."""

    code_bits: int
    sub_block: int  # columns that share a scale
    scale_bits: int  # of a scale, and of any minimum. 0 if there are only their units
    scale_zero: int = 0
    scale_form: Literal["whole", "odd", "e4m3", "e8m0"] = "whole"  # s - scale_zero; 2s + 1; two 8-bit floats
    unit_factor: float = 1.0  # a power of two
    unit_bits: int = 16
    has_minimums: bool = False
    columns: int = 256
    zero: int = 0  # linear
    levels: tuple[int, ...] = ()  # shuffle
    grid: str = ""  # grid: the codebook's name in GGUF
    grid_factor: float = 1.0  # grid: a power of two that makes GGUF's entries the smallest integers
    run: int = 0  # grid: how many weights one codebook entry covers
    index_bits: int = 0  # grid: the bits of an index into the codebook
    delta: Literal["", "index", "scale"] = ""  # grid: the number whose top bit is set for a delta of -1

    @cached_property
    def fields(self) -> dict[str, Field]:
        sub_blocks, fields, start = self.columns // self.sub_block, {}, 0
        for name, count, bits in (
            ("units", 1, self.unit_bits),
            ("minimum_units", 1, self.unit_bits * self.has_minimums),
            ("scales", sub_blocks, self.scale_bits),
            ("minimums", sub_blocks, self.scale_bits * self.has_minimums),
            ("indices", self.columns // max(self.run, 1), self.index_bits),
            ("codes", self.columns, self.code_bits),
        ):
            if bits:
                fields[name] = Field(start, count, bits)
                start = fields[name].stop
        return fields

    @property
    def tile_bytes(self) -> int:
        return max(field.stop for field in self.fields.values())

    @cached_property
    def values(self) -> tuple[int, ...]:
        """What each code stands for; or for a grid, all the values that there are."""
        if self.grid:
            others = self.codebook - 2 if self.delta else -self.codebook
            return tuple(np.union1d(self.codebook, others).tolist())
        return self.levels or tuple(range(-self.zero, (1 << self.code_bits) - self.zero))

    @cached_property
    def codebook(self) -> np.ndarray:
        """int8 [entries, run]: a grid's values with every sign positive, or with a delta of 1."""
        import gguf  # takes a tenth of a second, which only these types pay

        theirs = getattr(gguf.quants, self.grid)
        theirs.init_grid()
        return (theirs.grid.reshape(-1, self.run) * self.grid_factor + bool(self.delta)).astype(np.int8)


@dataclass(frozen=True)
class BlockCodes:
    """Rows of a matrix in a block type, unpacked: each of the type's fields as an array [rows, entries]."""

    type: BlockType
    columns: int  # the fields go on to the end of the last block
    fields: dict[str, np.ndarray]

    @classmethod
    def of(cls, kind: BlockType, columns: int, fields: dict[str, np.ndarray]) -> "BlockCodes":
        """Pad fields that end within a block to whole blocks."""
        widths = {name: -(-columns // kind.columns) * field.length for name, field in kind.fields.items()}
        return cls(
            kind, columns, {name: pad_to(fields[name], len(fields[name]), width) for name, width in widths.items()}
        )

    def values(self) -> np.ndarray:
        """int8 [rows, padded columns]."""
        kind = self.type
        if kind.grid:
            indices = self.fields["indices"]
            values = kind.codebook.take(indices, axis=0, mode="wrap").reshape(len(indices), -1)
            if not kind.delta:
                return values * (1 - 2 * self.fields["codes"].view(np.int8))
            minus = indices >> kind.index_bits - 1 if kind.delta == "index" else self.fields["scales"] >> 3
            return values - 2 * minus.astype(np.int8).repeat(values.shape[1] // minus.shape[1], axis=1)
        codes = self.fields["codes"]
        return np.array(kind.levels, np.int8).take(codes) if kind.levels else codes.view(np.int8) - np.int8(kind.zero)

    def scales(self) -> np.ndarray:
        """float32 [rows, sub-blocks]: unit * scale."""
        kind = self.type
        if not kind.scale_bits:
            return self._spread("units")
        stored = self.fields["scales"].astype(np.int32) & (7 if kind.delta else 255)  # bit 3 may be a delta's sign
        if kind.scale_form == "e8m0":  # a float32's exponent. So 0 means 0, and not 2 ** -127, a slow subnormal
            return self._spread("units") * np.float32(kind.unit_factor) * (stored << 23).view(np.float32)
        if kind.scale_form == "e4m3":  # as a multiple of the smallest subnormal
            exponent = np.maximum(stored >> 3, 1) - 1
            stored = (stored - 8 * exponent) << exponent
        scales = 2 * stored + 1 if kind.scale_form == "odd" else stored - kind.scale_zero
        return self._spread("units") * np.float32(kind.unit_factor) * scales.astype(np.float32)

    def minimums(self) -> np.ndarray | None:
        """float32 [rows, sub-blocks]: minimum_unit * minimum."""
        return self._spread("minimum_units") * self.fields.get("minimums", 1) if self.type.has_minimums else None

    def floats(self) -> np.ndarray:
        scales, minimums = self.scales(), self.minimums()
        weights = self.values().reshape(*scales.shape, -1) * scales[:, :, None]
        if minimums is not None:
            weights -= minimums[:, :, None]
        return weights.reshape(len(weights), -1)[:, : self.columns]

    def in_groups(self) -> Codes:
        """The same weights with a float scale and offset for each 32 columns, if that is the type's sub-block."""
        minimums = self.minimums()
        return Codes(self.values(), self.scales(), None if minimums is None else -minimums)

    def _spread(self, units: str) -> np.ndarray:
        return self.fields[units].astype(np.float32).repeat(self.type.columns // self.type.sub_block, axis=1)


def to_tiles(pieces: list[BlockCodes]) -> Rounded:
    """The pieces' rows, in order, as tiles. Only units may be rounded. The error is NaN if one is not finite."""
    kind, sections = pieces[0].type, []
    weights, error, size = np.sum([_rounding_of_units(piece) for piece in pieces], axis=0).tolist()
    for name, field in kind.fields.items():
        entries = np.concatenate([piece.fields[name] for piece in pieces])
        entries = pad_to(entries, len(entries) + -len(entries) % LANES, entries.shape[1])
        entries = entries.reshape(len(entries) // LANES, LANES, -1, field.length)  # [row blocks, 16, tiles, count]
        if name.endswith("units"):
            error += 0 if np.isfinite(entries).all() else np.nan
            units = entries[..., 0].transpose(0, 2, 1).astype(f"<f{field.bits // 8}", order="C")
            sections.append(units.view(np.uint8))
        else:
            sections += to_planes(entries, field)
    return Rounded(np.concatenate(sections, axis=2), weights, error, size)


def _rounding_of_units(piece: BlockCodes) -> tuple[int, float, float]:
    """The counts of a `Rounded`. They are 0 unless the source's units have more range or precision than the type's."""
    dtype = f"<f{piece.type.unit_bits // 8}"
    stored = {name: each.astype(dtype) for name, each in piece.fields.items() if name.endswith("units")}
    if all(np.array_equal(each, piece.fields[name]) for name, each in stored.items()):
        return 0, 0.0, 0.0
    exact = piece.floats()
    change = replace(piece, fields=piece.fields | stored).floats() - exact
    changed = exact[change != 0]
    return changed.size, float(np.square(change).sum()), float(np.square(changed).sum())


def from_tiles(kind: BlockType, tiles: np.ndarray, blocks: np.ndarray, lanes: np.ndarray) -> BlockCodes:
    """Unpack row lanes[i] of row block blocks[i], for each i."""
    fields = {}
    for name, field in kind.fields.items():
        if name.endswith("units"):
            fields[name] = tiles[:, :, field.start : field.stop].view(f"<f{field.bits // 8}")[blocks, :, lanes]
        else:
            fields[name] = from_planes(tiles, blocks, lanes, field)
    return BlockCodes(kind, tiles.shape[1] * kind.columns, fields)


def to_planes(entries: np.ndarray, field: Field) -> Iterator[np.ndarray]:
    """[row blocks, 16, tiles, count] -> each plane as uint8 [row blocks, tiles, its bytes].

    A plane is words [n, 16 rows] of four bytes. Entry 4i + j of a row lies in byte j of word i * width // 8, from bit
    i * width % 8. So one shift and one mask turn a word into four neighbouring entries of all sixteen rows.
    """
    for _, width, lowest in field.planes():
        fours = (entries >> lowest & (1 << width) - 1).astype(np.uint8, copy=False).view(np.uint32)
        words = np.bitwise_or.reduce([fours[..., i :: 8 // width] << i * width for i in range(8 // width)])
        words = np.ascontiguousarray(words.transpose(0, 2, 3, 1))  # [row blocks, tiles, n, 16]
        yield words.reshape(*words.shape[:2], -1).view(np.uint8)


def from_planes(tiles: np.ndarray, blocks: np.ndarray, lanes: np.ndarray, field: Field) -> np.ndarray:
    """The inverse of `to_planes`, for some rows: [rows, tiles * count]."""
    dtype = np.uint8 if field.bits <= 8 else np.uint16
    entries: np.ndarray = np.zeros((len(blocks), tiles.shape[1] * field.length), dtype)
    for start, width, lowest in field.planes():
        plane = tiles[:, :, start : start + LANES * field.length * width // 8].view(np.uint32)
        words = plane.reshape(*tiles.shape[:2], -1, LANES)[blocks, :, :, lanes]  # [rows, tiles, n]
        mask = np.uint32(((1 << width) - 1) * 0x01010101)
        fours = np.stack([words >> shift & mask for shift in range(0, 8, width)], axis=-1)
        entries |= fours.reshape(len(blocks), -1).view(np.uint8).astype(entries.dtype, copy=False) << lowest
    return entries
