"""Taking memory from the system, and giving it back."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress

import numpy as np

from ..errors import LagunaError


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
    """An aligned array whose memory returns to the system when it is dropped. malloc would keep the hole."""
    count = math.prod(shape)
    return np.frombuffer(map_memory(max(count, 1) * np.dtype(dtype).itemsize), dtype, count).reshape(shape)


def give_back(memory: mmap.mmap, start: int, nbytes: int) -> None:
    """Let the system have these pages. Linux takes them at once; other systems when they need them."""
    first, end = start + -start % mmap.PAGESIZE, (start + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, first, end - first)
            memory.madvise(mmap.MADV_NOHUGEPAGE, first, end - first)  # or Linux would fill the hole again


def keep_scratch_memory() -> None:
    """Stop glibc from returning each layer's activations to the system, and faulting them in again for the next.

    That costs a quarter of prefill's time. After one large block is freed, malloc keeps blocks up to its size, which
    may be at most 32 MiB: see M_MMAP_THRESHOLD in mallopt(3). Other allocators are not affected.
    """
    np.empty(31 << 20, np.uint8)


def return_scratch_memory() -> None:
    """Give the system the freed blocks that malloc has kept, such as a long chunk's activations."""
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this, or needs it
        ctypes.CDLL(None).malloc_trim(0)
