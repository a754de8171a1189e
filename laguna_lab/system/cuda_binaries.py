"""Which GPUs a library of CUDA kernels was compiled for. onnxruntime's wheels differ in that, and do not say."""

import functools
import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# A library embeds a "fat binary" for each source file: a header, then that file's code for each architecture.
_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # with the version and the header's size; the contents' size follows
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, the header's size, the code's size, architecture, flags
_PTX, _EXACT = 1, 1 << 20  # a kind; and the flag of code such as sm_90a


class Code(NamedTuple):
    """Kernels for one architecture."""

    capability: tuple[int, int]
    ptx: bool  # the driver compiles it for any later GPU
    exact: bool  # it uses features of this architecture alone

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code also runs on the later minor versions of its major version."""
        if self.exact:
            return capability == self.capability
        return capability >= self.capability and (self.ptx or capability[0] == self.capability[0])


@functools.cache
def compiled_only_for(library: Path, capability: tuple[int, int]) -> list[tuple[int, int]]:
    """The library's compute capabilities, if none of its code runs on this one. Empty if some does, or may."""
    others = set()
    for code in _codes(library):
        if code.runs_on(capability):
            return []
        others.add(code.capability)
    return sorted(others)


def _codes(library: Path) -> Iterator[Code]:
    unreadable = suppress(OSError, ValueError, OverflowError, struct.error)
    with unreadable, library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = 0
        while (at := data.find(_MAGIC, at)) >= 0:
            at += 16
            end = at + int.from_bytes(data[at - 8 : at], "little")
            while at < end <= len(data):
                kind, header_bytes, code_bytes, architecture, flags = _ENTRY.unpack_from(data, at)
                yield Code(divmod(architecture, 10), kind == _PTX, bool(flags & _EXACT))
                at += max(header_bytes, _ENTRY.size) + code_bytes
