"""A stream: a queue of copies and kernels that a device works through while the host goes on.

onnxruntime lets us name the stream that a CUDA session uses. So all of a GPU's sessions share one, we add our own
copies to it, and the host waits once for a whole run. The CPU has a stream too, which does each thing at once. That
way the CPU provider tests the code that drives a GPU.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import numpy as np

from laguna_lab.system.gpu_runtimes import gpu_library

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
_NON_BLOCKING, _PORTABLE, _CAPTURE_THIS_THREAD = 1, 1, 1  # flags of a stream, of pinned memory, and of a capture


class Stream:
    """The CPU's stream."""

    # Rises whenever memory that a CUDA graph points to may have been given to another use. Older graphs are dropped.
    epoch = 0

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """Device memory: an object that owns it, and its address."""
        return (memory := np.empty(nbytes, np.uint8)), memory.ctypes.data

    def pinned(self, nbytes: int) -> np.ndarray:
        """RAM that the device can read and write while the host goes on."""
        return np.empty(nbytes, np.uint8)

    def copy(self, to: int, source: int, nbytes: int, direction: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` adds to the stream, and do none of it. Returns a function that adds it all again."""
        return enqueue

    def select(self) -> None:
        """Make the device this thread's current one."""

    def wait(self) -> None:
        """Return once all that was added is done."""


class CudaStream(Stream):
    """A GPU's stream, through the CUDA runtime."""

    def __init__(self, number: int) -> None:
        self.number, self.handle, self._runtime = number, c_void_p(), gpu_library("cuda")
        self._runtime.cudaGetErrorString.restype = ctypes.c_char_p
        self.select()
        self._call("StreamCreateWithFlags", byref(self.handle), _NON_BLOCKING)

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """Not through onnxruntime, whose allocator for tensors rounds sizes up and never gives memory back."""
        self.select()
        self._call("Malloc", byref(address := c_void_p()), c_size_t(nbytes))
        return self._owning(address, "Free"), address.value or 0

    def pinned(self, nbytes: int) -> np.ndarray:
        self._call("HostAlloc", byref(address := c_void_p()), c_size_t(nbytes), _PORTABLE)
        memory = (ctypes.c_uint8 * nbytes).from_address(address.value or 0)
        weakref.finalize(memory, self._runtime.cudaFreeHost, address).atexit = False
        return np.ctypeslib.as_array(memory)

    def copy(self, to: int, source: int, nbytes: int, direction: int) -> None:
        self._call("MemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(nbytes), direction, self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A CUDA graph. onnxruntime can capture too, but it never frees a graph, and keeps a set for each thread."""
        graph, executable = c_void_p(), c_void_p()
        try:
            self._call("StreamBeginCapture", self.handle, _CAPTURE_THIS_THREAD)
            enqueue()
        finally:
            self._call("StreamEndCapture", self.handle, byref(graph))
        self._owning(graph, "GraphDestroy")
        self._call("GraphInstantiate", byref(executable), graph, c_ulonglong(0))
        return functools.partial(self._call, "GraphLaunch", self._owning(executable, "GraphExecDestroy"), self.handle)

    def select(self) -> None:
        self._call("SetDevice", self.number)

    def wait(self) -> None:
        self._call("StreamSynchronize", self.handle)

    def _owning(self, pointer: c_void_p, free: str) -> c_void_p:
        """Have CUDA's function `free` called when Python drops `pointer`."""
        weakref.finalize(pointer, getattr(self._runtime, f"cuda{free}"), c_void_p(pointer.value)).atexit = False
        return pointer

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._runtime, f"cuda{function}")(*arguments):
            self._runtime.cudaGetLastError()  # clears the error, which the next kernel would be blamed for
            raise RuntimeError(f"cuda{function}: {self._runtime.cudaGetErrorString(status).decode()}")


@functools.cache
def stream_of(platform: str, number: int) -> Stream | None:
    """A device's stream, for as long as the process lives. None where onnxruntime alone can reach its memory."""
    return CudaStream(number) if platform == "cuda" else Stream() if platform == "cpu" else None
