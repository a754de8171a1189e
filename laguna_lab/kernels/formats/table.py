"""The table of weight formats. A new format is a file that makes a `Format`, and an entry here."""

from .block import BLOCK_FORMATS
from .f32 import F32
from .integer import INT4, INT4_OFFSET, INT8

PLAIN_FORMATS = INT4, INT4_OFFSET, INT8, F32  # the formats that are not block types, narrowest first
FORMATS = {each.name: each for each in (*BLOCK_FORMATS, *PLAIN_FORMATS)}
