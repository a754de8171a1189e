"""Memory for the kernels to work in."""

import mmap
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


def keep_scratch_memory() -> None:
    """Stop glibc from returning each layer's activations to the system, and faulting them in again for the next.

    That costs a quarter of prefill's time. After one large block is freed, malloc keeps blocks up to its size, which
    may be at most 32 MiB: see M_MMAP_THRESHOLD in mallopt(3). Other allocators are not affected.
    """
    np.empty(31 << 20, np.uint8)
