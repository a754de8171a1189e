"""Quantize a weight matrix into the tiles of any format."""

import numpy as np

from .table import FORMATS
from .weight_format import Rounded

LARGEST_WEIGHT = 65504.0  # the largest float16. Weights up to this give scales that fit float16


def quantize(matrix: np.ndarray, precision: str) -> np.ndarray:
    """Finite float32 [rows, columns] -> uint8 tiles, in the layout that tiles.py describes."""
    return round_matrix(matrix, precision).tiles


def round_matrix(matrix: np.ndarray, precision: str) -> Rounded:
    """Like `quantize`, with the error. It runs on the calling thread, and several threads may call it at once."""
    pack = FORMATS[precision].pack
    if pack is None:
        raise ValueError(f"Nothing is rounded to {precision}: it only keeps a checkpoint's own codes.")
    return pack(matrix)
