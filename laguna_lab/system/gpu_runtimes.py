"""Calls into the runtime libraries of CUDA and HIP, which have the same functions under their own prefixes."""

import ctypes
import functools
import sys
from contextlib import suppress
from typing import Any

GPU_RUNTIMES = {  # a platform's prefix, and the libraries to try
    "cuda": ("cuda", "cudart64_13.dll" if sys.platform == "win32" else "libcudart.so.13"),
    "rocm": ("hip", "libamdhip64.so.7", "libamdhip64.so"),
}


@functools.cache
def gpu_library(platform: str) -> ctypes.CDLL:
    """An OSError says that no library can be loaded."""
    _, *libraries = GPU_RUNTIMES[platform]
    for library in libraries:
        with suppress(OSError):
            return ctypes.CDLL(library)
    raise OSError(f"{libraries[0]} cannot be loaded")


def call_gpu_runtime(platform: str, function: str, *arguments: Any) -> int:
    """The status of a function such as MemGetInfo."""
    return getattr(gpu_library(platform), GPU_RUNTIMES[platform][0] + function)(*arguments)
