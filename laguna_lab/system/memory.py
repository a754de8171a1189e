"""Allocating page-aligned memory, and releasing it to the operating system."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress

import numpy as np

from laguna_lab.errors import LagunaError

if sys.platform == "win32":
    from . import windows

MAP_FIXED = 0x10  # which Python's mmap lacks


def map_memory(nbytes: int) -> mmap.mmap:
    """Page-aligned zeros that take up RAM only once they are written, in huge pages where the system has them."""
    try:
        if not hasattr(mmap, "MAP_PRIVATE"):  # Windows
            return mmap.mmap(-1, nbytes)
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise LagunaError(f"Cannot reserve {nbytes:,} bytes of memory ({error.strerror}). Lower `ram`.") from error
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def mapped_zeros(shape: tuple[int, ...], dtype: str = "u1") -> np.ndarray:
    """A page-aligned array whose memory is released when it is dropped. malloc might keep it."""
    count = math.prod(shape)
    return np.frombuffer(map_memory(max(count, 1) * np.dtype(dtype).itemsize), dtype, count).reshape(shape)


def give_back(memory: mmap.mmap, start: int, nbytes: int) -> None:
    """Release the whole pages in this range. They stay writable, and their contents are undefined until written."""
    first, end = start + -start % mmap.PAGESIZE, (start + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first >= end:
        return
    if sys.platform == "win32":
        windows.discard_pages(np.frombuffer(memory, np.uint8)[first:end])
    elif sys.platform == "darwin":
        _map_anew(np.frombuffer(memory, np.uint8)[first:end])
    else:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_DONTNEED, first, end - first)
            memory.madvise(mmap.MADV_NOHUGEPAGE, first, end - first)  # or Linux would fill the hole again


def _map_anew(pages: np.ndarray) -> None:
    """Map fresh pages over these. After madvise, macOS would still count the old pages as resident."""
    address, size, offset = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes), ctypes.c_int64(0)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | MAP_FIXED
    ctypes.CDLL(None).mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, offset)


def keep_scratch_memory() -> None:
    """Stop glibc from returning each layer's activations to the system, and faulting them in again for the next.

    That would cost a quarter of prefill's time. After one large block is freed, malloc keeps blocks up to its size,
    at most 32 MiB: see M_MMAP_THRESHOLD in mallopt(3). Other allocators are not affected.
    """
    np.empty(31 << 20, np.uint8)


def return_scratch_memory() -> None:
    """Release the freed blocks that malloc has kept, such as the activations of a long prefill chunk."""
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this, or needs it
        ctypes.CDLL(None).malloc_trim(0)
