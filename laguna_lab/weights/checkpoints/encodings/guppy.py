"""The guppy engine's container, which declares nothing in its config.

NAME     Flat bytes. Codes of 2 or 4 bits are stored +2 or +8, lowest first; those of 8 bits are signed
NAME.qs  float32: a scale for each row, or for each group
"""

import math
from dataclasses import replace

from ..checkpoint import SourceWeight
from .integers import Integers, integer_weight, packed_rows, signed_bytes
from .stored import Scales, StoredMatrix


def find(matrix: StoredMatrix) -> SourceWeight | None:
    if not matrix.dtype(qs := f"{matrix.name}.qs"):
        return None
    rows, columns = matrix.rows, matrix.columns
    sizes: dict[tuple[int, ...], int] = {(rows * -(-columns * bits // 8),): bits for bits in (2, 4, 8)}
    flat = matrix.take(matrix.name, ("U8", "I8"), *sizes)
    bits, weights = sizes[flat.shape], replace(flat, shape=(rows, flat.nbytes // rows))

    # Only the number of scales is stored. Groups are a power of two wide, or else divide the row evenly.
    groups = max(math.prod(matrix.shape_of(qs)) // rows, 1)
    tensor = replace(matrix.take(qs, ("F32",), (rows * groups,), (rows, groups)), shape=(rows, groups))
    narrowest = -(-columns // groups)
    fitting = [size for size in (1 << (narrowest - 1).bit_length(), narrowest) if -(-columns // size) == groups]
    if not fitting:
        raise matrix.inventory.misfit(qs, f"has {groups} scales a row, which do not fit {columns} columns")
    codes = signed_bytes(weights) if bits == 8 else packed_rows(weights, bits)
    return integer_weight(
        matrix, Integers(bits, fitting[0], codes, Scales(tensor, 1, fitting[0]).read), weights, tensor
    )
