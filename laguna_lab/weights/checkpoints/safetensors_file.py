"""Reads the header of a safetensors file, and checks it against the file.

The library maps a whole file, whose pages then count as our memory, and does not tell where a tensor lies.
"""

import json
import math
import reprlib
from pathlib import Path
from typing import Any, BinaryIO

from laguna_lab.errors import LagunaError, reading
from laguna_lab.system.text_files import refuse_stand_in
from .tensors import TensorInfo, check_extents

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "U8": 1, "I8": 1, "I32": 4, "U32": 4, "I64": 8}


def read_header(path: Path) -> dict[str, TensorInfo]:
    with reading(path), path.open("rb") as file:
        return parse_header(file, path, path.stat().st_size)


def parse_header(file: BinaryIO, path: Path, file_bytes: int) -> dict[str, TensorInfo]:
    """`file` is open at its start, on the disk or on the hub."""
    length = int.from_bytes(start := file.read(8), "little")
    if length > min(MAX_HEADER_BYTES, file_bytes - 8):
        refuse_stand_in(path, start + file.read(56))
        raise LagunaError(f"{path} is truncated, or is not a safetensors file.")
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise LagunaError(f"{path} has a damaged safetensors header: {error}.") from error
    if not isinstance(header, dict):
        raise LagunaError(f"{path} has a damaged safetensors header: it is not a JSON object.")
    header.pop("__metadata__", None)
    tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    check_extents(tensors, file_bytes)
    return tensors


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= 8 and all(type(n) is int and 0 <= n < 1 << 62 for n in (*shape, begin, end)) and begin <= end
        ):
            if dtype not in ITEM_BYTES or end - begin == math.prod(shape) * ITEM_BYTES[dtype]:
                return TensorInfo(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise LagunaError(f"{path} has a damaged header: the entry of tensor {name} is {reprlib.repr(entry)}.")
