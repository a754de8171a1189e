"""One device: its sessions, and tensors in its memory."""

import functools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError
from .providers import plugin_devices, runtime, unavailable
from .stream import TO_DEVICE, CudaStream, stream_of
from .targets import Target

Session = Any  # an onnxruntime.InferenceSession

ONNX_TYPES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "float16": 10, "bfloat16": 16}
_AMD = 0x1002
_OUT_OF_MEMORY = re.compile(r"out ?of ?(device ?)?memory|failed to allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE)
CUDA_SETTINGS = {
    # Otherwise each layer's QMoE times all its kernels at each power of two of tokens, in every process.
    "ORT_FORCE_DETERMINISTIC_MOE": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",  # each session has a cuBLAS handle, whose workspace would be up to 32 MB
}

_pool_threads: int | None = None


class Tensor(NamedTuple):
    """An array in a device's memory."""

    memory: Any  # what owns it: on a device without a stream, an onnxruntime.OrtValue
    address: int  # 0 on such a device
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def share_threads(target: Target, threads: int, chosen: bool) -> None:
    """Size onnxruntime's process-wide thread pool. A pool for each graph would be hundreds of threads."""
    global _pool_threads
    if _pool_threads is None:
        with suppress(Exception):  # the user's program has set one already
            runtime(target).set_global_thread_pool_sizes(threads, 1)
        _pool_threads = threads
    elif chosen and target.platform == "cpu" and threads != _pool_threads:
        raise LagunaError(
            f"onnxruntime's pool has {_pool_threads} threads for as long as this process lives. For threads={threads}, "
            "start a new one."
        )


@functools.cache
def _share_arena(target: Target, number: int) -> None:
    """One arena of scratch memory for all of a device's graphs, which run one at a time."""
    ort = runtime(target)
    if target.platform in ("cpu", "cuda"):
        kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        place = ort.OrtMemoryInfo(
            target.platform.title(), kind, number * (target.platform == "cuda"), ort.OrtMemType.DEFAULT
        )
        with suppress(Exception):  # the user's program has registered one already
            ort.create_and_register_allocator_v2(target.provider, place, {}, ort.OrtArenaCfg(0, 1, -1, -1))


class Device:
    """One GPU, or the CPU, as onnxruntime sees it: it opens graphs, and holds arrays."""

    def __init__(self, target: Target, number: int, first_graph: Path) -> None:
        """`first_graph` is any tiny graph. WebGPU allocates tensors only through a session, so that one stays open."""
        self.target, self.number, self.ort = target, number, runtime(target)
        self.name = f"{target.platform}:{number}"
        places = {"cuda": ("cuda", number), "webgpu": ("webgpu", 0), "rocm": ("gpu", number, _AMD)}
        self.place = places.get(target.platform, ("cpu", 0))
        self.programs: dict[Any, Session] = {}  # compiled for one shape, and shared by all layers of a kind
        self.spare_caches: dict[tuple[int, ...], Any] = {}  # one freed KV cache of each shape, to use again
        for name, value in CUDA_SETTINGS.items() if target.platform == "cuda" else ():
            os.environ.setdefault(name, value)
        with self.errors("starting"):
            self.stream = stream_of(target.platform, number)
        self.replays = bool(self.stream)  # decode keeps its bindings, and on CUDA replays them as CUDA graphs
        self.without_waiting = self.ort.RunOptions()
        self.without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._staging: tuple[np.ndarray, Tensor] | None = None
        _share_arena(target, number)
        self._first = None if self.stream else self.open(first_graph.read_bytes(), first_graph.parent, first_graph.stem)

    def open(
        self,
        graph: bytes,
        folder: Path,
        name: str,
        settings: Mapping[str, str] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> Session:
        """A session with every node on this device, and its weights in `folder`. `sizes` fixes open dimensions."""
        ort, target, options = self.ort, self.target, self.ort.SessionOptions()
        options.use_per_session_threads, options.enable_mem_pattern, options.log_severity_level = False, False, 4
        # No fusions: what runs on a GPU is then the graph that was tested, node for node.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # freed on close
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        for key, value in (settings or {}).items():
            options.add_session_config_entry(key, value)
        for dimension, size in (sizes or {}).items():
            options.add_free_dimension_override_by_name(dimension, size)
        providers: list[Any] | None = None
        if target.platform == "webgpu":
            options.add_provider_for_devices(plugin_devices(ort, target)[:1], {})
        elif isinstance(self.stream, CudaStream):
            stream = str(self.stream.handle.value)
            providers = [(target.provider, {"device_id": self.number, "use_tf32": 0, "user_compute_stream": stream})]
            self.stream.epoch += 1  # the session may take memory from the arena, where a CUDA graph has its scratch
        else:
            providers = [(target.provider, {} if target.platform == "cpu" else {"device_id": self.number})]
        with self.errors(f"loading {name} of {folder}"):
            session = ort.InferenceSession(graph, options, providers, enable_fallback=0)
        if session.get_providers()[0] != target.provider:  # onnxruntime falls back to the CPU, whatever it is told
            raise unavailable(target, f"{target.provider} did not start")
        if strays := [f"{node} ({op})" for node, op, where in node_providers(session) if where != target.provider]:
            raise unavailable(target, f"{', '.join(strays[:4])} in {name} would run on the CPU")
        if target.platform == "cuda":
            self._free_handle(session)
        return session

    def _free_handle(self, session: Session) -> None:
        """Return a new session's cuBLAS handle to its pool, by a run that is cancelled at once.

        Until a run ends on the thread that opened the session, the handle is that thread's alone. A server's thread
        would then make a second one, which the memory plan does not count.
        """
        binding, cancelled = session.io_binding(), self.ort.RunOptions()
        binding.bind_output(session.get_outputs()[0].name, *self.place)
        cancelled.terminate, cancelled.log_severity_level = True, 4
        with suppress(RuntimeError):  # it says that the run was cancelled
            session.run_with_iobinding(binding, cancelled)

    def reserve_arena(self, session: Session, nbytes: int) -> None:
        """Give CUDA's arena its memory as one block. Grown tensor by tensor, it would fragment beyond any plan."""
        if self.target.platform == "cuda":
            with self.errors("making room for scratch"):
                session.create_ortvalue_from_shape_and_type([nbytes], np.uint8, *self.place)  # and frees it at once

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        dtype = np.dtype(dtype)
        with self.errors("making room for a tensor"):
            if self.stream:
                return Tensor(*self.stream.allocate(math.prod(shape) * dtype.itemsize), tuple(shape), dtype)
            if self._first and self.target.platform == "webgpu":
                value = self._first.create_ortvalue_from_shape_and_type(list(shape), dtype.type, *self.place)
            else:
                value = self.ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype.type, *self.place)
            return Tensor(value, 0, tuple(shape), dtype)

    def upload(self, array: np.ndarray) -> Tensor:
        self.overwrite(tensor := self.empty(array.shape, array.dtype), array)
        return tensor

    def overwrite(self, tensor: Tensor, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        with self.errors("copying a tensor"):
            if self.stream:
                self.stream.copy(tensor.address, array.ctypes.data, array.nbytes, TO_DEVICE)
                self.stream.wait()
            else:
                on_webgpu = self.target.platform == "webgpu"
                tensor.memory.update_inplace(array if on_webgpu else self.ort.OrtValue.ortvalue_from_numpy(array))

    def download(self, tensor: Tensor) -> np.ndarray:
        """For a device without a stream. With one, copying.py copies just the bytes that it needs."""
        with self.errors("copying a tensor"):
            return tensor.memory.numpy()

    def staging(self, nbytes: int) -> tuple[np.ndarray, int]:
        """The buffer that a run's arrays travel through: pinned RAM, and the address of its twin on the device."""
        assert self.stream
        if not self._staging or len(self._staging[0]) < nbytes:
            self._staging, self.stream.epoch = None, self.stream.epoch + 1  # bindings hold the old addresses
            self._staging = self.stream.pinned(nbytes), self.empty([nbytes], np.uint8)
        return self._staging[0], self._staging[1].address

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        """Turn any exception into a LagunaError, since onnxruntime's have no common base class."""
        try:
            yield
        except LagunaError:
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise LagunaError(
                    f"{self.name} ran out of memory while {doing}. Close other programs that use it, lower context, "
                    "split the layers over more devices, or export fewer experts, with --experts hot or host. "
                    "With --experts offload, lower vram."
                ) from error
            raise LagunaError(f"onnxruntime failed on {self.name} while {doing}: {error}") from error


def node_providers(session: Session) -> list[tuple[str, str, str]]:
    """Each node's name, operator and provider."""
    parts = session.get_provider_graph_assignment_info()
    return [(node.name, node.op_type, part.ep_name) for part in parts for node in part.get_nodes()]
