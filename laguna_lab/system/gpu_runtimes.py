"""Calls into the runtime libraries of CUDA and HIP, which have the same functions under their own prefixes."""

import ctypes
import functools
import sys
from contextlib import suppress
from typing import Any

_WINDOWS = sys.platform == "win32"
GPU_RUNTIMES = {  # a platform's prefix, and the libraries to try
    "cuda": ("cuda", "cudart64_13.dll" if _WINDOWS else "libcudart.so.13"),
    "rocm": ("hip", "libamdhip64.so.7", "libamdhip64.so"),
}
NVIDIA_DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
# What onnxruntime's CUDA provider links against, beside the driver and the runtime.
CUDA_LIBRARIES = ("cublas64_13.dll",) if _WINDOWS else ("libcublas.so.13", "libcurand.so.10")
# The share of a GPU's memory to leave unused. Windows moves what does not fit into RAM, silently and at a great loss
# of speed, so onnxruntime's own planner keeps this much back there.
SPILL_RESERVE = 0.12 if _WINDOWS else 0.0


@functools.cache
def gpu_library(platform: str) -> ctypes.CDLL:
    """An OSError says that no library can be loaded."""
    _, *libraries = GPU_RUNTIMES[platform]
    for library in libraries:
        with suppress(OSError):
            return ctypes.CDLL(library)
    raise OSError(f"{libraries[0]} cannot be loaded")


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def nvidia_driver_release() -> str | None:
    """Such as 580.65.06, from the management library that comes with the driver."""
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL("nvml.dll" if _WINDOWS else "libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if not nvml.nvmlInit_v2():
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
            return text.value.decode(errors="replace") or None
    return None


def call_gpu_runtime(platform: str, function: str, *arguments: Any) -> int:
    """The status of a function such as MemGetInfo."""
    return getattr(gpu_library(platform), GPU_RUNTIMES[platform][0] + function)(*arguments)
