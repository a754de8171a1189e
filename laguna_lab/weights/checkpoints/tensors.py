"""Where a tensor lies in a file of any format, and reading its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from laguna_lab.errors import LagunaError, reading


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's type and shape, and where in which file its bytes lie."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int

    def item(self, index: int | None) -> "TensorInfo":
        """tensor[index], such as one expert of a stack. None is the whole."""
        if index is None:
            return self
        nbytes = self.nbytes // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * nbytes, nbytes=nbytes)


def read_rows(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
    """uint8 [stop - start, bytes of a row]. Only those bytes are read."""
    row_bytes, stop = tensor.nbytes // tensor.shape[0], tensor.shape[0] if stop is None else stop
    rows = np.empty((stop - start, row_bytes), np.uint8)
    with reading(tensor.path), tensor.path.open("rb") as file:
        file.seek(tensor.offset + start * row_bytes)
        if file.readinto(rows.data) < rows.nbytes:
            raise LagunaError(f"{tensor.path} is truncated: it ends before byte {tensor.offset + stop * row_bytes}.")
    return rows


def as_array(tensor: TensorInfo, data: np.ndarray) -> np.ndarray:
    """View the bytes of an F32 or U8 tensor, the two types that we store, in its type and shape."""
    return data.view(np.float32 if tensor.dtype == "F32" else np.uint8).reshape(tensor.shape)


def unpack_bits(data: np.ndarray, width: int, run: int = 1) -> np.ndarray:
    """uint8 [rows, n] -> uint8 [rows, 8n / width], a byte for each entry of `width` bits.

    Each `run` bytes hold `run` entries in their lowest bits, the next `run` entries above those, and so on.
    """
    if (width, run) == (1, 1):
        return np.unpackbits(data, axis=1, bitorder="little")
    if (width, run) == (4, 1):  # faster than interleaving single bytes
        pairs = data.astype(np.uint16, order="C")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    data, mask = np.ascontiguousarray(data), (1 << width) - 1
    runs = [(data >> shift & mask).view(f"V{run}") for shift in range(0, 8, width)]  # a run is copied as one item
    return np.stack(runs, axis=2).reshape(len(data), -1).view(np.uint8)


def check_extents(tensors: Mapping[str, TensorInfo], file_bytes: int) -> None:
    """Raise if a file's tensors overlap, or reach past its end."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise LagunaError(f"{tensor.path} has a damaged header: tensor {name} overlaps another.")
        end = tensor.offset + tensor.nbytes
        if end > file_bytes:
            raise LagunaError(f"{tensor.path} is truncated: tensor {name} ends at byte {end} of {file_bytes}.")


def merged(headers: list[dict[str, TensorInfo]]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for name, tensor in (item for header in headers for item in header.items()):
        if name in tensors:
            raise LagunaError(f"Tensor {name} is in both {tensors[name].path} and {tensor.path}.")
        tensors[name] = tensor
    return tensors
