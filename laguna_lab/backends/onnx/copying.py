"""Copies into tensors that exist already, from RAM or from their device, and back. It takes no device memory."""

import math
from collections.abc import Iterable

import numpy as np

from .device import Device, Tensor
from .stream import ON_DEVICE, TO_DEVICE, TO_HOST

Array = Tensor | np.ndarray  # on the device; or contiguous, in RAM


def zeros_for(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array in RAM for a tensor's bits. It holds integers, since a file takes no buffer of bfloat16."""
    return np.zeros(shape, f"u{dtype.itemsize}")


def copy_whole(device: Device, source: Array, target: Array) -> None:
    _copy(device, source, target, [(0, 0)], math.prod(target.shape) * target.dtype.itemsize)


def copy_rows(device: Device, source: Array, source_row: int, target: Array, target_row: int, count: int) -> None:
    """Copy `count` rows of each head, or as many as both have. Both are [1, heads, rows, d]."""
    _, heads, source_rows, d = source.shape
    target_rows, row_bytes = target.shape[2], d * target.dtype.itemsize
    firsts = ((head * source_rows + source_row, head * target_rows + target_row) for head in range(heads))
    if (count := min(count, source_rows - source_row, target_rows - target_row)) > 0:
        _copy(device, source, target, [(a * row_bytes, b * row_bytes) for a, b in firsts], count * row_bytes)


def _copy(device: Device, source: Array, target: Array, offsets: Iterable[tuple[int, int]], nbytes: int) -> None:
    """Copy `nbytes` for each pair of offsets: one into the source, and one into the target."""
    if not (stream := device.stream):  # onnxruntime copies only whole tensors, so these pass through RAM
        old, new = (device.download(each) if isinstance(each, Tensor) else each for each in (source, target))
        for read_at, write_at in offsets:
            _bytes(new)[write_at : write_at + nbytes] = _bytes(old)[read_at : read_at + nbytes]
        if isinstance(target, Tensor):
            device.overwrite(target, new.view(target.dtype))
        return
    direction = TO_HOST if isinstance(target, np.ndarray) else ON_DEVICE if isinstance(source, Tensor) else TO_DEVICE
    with device.errors("copying a tensor"):
        stream.select()
        try:
            for read_at, write_at in offsets:
                stream.copy(_address(target) + write_at, _address(source) + read_at, nbytes, direction)
        finally:
            stream.wait()  # after Ctrl-C too, or the device might still use an array that has been freed


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _address(array: Array) -> int:
    return array.address if isinstance(array, Tensor) else array.ctypes.data
