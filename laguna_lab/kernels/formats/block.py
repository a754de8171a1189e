"""The block formats: one row for each type. block_types.py says what the numbers mean.

Each stores a GGUF type without loss. int3 and int6 are Q3_K and Q6_K, the two that we can also quantize to.
"""

from functools import partial

import numpy as np

from .block_product import block_product
from .block_types import BlockType, from_tiles, to_tiles
from .scale_search import round_to_blocks
from .weight_format import Format

_UNEVEN = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # doubled
_grid = partial(BlockType, code_bits=1, scale_bits=4, scale_form="odd")
_iq1 = partial(_grid, code_bits=0, unit_factor=1 / 8, grid="IQ1_S", grid_factor=8, run=8)

# The arguments without names are the bits of a code, the columns of a sub-block, and the bits of a scale.
BLOCK_TYPES = {
    "iq1_s": _iq1(sub_block=32, index_bits=11, delta="scale"),
    "iq1_m": _iq1(sub_block=16, index_bits=12, delta="index"),
    "iq2_xxs": _grid(sub_block=32, unit_factor=1 / 8, grid="IQ2_XXS", run=8, index_bits=8),
    "iq2_xs": _grid(sub_block=16, unit_factor=1 / 8, grid="IQ2_XS", run=8, index_bits=9),
    "iq2_s": _grid(sub_block=16, unit_factor=1 / 8, grid="IQ2_S", run=8, index_bits=10),
    "iq3_xxs": _grid(sub_block=32, unit_factor=1 / 2, grid="IQ3_XXS", grid_factor=1 / 2, run=4, index_bits=8),
    "iq3_s": _grid(sub_block=32, grid="IQ3_S", run=4, index_bits=9),
    "iq4_xs": BlockType(4, 32, 8, scale_zero=32, levels=_UNEVEN),
    "iq4_nl": BlockType(4, 32, 0, columns=32, levels=_UNEVEN),
    "nvfp4": BlockType(4, 16, 8, scale_form="e4m3", unit_factor=2**-10, unit_bits=32, levels=_E2M1),
    "mxfp4": BlockType(4, 32, 8, scale_form="e8m0", unit_factor=1 / 2, columns=128, levels=_E2M1),
    "q2_k": BlockType(2, 16, 4, has_minimums=True),
    "int3": BlockType(3, 16, 6, scale_zero=32, zero=4),
    "q4_k": BlockType(4, 32, 8, has_minimums=True),
    "q5_0": BlockType(5, 32, 0, columns=32, zero=16),
    "q5_1": BlockType(5, 32, 0, columns=32, has_minimums=True),
    "q5_k": BlockType(5, 32, 8, has_minimums=True),
    "int6": BlockType(6, 16, 8, scale_zero=128, zero=32),
}


def _unpack(kind: BlockType, tiles: np.ndarray, blocks: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return from_tiles(kind, tiles, blocks, lanes).floats().reshape(len(blocks), -1, kind.columns)


BLOCK_FORMATS = [
    Format(
        name=name,
        bits=kind.code_bits + kind.index_bits // max(kind.run, 1),
        tile_columns=kind.columns,
        tile_bytes=kind.tile_bytes,
        product=block_product(kind),
        unpack=partial(_unpack, kind),
        pack=partial(round_to_blocks, kind) if name in ("int3", "int6") else None,
        repack=to_tiles,
        holds=(name,),
    )
    for name, kind in BLOCK_TYPES.items()
]
