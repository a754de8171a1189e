"""The targets: what each provider can run, and so how its graphs are built."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError, one_of

# Which routed experts are on the device: all; none; the most used; or those that onnxruntime's own cache holds.
PLACEMENTS = "device", "host", "hot", "offload"
ROUTED_IN_GRAPHS = "device", "offload"  # the placements whose layers need nothing of the host
NOT_CHOSEN = -1e4  # stands for log(0) in the routing logits that QMoE gets
_EXTRA = 'the {0} extra: pip install "laguna-lab[{0}]"'
_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
    "rocm": "MIGraphXExecutionProvider",
}


@dataclass(frozen=True)
class Target:
    """A kind of device that graphs are exported for, and what its onnxruntime provider can run."""

    name: str
    platform: str  # cpu, cuda, webgpu or rocm
    install: str
    placements: tuple[str, ...] = ("device", "host", "hot")  # the first is the default
    step: int = 256  # the most tokens in one run of a graph
    compute: str = "f32"  # the type of attention and the KV cache. The residual stream stays float32
    sm80: bool = False  # experts are packed for NVIDIA's tensor cores
    # MIGraphX compiles a program for each shape, has no QMoE, and its GroupQueryAttention gets chunks and windows
    # wrong. It would also expand constant int8 weights to float32, in every program, so weights are graph inputs.
    compiled: bool = False
    caps_scores: bool = True  # WebGPU's GroupQueryAttention takes a `softcap`, and silently ignores it
    # Without flash attention, GroupQueryAttention first copies a layer's whole KV cache, once for each query head.
    expands_kv: bool = False

    @property
    def provider(self) -> str:
        return _PROVIDERS[self.platform]

    @property
    def dtype(self) -> np.dtype[Any]:
        """`compute`, for numpy."""
        if self.compute == "bf16":
            import ml_dtypes  # takes a second, which a run on numba must not pay

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype({"f16": np.float16, "f32": np.float32}[self.compute])

    @property
    def product_dtype(self) -> np.dtype[Any]:
        """The type of products with quantized weights. Laguna's would overflow float16, so there they are float32."""
        return np.dtype(np.float32) if self.compute == "f16" else self.dtype


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "cpu", _EXTRA.format("cpu")),
        Target("cuda", "cuda", _EXTRA.format("cuda"), PLACEMENTS, compute="bf16", sm80=True),
        # Turing has no bfloat16, and QMoE has no kernel for it.
        Target("cuda75", "cuda", _EXTRA.format("cuda"), ("host",), compute="f16", expands_kv=True),
        Target("webgpu", "webgpu", _EXTRA.format("webgpu"), caps_scores=False),
        Target("rocm", "rocm", "ROCm and AMD's onnxruntime-migraphx wheel", ("host",), 64, compiled=True),
    )
}


def find_target(name: object) -> Target:
    return TARGETS[one_of("The target", name, TARGETS)]


def check_placement(target: Target, experts: object) -> str:
    experts = one_of("The experts' place", experts, PLACEMENTS)
    if experts == "offload" and experts not in target.placements:
        raise LagunaError("onnxruntime offloads experts only on the cuda target. Use --experts host.")
    if experts not in target.placements:
        raise LagunaError(f"onnxruntime has no operator for experts there, so {target.name} needs --experts host.")
    return experts
