"""One device: its sessions, and tensors in its memory."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from .providers import plugin_devices, runtime, unavailable
from .targets import Target

Tensor = Any  # an onnxruntime.OrtValue, in a device's memory
Session = Any  # an onnxruntime.InferenceSession

_ONNX_TYPES = {"bfloat16": 16}  # ONNX's numbers for the types that numpy lacks
_AMD = 0x1002
_OUT_OF_MEMORY = re.compile(r"out ?of ?(device ?)?memory|failed to allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE)

_pool_threads: int | None = None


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
        """Opening `first_graph`, a tiny one, shows whether the provider works at all."""
        self.target, self.number, self.ort = target, number, runtime(target)
        self.name = f"{target.name}:{number}"
        places = {"CUDAExecutionProvider": ("cuda", number), "WebGpuExecutionProvider": ("webgpu", 0)}
        places["MIGraphXExecutionProvider"] = "gpu", number, _AMD  # type: ignore[assignment]
        self.place = places.get(target.provider, ("cpu", 0))
        self.programs: dict[Any, Session] = {}  # compiled for one shape, and shared by all layers of a kind
        self.spare_caches: dict[tuple[int, ...], Any] = {}  # one freed KV cache of each shape, to use again
        self.shrinking = self.ort.RunOptions()  # for a run that then shrinks the arena
        if self.place[0] == "cuda":
            self.shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{number}")
        _share_arena(target, number)
        self._first = self.open(first_graph)

    def open(self, path: Path, sizes: Mapping[str, int] | None = None) -> Session:
        """A session with every node on this device. `sizes` fixes dimensions that the graph leaves open."""
        ort, target, options = self.ort, self.target, self.ort.SessionOptions()
        options.use_per_session_threads, options.enable_mem_pattern, options.log_severity_level = False, False, 4
        # No fusions: what runs on a GPU is then the graph that was tested, node for node.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # freed on close
        for name, size in (sizes or {}).items():
            options.add_free_dimension_override_by_name(name, size)
        providers: list[Any] | None = None
        if target.platform == "webgpu":
            options.add_provider_for_devices(plugin_devices(ort, target)[:1], {})
        else:
            settings = {} if self.place[0] == "cpu" else {"device_id": self.number}
            providers = [(target.provider, settings | ({"use_tf32": 0} if self.place[0] == "cuda" else {}))]
        with self.errors(f"loading {path}"):
            session = ort.InferenceSession(path, options, providers, enable_fallback=0)
        if session.get_providers()[0] != target.provider:  # onnxruntime falls back to the CPU, whatever it is told
            raise unavailable(target, f"{target.provider} did not start")
        if strays := [f"{name} ({op})" for name, op, where in node_providers(session) if where != target.provider]:
            raise unavailable(target, f"{', '.join(strays[:4])} in {path.name} would run on the CPU")
        return session

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        kind = _ONNX_TYPES.get(np.dtype(dtype).name, np.dtype(dtype).type)
        with self.errors("making room for a tensor"):
            if self.target.platform == "webgpu":  # its buffers come only from a session
                return self._first.create_ortvalue_from_shape_and_type(list(shape), kind, *self.place)
            return self.ort.OrtValue.ortvalue_from_shape_and_type(list(shape), kind, *self.place)

    def upload(self, array: np.ndarray) -> Tensor:
        array, values = np.ascontiguousarray(array), self.ort.OrtValue
        kind = _ONNX_TYPES.get(array.dtype.name)
        source = values.ortvalue_from_numpy_with_onnx_type(array, kind) if kind else values.ortvalue_from_numpy(array)
        if self.place[0] == "cpu":
            return source
        tensor = self.empty(array.shape, array.dtype)
        with self.errors("copying a tensor"):
            tensor.update_inplace(array if self.target.platform == "webgpu" else source)
        return tensor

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
                    "split the layers over more devices, or export fewer experts, with --experts hot or host."
                ) from error
            raise LagunaError(f"onnxruntime failed on {self.name} while {doing}: {error}") from error


def node_providers(session: Session) -> list[tuple[str, str, str]]:
    """Each node's name, operator and provider."""
    parts = session.get_provider_graph_assignment_info()
    return [(node.name, node.op_type, part.ep_name) for part in parts for node in part.get_nodes()]
