"""The table of weight formats. A new format is a file `format_*.py` that makes a `Format`, and a line here."""

from .block import BLOCK_FORMATS
from .f32 import F32
from .integer import INT4, INT4_OFFSET, INT8

PLAIN_FORMATS = INT4, INT4_OFFSET, INT8, F32  # those of a version 1 container, narrowest first
TABLE = (
    *BLOCK_FORMATS,
    *PLAIN_FORMATS,
)
FORMATS = {each.name: each for each in TABLE}
