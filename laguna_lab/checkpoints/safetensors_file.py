"""Reads the header of a safetensors file, and checks it against the file.

The library maps a whole file, whose pages then count as our memory, and does not tell where a tensor lies.
"""

import json
import math
import os
import reprlib
import threading
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LagunaError, reading

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int


def read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        with reading(path), path.open("rb") as file:
            file_bytes = path.stat().st_size
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise LagunaError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if length > min(MAX_HEADER_BYTES, file_bytes - 8):
                raise LagunaError(f"{path} is truncated, or is not a safetensors file.")
            header = json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise LagunaError(f"{path} has a damaged safetensors header: {error}.") from error
    if not isinstance(header, dict):
        raise LagunaError(f"{path} has a damaged safetensors header: it is not a JSON object.")
    header.pop("__metadata__", None)

    tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise LagunaError(f"{path} has a damaged header: tensor {name} overlaps another.")
        end = tensor.offset + tensor.nbytes
        if end > file_bytes:
            raise LagunaError(f"{path} is truncated: tensor {name} ends at byte {end} of {file_bytes}.")
    return tensors


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(shape) <= 8 and all(type(n) is int and 0 <= n < 1 << 62 for n in (*shape, begin, end)) and begin <= end
        ):
            if dtype not in ITEM_BYTES or end - begin == math.prod(shape) * ITEM_BYTES[dtype]:
                return TensorInfo(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise LagunaError(f"{path} has a damaged header: the entry of tensor {name} is {reprlib.repr(entry)}.")


def read_into(file: FileIO, offset: int, buffer: np.ndarray) -> None:
    """Fill a flat uint8 array from the file, or raise. Threads may share the file."""
    with reading(file.name):
        done = 0
        while done < len(buffer):
            count = _read_at(file, offset + done, buffer[done:].data)
            if not count:
                raise LagunaError(f"{file.name} is truncated: it ends before byte {offset + len(buffer)}.")
            done += count


_seek_lock = threading.Lock()


def _read_at(file: FileIO, offset: int, buffer: memoryview) -> int | None:
    if hasattr(os, "preadv"):
        return os.preadv(file.fileno(), [buffer[: 1 << 30]], offset)  # macOS refuses 2 GiB or more
    with _seek_lock:  # Windows
        file.seek(offset)
        return file.readinto(buffer)


def open_raw(path: Path) -> FileIO:
    with reading(path):
        return FileIO(str(path))
